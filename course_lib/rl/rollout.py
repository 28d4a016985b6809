"""Collects experience, and turns a policy's outputs into actions. Nothing here is a collective.

A policy's outputs are logits, or for a Box of actions the means and then the log deviations.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from course_lib.rl.envs import VectorEnv, stepper

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


@dataclass(frozen=True)
class Rollout:
    """T steps of E environments. Every field is [T, E], except `observations` and continuous `actions`.

    On the step after an episode ends, gymnasium ignores the action and resets. That step is no transition, so it is
    not `valid`. Its observation is the old episode's last, which is the one to bootstrap from after a truncation.
    """

    observations: Tensor  # [T + 1, E, ...]
    actions: Tensor  # integers [T, E], or floats [T, E, A]
    log_probs: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor
    episode_returns: Tensor  # the return of the episode that ended on this step, or else 0

    @property
    def ended(self) -> Tensor:
        return self.terminated | self.truncated

    def to(self, device: torch.device) -> Self:
        return type(self)(**{name: tensor.to(device) for name, tensor in vars(self).items()})


class Collector:
    """Steps vector environments with a policy. Episodes carry on from one rollout to the next.

    `indices` numbers these environments among those of all ranks. An environment's episodes and its action noise
    depend on `seed` and its index alone, so it lives the same life whichever rank steps it. (An environment's own
    vector version draws from one generator for all copies, and so gives that up.)
    """

    def __init__(self, envs: VectorEnv, seed: int, indices: Sequence[int]) -> None:
        if len(indices) != envs.num_envs:
            raise ValueError(f"Got {len(indices)} indices for {envs.num_envs} environments.")
        self._envs = envs
        self._noise = [np.random.default_rng([seed, index]) for index in indices]
        first_seed = int(np.random.default_rng(seed).integers(2**31))  # so that seeds 1 and 2 share no environment
        seeds = [first_seed + index for index in indices]
        takes_a_list = hasattr(envs.unwrapped, "env_fns")  # sync and async do
        self._observation, _ = envs.reset(seed=seeds if takes_a_list else seeds[0])  # type: ignore[arg-type]
        self._step = stepper(envs)
        self._resetting = np.zeros(envs.num_envs, bool)
        self._running_return = np.zeros(envs.num_envs)
        self._integers = integer_type(envs.single_observation_space)

    @torch.no_grad()
    def collect(self, policy: nn.Module, steps: int, stop: Callable[[int], bool] | None = None) -> Rollout:
        """Take `steps` steps in every environment. Pass the bare network, not its DDP wrapper.

        After each step `stop` is given the number taken so far. If it returns True, the rollout is that much shorter.
        """
        weight, space = next(policy.parameters()), self._envs.single_action_space
        device, dtype = weight.device, self._integers or weight.dtype
        seen = self._empty_observations(steps + 1, weight.dtype)
        observations, rewards = seen.numpy(), np.empty((steps, self._envs.num_envs))
        terminated, truncated = np.empty(rewards.shape, bool), np.empty(rewards.shape, bool)
        noise = np.stack([draw_noise(space, generator, steps) for generator in self._noise], axis=1)
        outputs, actions = [], []

        observations[0] = self._observation
        for t, observation in enumerate(seen[:-1]):  # only what cannot wait is done in here
            outputs.append(policy(observation.to(device, dtype)).cpu().numpy())
            actions.append(choose(space, outputs[t], noise[t]))
            observations[t + 1], rewards[t], terminated[t], truncated[t] = self._step(for_env(space, actions[t]))
            if stop is not None and stop(t + 1):
                break

        length = len(actions)
        self._observation = observations[length].copy()
        rewards, terminated, truncated = rewards[:length], terminated[:length], truncated[:length]
        valid, episode_returns = self._follow_episodes(rewards, terminated | truncated)
        arrays = (np.stack(outputs), observations[: length + 1], np.stack(actions), rewards, terminated, truncated)
        logits, seen, taken, *outcomes = (
            torch.from_numpy(array).to(device, weight.dtype if array.dtype.kind == "f" else None)
            for array in (*arrays, valid, episode_returns)
        )
        return Rollout(seen, taken, log_prob(logits, taken), *outcomes)

    def _empty_observations(self, steps: int, precision: torch.dtype) -> Tensor:
        dtype = self._integers or (torch.float32 if precision == torch.float32 else torch.float64)
        return torch.empty((steps, *np.shape(self._observation)), dtype=dtype, device="cpu")

    def _follow_episodes(self, rewards: np.ndarray, ended: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `valid` and `episode_returns`."""
        valid = ~np.concatenate([self._resetting[None], ended[:-1]])
        self._resetting = ended[-1]
        episode_returns = np.empty_like(rewards)
        for t in range(len(rewards)):
            episode_returns[t] = self._running_return + rewards[t]
            self._running_return = np.where(ended[t], 0, episode_returns[t])
        return valid, np.where(ended, episode_returns, 0)


