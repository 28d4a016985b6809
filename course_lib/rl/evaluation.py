"""Evaluation that is shared out among the ranks, and gives the same returns on any number of them."""

import itertools
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from course_lib.errors import UsageError
from course_lib.rl.envs import find_env, is_composite
from course_lib.rl.rollout import choose, for_env, integer_type

_LONGEST_EPISODE = 1_000_000


@torch.no_grad()
def play(policy: nn.Module, env_id: str, seeds: range, *, step_limit: int | None = None) -> list[float]:
    """Return the return of one episode for each seed, taking the likeliest action. No collective: pass a bare network.

    Episodes run one at a time, because the rounding in a batch, and so a close choice, can depend on its size.
    `step_limit` cuts episodes short if the environment is registered without a limit of its own.
    """
    weight, returns = next(policy.parameters()), []
    with _make_env(env_id, step_limit, weight) as env:
        dtype = integer_type(env.observation_space) or weight.dtype
        for seed in seeds:
            observation, _ = env.reset(seed=seed)
            total = 0.0
            for step in itertools.count(1):
                outputs = policy(torch.as_tensor(np.array([observation]), dtype=dtype, device=weight.device))
                action = choose(env.action_space, outputs.double().cpu().numpy().reshape(-1))
                observation, reward, terminated, truncated, _ = env.step(for_env(env.action_space, action))
                total += float(reward)
                if terminated or truncated:
                    break
                if step == _LONGEST_EPISODE:
                    raise UsageError(
                        f"An episode of `{env_id}` has taken {step:,} steps. Set max_episode_steps for it."
                    )
            returns.append(total)
    return returns


def evaluate(
    policy: nn.Module, env_id: str, episodes: int, seed: int = 0, *, step_limit: int | None = None
) -> list[float]:
    """Return the returns of `episodes` episodes, in order, on every rank. Episode i has seed `seed + i`. Collective.

    The policy is used as it is. If it has dropout or buffers, call `eval()` and make the buffers equal first.
    """
    rank, world_size = dist.get_rank(), dist.get_world_size()
    returns = torch.zeros(episodes, dtype=torch.float64, device=next(policy.parameters()).device)
    seeds = range(seed + rank, seed + episodes, world_size)  # some ranks may get one fewer
    mine = play(policy, env_id, seeds, step_limit=step_limit)
    returns[rank::world_size] = returns.new_tensor(mine)
    dist.all_reduce(returns)  # every other rank has a zero there, so the sum is exact
    return returns.tolist()


def _make_env(env_id: str, step_limit: int | None, first_weight: torch.Tensor) -> gym.Env[Any, Any]:
    """Flatten observations as `make_envs` does, unless the policy was made for a Tuple's plain numbers."""
    spec = find_env(env_id)
    env = gym.make(spec, max_episode_steps=spec.max_episode_steps or step_limit)
    space = env.observation_space
    if is_composite(space) and (
        isinstance(space, gym.spaces.Dict) or first_weight.shape[-1:] == (gym.spaces.flatdim(space),)
    ):
        return gym.wrappers.FlattenObservation(env)
    return env
