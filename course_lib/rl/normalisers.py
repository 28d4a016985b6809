"""Running statistics of observations and returns that are the same on every rank, and the same as one process's."""

import dataclasses

import torch
from torch import Tensor, nn

from course_lib.distributed.collectives import Moments, gather
from course_lib.errors import UsageError
from course_lib.rl.envs import Spaces
from course_lib.rl.rollout import Rollout

_LIMIT = 10  # standard deviations
_EPSILON = 1e-8


class Normaliser(nn.Module):
    """Standardises by the moments of all that was merged into it. Calling it changes nothing.

    Keep it outside the DDP wrapper, which would overwrite its buffer with rank 0's before every forward.
    """

    moments: Tensor  # [3, ...], as `Moments.stacked`

    def __init__(self, shape: tuple[int, ...], centre: bool = True) -> None:
        super().__init__()
        self.centre = centre
        self.register_buffer("moments", torch.zeros(3, *shape, dtype=torch.float64, device="cpu"))
        self.moments[2] = 1

    def forward(self, samples: Tensor) -> Tensor:
        _, mean, variance = self.moments
        scaled: Tensor = (samples - mean if self.centre else samples) * (variance + _EPSILON).rsqrt()
        return scaled.clamp(-_LIMIT, _LIMIT).to(samples.dtype)

    def merge(self, parts: Tensor) -> None:
        """Take in the moments [P, 3, ...] of new samples."""
        if parts[:, 0].any():
            self.moments = Moments.merge(torch.cat([self.moments[None], parts])).stacked()


class Normalisers(nn.ModuleDict):
    """Those of `observations` and `returns` that a run uses. Both stand still during a rollout."""

    def __init__(self, spaces: Spaces, normalize: str) -> None:
        super().__init__()
        if normalize == "auto" and spaces.continuous:
            normalize = "both" if spaces.observations == "vector" else "returns"
        if normalize in ("observations", "both"):
            if spaces.observations != "vector":
                raise UsageError(
                    f"`--normalize {normalize}` needs vector observations, not {spaces.observations} ones. "
                    "Use returns or none."
                )
            self["observations"] = Normaliser(spaces.shape)
        if normalize in ("returns", "both"):
            self["returns"] = Normaliser((), centre=False)  # shifting rewards would change which policy is best
        self._discounted: Tensor | float = 0.0  # for each of this rank's environments, its episode's return so far

    def in_front_of(self, network: nn.Module) -> nn.Module:
        """Return the network as one that takes the environment's own observations."""
        return nn.Sequential(self["observations"], network) if "observations" in self else network

    def absorb(self, rollout: Rollout, gamma: float) -> Rollout:
        """Add all ranks' rollouts to the statistics, and return this one normalised. Collective."""
        if not self:
            return rollout
        samples = {"observations": rollout.observations[:-1]}
        if "returns" in self:
            samples["returns"] = self._discounted_returns(rollout, gamma)
        parts = gather(**{name: Moments.of(samples[name][rollout.valid]).stacked() for name in self})
        for name, field in (("observations", "observations"), ("returns", "rewards")):
            if name in self and isinstance(normaliser := self[name], Normaliser):
                normaliser.merge(parts[name])
                rollout = dataclasses.replace(rollout, **{field: normaliser(getattr(rollout, field))})
        return rollout

    def _discounted_returns(self, rollout: Rollout, gamma: float) -> Tensor:
        returns = rollout.rewards.double() * rollout.valid
        for step, carried in zip(returns, gamma * (~rollout.ended).double(), strict=True):
            step += self._discounted
            self._discounted = step * carried
        return returns
