"""One PPO update (Schulman et al., arXiv 1707.06347) that comes out the same on any number of ranks.

DDP averages gradients and nothing else. Four things make the rest agree with one process on the pooled data:
advantages are normalised by statistics of all ranks; a minibatch is the same time steps on every rank; a mean divides
by the valid samples of all ranks, since each rank has a different number of them; and all ranks see one KL.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from course_lib.distributed.collectives import Moments, gather
from course_lib.rl.advantages import gae
from course_lib.rl.agent import Agent
from course_lib.rl.rollout import Rollout, log_prob_and_entropy
from course_lib.rl.settings import Settings

LOSSES = ("policy_loss", "value_loss", "entropy", "kl")


@dataclass(frozen=True)
class Batch:
    """What the loss needs of a rollout. Every field starts with [T, E]."""

    observations: Tensor
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    targets: Tensor
    valid: Tensor  # 1 or 0

    def at(self, steps: Tensor) -> "Batch":
        return Batch(*(field.index_select(0, steps) for field in vars(self).values()))


def ppo_update(agent: Agent, rollout: Rollout, settings: Settings, update: int, lr: float) -> tuple[Tensor, int]:
    """Train on a rollout, which may be shorter than other ranks'. Collective.

    Return this rank's part of the last epoch's `LOSSES`, which add up over the ranks, and the number of epochs.
    """
    batch, samples_per_step = _prepare(agent, rollout, settings)
    shuffler = np.random.default_rng(np.random.SeedSequence(settings.seed, spawn_key=(update,)))  # alike on all ranks
    for epoch in range(1, settings.epochs + 1):
        parts = batch.advantages.new_zeros(len(LOSSES))
        for steps in shuffler.permutation(settings.rollout_steps).reshape(settings.minibatches, -1):
            mine = batch.at(torch.from_numpy(steps[steps < len(batch.valid)]).to(agent.device))  # may be empty
            weights = mine.valid / max(samples_per_step[steps].sum(), 1)  # they add up to 1 over all ranks
            losses = sample_losses(agent, mine, settings.clip)
            policy_loss, value_loss, entropy, _ = losses
            loss = policy_loss + value_loss
            if settings.entropy_coef:
                loss = loss - settings.entropy_coef * entropy
            # The ranks' parts should add up, but DDP divides their sum by the world size.
            agent.step((loss * (weights * dist.get_world_size())).sum(), lr, settings.max_grad_norm)
            if settings.target_kl or epoch == settings.epochs:
                parts += (torch.stack(losses).detach() * weights).sum((1, 2)) / settings.minibatches
        # Judged by its own KL, one rank would leave this loop while another waits for its gradients.
        if settings.target_kl and epoch < settings.epochs and gather(kl=parts[3])["kl"].sum() > settings.target_kl:
            break
    return parts, epoch


def sample_losses(agent: Agent, batch: Batch, clip: float) -> tuple[Tensor, ...]:
    """Return `LOSSES` for each sample, all [T, E]."""
    outputs, values = agent.ddp_model(batch.observations)
    log_probs, entropies = log_prob_and_entropy(outputs, batch.actions)
    log_ratios = log_probs - batch.log_probs
    moved = log_ratios.detach()
    value_losses = torch.nn.functional.mse_loss(values, batch.targets, reduction="none")
    return clipped_loss(log_ratios, batch.advantages, clip), value_losses, entropies, moved.expm1() - moved


def clipped_loss(log_ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Return PPO's policy loss for each sample."""
    ratios = log_ratios.exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


@torch.no_grad()
def _prepare(agent: Agent, rollout: Rollout, settings: Settings) -> tuple[Batch, np.ndarray]:
    """Return the batch, and how many valid samples all ranks have at each step of a full rollout. Collective."""
    rollout = agent.normalisers.absorb(rollout, settings.gamma)
    values = agent.value(rollout.observations).squeeze(-1)  # all steps in one batch, and not through the wrapper
    advantages, targets = gae(rollout, values, settings.gamma, settings.gae_lambda)

    counts = torch.nn.functional.pad(rollout.valid.sum(1), (0, settings.rollout_steps - len(rollout.valid)))
    everyone = gather(advantages=Moments.of(advantages[rollout.valid]).stacked(), counts=counts)
    pooled = Moments.merge(everyone["advantages"])
    advantages = (advantages - pooled.mean) / (pooled.variance.sqrt() + 1e-8)
    valid = rollout.valid.to(values.dtype)
    batch = Batch(rollout.observations[:-1], rollout.actions, rollout.log_probs, advantages, targets, valid)
    return batch, everyone["counts"].sum(0).cpu().numpy()
