"""One PPO update (Schulman et al., arXiv 1707.06347) that comes out the same on any number of ranks.

DDP averages gradients and nothing else. Four things make the rest agree with one process on the pooled data:
advantages are normalised by statistics of all ranks; a minibatch is the same time steps on every rank; a mean divides
by the valid samples of all ranks, since each rank has a different number of them; and all ranks see one KL.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from course_lib.distributed.collectives import Moments, gather
from course_lib.rl.advantages import gae
from course_lib.rl.agent import Agent
from course_lib.rl.rollout import Rollout, entropy, log_prob
from course_lib.rl.settings import Settings

LOSSES = ("policy_loss", "value_loss", "entropy", "kl")


class Batch(NamedTuple):
    """What the loss needs of a rollout. Every field starts with [T, E], or in a minibatch with [B]."""

    observations: Tensor
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    targets: Tensor
    weights: Tensor  # of each sample in the loss; 0 for one that is not valid


def ppo_update(agent: Agent, rollout: Rollout, settings: Settings, update: int, lr: float) -> tuple[Tensor, int]:
    """Train on a rollout, which may be shorter than other ranks'. Collective.

    Return this rank's part of the last epoch's `LOSSES`, which add up over the ranks, and the number of epochs.
    """
    batch, samples_per_step = _prepare(agent, rollout, settings)
    shuffler = np.random.default_rng(np.random.SeedSequence(settings.seed, spawn_key=(update,)))  # alike on all ranks
    for epoch in range(1, settings.epochs + 1):
        local_losses = batch.advantages.new_zeros(len(LOSSES))
        steps = shuffler.permutation(settings.rollout_steps).reshape(settings.minibatches, -1)
        for minibatch in _minibatches(batch, steps, samples_per_step):
            outputs, values = agent.ddp_model(minibatch.observations)
            log_ratios = log_prob(outputs, minibatch.actions) - minibatch.log_probs
            policy_losses = clipped_loss(log_ratios, minibatch.advantages, settings.clip)
            value_losses = torch.nn.functional.mse_loss(values, minibatch.targets, reduction="none")
            losses = policy_losses + value_losses
            if settings.entropy_coef:
                losses = losses - settings.entropy_coef * entropy(outputs, minibatch.actions)
            agent.step(losses.dot(minibatch.weights), lr, settings.max_grad_norm)

            if settings.target_kl or epoch == settings.epochs:
                with torch.no_grad():
                    kls = log_ratios.expm1() - log_ratios
                    terms = torch.stack([policy_losses, value_losses, entropy(outputs, minibatch.actions), kls])
                    local_losses += terms.mv(minibatch.weights) / (settings.minibatches * dist.get_world_size())
        # Judged by its own KL, one rank would leave this loop while another waits for its gradients.
        limit = settings.target_kl
        if limit and epoch < settings.epochs and gather(kl=local_losses[LOSSES.index("kl")])["kl"].sum() > limit:
            break
    return local_losses, epoch


def _minibatches(batch: Batch, steps: np.ndarray, samples_per_step: np.ndarray) -> Iterator[Batch]:
    """Yield a minibatch for each row of time steps. It is empty if this rank's rollout ended before all of them."""
    length, envs = batch.weights.shape
    taken = steps < length
    index = torch.from_numpy(steps[taken]).to(batch.weights.device)
    sizes = (taken.sum(1) * envs).tolist()
    fields = [field.index_select(0, index).flatten(0, 1).split(sizes) for field in batch]
    for *parts, weights, samples in zip(*fields, samples_per_step[steps].sum(1).tolist(), strict=True):
        # The mean is over the valid samples of all ranks. DDP then divides by the world size, which we cancel here.
        yield Batch._make([*parts, weights * (dist.get_world_size() / max(samples, 1))])


def clipped_loss(log_ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Return PPO's policy loss for each sample."""
    ratios = log_ratios.exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


@torch.no_grad()
def _prepare(agent: Agent, rollout: Rollout, settings: Settings) -> tuple[Batch, np.ndarray]:
    """Return the batch, and how many valid samples all ranks have at each step of a full rollout. Collective."""
    rollout = agent.normalisers.absorb(rollout, settings.gamma)
    values = agent.values_of(rollout.observations)
    advantages, targets = gae(rollout, values, settings.gamma, settings.gae_lambda)

    counts = torch.nn.functional.pad(rollout.valid.sum(1), (0, settings.rollout_steps - len(rollout.valid)))
    everyone = gather(advantages=Moments.of(advantages[rollout.valid]).stacked(), counts=counts)
    pooled = Moments.merge(everyone["advantages"])
    advantages = (advantages - pooled.mean) / (pooled.variance.sqrt() + 1e-8)
    valid = rollout.valid.to(values.dtype)
    batch = Batch(rollout.observations[:-1], rollout.actions, rollout.log_probs, advantages, targets, valid)
    return batch, everyone["counts"].sum(0).cpu().numpy()