def integer_type(space: gym.Space[Any]) -> torch.dtype | None:
    """Return the type of observations that the networks take as integers: states, and the bytes of an image."""
    if isinstance(space, gym.spaces.Discrete):
        return torch.int64
    return torch.uint8 if space.dtype == np.uint8 and len(space.shape or ()) > 1 else None


def draw_noise(space: gym.Space[Any], generator: np.random.Generator, steps: int) -> np.ndarray:
    """Return the randomness [steps, ...] of one environment's next actions, for `choose`."""
    size = (steps, gym.spaces.flatdim(space))
    return generator.normal(size=size) if isinstance(space, gym.spaces.Box) else generator.gumbel(size=size)


def choose(space: gym.Space[Any], outputs: np.ndarray, noise: np.ndarray | float = 0.0) -> np.ndarray:
    """Return samples of the policy, or without `noise` its likeliest actions."""
    if isinstance(space, gym.spaces.Box):
        size = outputs.shape[-1] // 2
        return np.asarray(outputs[..., :size] + np.exp(outputs[..., size:]) * noise)
    return np.asarray((outputs + noise).argmax(-1))  # the largest of logits + Gumbel noise is a sample


def for_env(space: gym.Space[Any], actions: np.ndarray) -> Any:
    """Return chosen actions as the environment takes them. The loss needs them as they were, before clipping."""
    if isinstance(space, gym.spaces.Box):
        # A NaN here comes from one in an observation. That is reported later, unless the environment raises first.
        shaped = np.where(np.isnan(actions), 0, actions).reshape(actions.shape[:-1] + space.shape)
        return shaped.clip(space.low, space.high).astype(space.dtype)
    assert isinstance(space, gym.spaces.Discrete)
    return actions + space.start if actions.ndim else int(actions + space.start)


def log_prob_and_entropy(logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities of actions and the policy's entropies, both [...].

    Discrete actions are integers [...], with logits [..., choices]. Continuous ones are floats [..., A], and
    `logits` is then [..., 2 A]: the means and the log deviations of independent Gaussians.
    """
    return log_prob(logits, actions), entropy(logits, actions)


def log_prob(outputs: Tensor, actions: Tensor) -> Tensor:
    if actions.is_floating_point():
        means, log_deviations = outputs.chunk(2, -1)
        distances = ((actions - means) / log_deviations.exp()).square().sum(-1)
        return -0.5 * distances - (log_deviations + _LOG_SQRT_2PI).sum(-1)
    return _log_softmax(outputs).gather(0, actions.unsqueeze(0)).squeeze(0)


def entropy(outputs: Tensor, actions: Tensor) -> Tensor:
    """`actions` only tells discrete from continuous."""
    if actions.is_floating_point():
        return (outputs.chunk(2, -1)[1] + _LOG_SQRT_2PI).sum(-1) + 0.5 * actions.shape[-1]
    log_probs = _log_softmax(outputs)
    return -(log_probs.exp() * log_probs).sum(0)


def _log_softmax(logits: Tensor) -> Tensor:
    """[..., choices] to [choices, ...]. With few choices, torch is three times as fast along the first dimension."""
    return logits.movedim(-1, 0).log_softmax(0)
