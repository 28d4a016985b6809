"""Everything that decides a training run. Does not import torch, so that a wrong call is refused at once."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from course_lib.errors import UsageError

# The command's limits. Sizes beyond them are far more often a typing error than a plan, and would fill the memory.
MOST_STEPS = 10**18
MOST_ENVS_PER_RANK, MOST_ASYNC_ENVS_PER_RANK = 65_536, 1_024
MOST_SAMPLES_PER_RANK = 2**22  # in one rollout

# What `Settings.for_env` and `ddp-course train` use in place of the defaults.
TUNED: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"epochs": 4, "lr": 5e-3, "gae_lambda": 1.0},
    "Acrobot-v1": {"epochs": 4, "gamma": 0.99, "gae_lambda": 0.95},
    "Pendulum-v1": {"steps": 200_000, "minibatches": 8, "epochs": 6, "lr": 3e-3, "gamma": 0.95, "gae_lambda": 0.95},
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Settings of a PPO run. Every size is a total over all ranks, so they mean the same on any number of them."""

    env: str = "CartPole-v1"
    """A gymnasium id, or module:Id for one that your module registers."""
    steps: int = 500_000
    """Environment steps to train for, rounded up to whole updates."""
    seed: int = 1
    """Decides the first weights, the episodes, the actions and the minibatches."""
    num_envs: int = 24
    """Environments, shared out evenly among the ranks."""
    rollout_steps: int = 64
    """Steps that each environment takes between two updates."""
    minibatches: int = 2
    """Optimizer steps in each epoch. Must divide the rollout steps."""
    epochs: int = 8
    """Passes over each rollout."""
    lr: float = 2e-3
    """Adam's learning rate at the start, for both networks. It falls linearly to zero."""
    gamma: float = 0.98
    """The discount."""
    gae_lambda: float = 0.9
    """GAE's trade between bias (0) and variance (1)."""
    clip: float = 0.2
    """How far PPO lets the probability ratio move from 1."""
    entropy_coef: float = 0.0
    """The weight of the entropy bonus."""
    max_grad_norm: float = 0.5
    """Each network's gradient is clipped to this norm."""
    target_kl: float | None = None
    """Skip an update's remaining epochs once an epoch's mean KL, over all ranks, exceeds this."""
    normalize: Literal["auto", "none", "observations", "returns", "both"] = "auto"
    """What to scale by running statistics of all ranks. auto is both for continuous actions, and else none."""
    preempt: float | None = None
    """Cut slow ranks' rollouts short once this share of the ranks has finished. Runs then do not repeat exactly."""
    stop_at_return: float | None = None
    """Stop once the last 100 episodes have at least this mean return."""
    evaluate_every: int | None = None
    """Steps between two validations, whose episodes the ranks share out. The best policy is kept as best.pt."""
    dtype: Literal["float32", "float64"] = "float32"
    """The precision of the networks."""
    vectorization: Literal["auto", "sync", "async"] = "auto"
    """auto takes the environment's own vector version if it has one, else sync. async gives each a process."""

    def __post_init__(self) -> None:
        for name in ("steps", "num_envs", "rollout_steps", "minibatches", "epochs", "lr", "clip", "max_grad_norm"):
            self._require(name, 0 < getattr(self, name) < math.inf, "above 0")
        self._require("seed", 0 <= self.seed < 2**64, "from 0 to 2**64 - 1")
        self._require("entropy_coef", 0 <= self.entropy_coef < math.inf, "0 or more")
        for name in ("gamma", "gae_lambda"):
            self._require(name, 0 <= getattr(self, name) <= 1, "from 0 to 1")
        for name in ("target_kl", "evaluate_every"):
            self._require(name, getattr(self, name) is None or getattr(self, name) > 0, "above 0")
        self._require("stop_at_return", self.stop_at_return is None or math.isfinite(self.stop_at_return), "a number")
        self._require("preempt", self.preempt is None or 0 < self.preempt < 1, "between 0 and 1")
        for name in ("normalize", "dtype", "vectorization"):
            choices = get_args(Settings.__annotations__[name])
            self._require(name, getattr(self, name) in choices, f"{', '.join(choices[:-1])} or {choices[-1]}")
        if self.rollout_steps % self.minibatches:
            raise UsageError(
                f"`--rollout-steps {self.rollout_steps}` cannot be cut evenly into {self.minibatches} minibatches. "
                f"Use {_nearest_multiples(self.rollout_steps, self.minibatches)}."
            )

    @classmethod
    def for_env(cls, env: str, **changes: Any) -> Self:
        """Return the settings that were tuned for `env`, or else the defaults, with `changes`."""
        return cls(env=env, **TUNED.get(env, {}) | changes)

    @property
    def updates(self) -> int:
        """How many updates the run takes, unless rollouts are cut short."""
        return math.ceil(self.steps / (self.num_envs * self.rollout_steps))

    @property
    def total_steps(self) -> int:
        return self.updates * self.num_envs * self.rollout_steps

    def local_envs(self, rank: int, world_size: int) -> range:
        """Return the global indices of the environments that `rank` steps."""
        if self.num_envs % world_size:
            raise UsageError(
                f"`--num-envs {self.num_envs}` cannot be split evenly over {world_size} ranks. "
                f"Use {_nearest_multiples(self.num_envs, world_size)}."
            )
        count = self.num_envs // world_size
        return range(rank * count, (rank + 1) * count)

    def check_sizes(self, world_size: int) -> None:
        """Refuse sizes that are past the command's limits, or that `world_size` ranks cannot share out."""
        self._require("steps", self.steps <= MOST_STEPS, f"at most {MOST_STEPS:,}")
        most = MOST_ASYNC_ENVS_PER_RANK if self.vectorization == "async" else MOST_ENVS_PER_RANK
        self._require("num_envs", self.num_envs <= most * world_size, f"at most {most:,} for each rank")
        envs = len(self.local_envs(0, world_size))
        longest = MOST_SAMPLES_PER_RANK // envs
        self._require(
            "rollout_steps", self.rollout_steps <= longest, f"at most {longest:,} with {envs:,} environments on a rank"
        )

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise UsageError(f"`--{name.replace('_', '-')}` must be {wanted}, not {getattr(self, name)}.")


def _nearest_multiples(number: int, divisor: int) -> str:
    below = number - number % divisor
    return f"{below} or {below + divisor}" if below else str(divisor)
