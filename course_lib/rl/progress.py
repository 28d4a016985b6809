"""How far a run has come. Every rank holds the same `Progress`, so all stop on the same update."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from course_lib.rl.rollout import Rollout

RECENT_EPISODES = 100


@dataclass
class Progress:
    update: int = 0
    steps: int = 0
    episodes: int = 0
    recent_returns: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> Self:
        row = checkpoint["metrics"]
        return cls(row["update"], row["steps"], row["episodes"], checkpoint["recent_returns"])

    def row(self, seconds: float) -> dict[str, float]:
        """Return the first columns of metrics.csv."""
        counts = {"update": self.update, "steps": self.steps, "seconds": round(seconds, 3)}
        return counts | {"return_mean": self.return_mean, "episodes": self.episodes}

    @property
    def return_mean(self) -> float:
        return statistics.fmean(self.recent_returns) if self.recent_returns else math.nan

    def has_reached(self, goal: float | None) -> bool:
        return goal is not None and self.episodes >= RECENT_EPISODES and self.return_mean >= goal

    def advance(self, everyone: dict[str, Tensor]) -> None:
        """Count one update, given every rank's `summarise_rollout` as `gather` returns them."""
        steps, episodes = map(int, everyone["counts"].sum(0).tolist())
        self.update, self.steps, self.episodes = self.update + 1, self.steps + steps, self.episodes + episodes
        positions, returns = everyone["latest_episodes"].transpose(0, 1).flatten(1)
        in_order = returns[positions.argsort()][int((positions < 0).sum()) :]  # the padding sorts first
        self.recent_returns = (self.recent_returns + in_order.tolist())[-RECENT_EPISODES:]


def summarise_rollout(rollout: Rollout) -> dict[str, Tensor]:
    """Return what the other ranks must know of this rank's rollout, in shapes that are the same on every rank.

    counts [2]: the steps and the finished episodes.
    latest_episodes [2, 100]: the positions and returns of the last episodes to finish, padded with -1.
    not_finite [2]: the first position with NaN or infinity in an observation, and in a reward, or else infinity.
    """
    positions = _positions(rollout)
    finished = torch.stack([positions[rollout.ended], rollout.episode_returns[rollout.ended].double()])
    latest = finished[:, -RECENT_EPISODES:]
    seen = rollout.observations.isfinite().reshape(len(positions) + 1, positions.shape[1], -1).all(-1)
    finite = torch.stack([seen[:-1] & seen[1:], rollout.rewards.isfinite()])
    return {
        "counts": finished.new_tensor([positions.numel(), finished.shape[1]]),
        "latest_episodes": torch.nn.functional.pad(latest, (RECENT_EPISODES - latest.shape[1], 0), value=-1),
        "not_finite": torch.where(finite, math.inf, positions).amin((1, 2)),
    }


def check_environments(everyone: dict[str, Tensor], env_id: str, num_envs: int, update: int) -> None:
    """Raise if any rank's `summarise_rollout` tells of NaN or infinity. All ranks have them all, so all raise."""
    for what, position in zip(("an observation", "a reward"), everyone["not_finite"].amin(0).tolist(), strict=True):
        if position < math.inf:
            raise FloatingPointError(
                f"`{env_id}` returned NaN or infinity in {what}: environment {int(position) % num_envs}, "
                f"in the rollout of update {update}."
            )


def _positions(rollout: Rollout) -> Tensor:
    """Number this rank's steps [T, E] by time and then by environment, which is one order on any number of ranks."""
    (length, local_envs), world_size = rollout.valid.shape, dist.get_world_size()
    everyones = torch.arange(length * world_size * local_envs, dtype=torch.float64, device=rollout.valid.device)
    return everyones.reshape(length, world_size, local_envs)[:, dist.get_rank()]
