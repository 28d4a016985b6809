"""Generalised advantage estimation (Schulman et al., arXiv 1506.02438)."""

import torch
from torch import Tensor

from course_lib.rl.rollout import Rollout


def gae(rollout: Rollout, values: Tensor, gamma: float, gae_lambda: float) -> tuple[Tensor, Tensor]:
    """Return advantages and value targets, both [T, E], from the `values` [T + 1, E] of the rollout's observations.

    A terminated episode has no future. A truncated one had, so it is bootstrapped from its last observation.
    Either way the sum stops there. Steps that are not `valid` get no advantage, and belong in no loss.
    """
    deltas = (rollout.rewards + gamma * values[1:] * ~rollout.terminated - values[:-1]) * rollout.valid
    decay = gamma * gae_lambda * (rollout.valid & ~rollout.ended).to(values.dtype)
    steps, decays = list(deltas), list(decay)
    for t in reversed(range(len(steps) - 1)):
        steps[t] = steps[t] + decays[t] * steps[t + 1]
    advantages = torch.stack(steps)
    return advantages, advantages + values[:-1]
