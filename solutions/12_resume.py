"""Resume on another number of ranks. (write, hard, 15 minutes)

Unlike the lesson's learner, this one's environments carry on from one update to the next. Leave the class as it is,
and write `save` and `load`, so that a run saved on three ranks and resumed on two equals one that never stopped.

- Every rank calls both functions. Rank 0 alone writes, and the checkpoint is the one file at `path`.
- That file is a dictionary that loads with `weights_only=True`. Its "policy" loads into a network without a wrapper.
- If the job is killed during a save, the checkpoint before it is still there, and whole.
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

NUM_ENVS = 6


class Learner:
    """Steers six points towards the origin, against a random wind."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.my_envs = list(range(dist.get_rank(), NUM_ENVS, dist.get_world_size()))
        self.policy = DDP(nn.Linear(2, 2).double())
        self.optimizer = torch.optim.Adam(self.policy.parameters())
        self.generator = torch.Generator().manual_seed(0)
        self.positions = torch.ones(len(self.my_envs), 2, dtype=torch.float64)
        self.updates = 0

    def update(self) -> None:
        """Collective."""
        wind = torch.randn(NUM_ENVS, 2, dtype=torch.float64, generator=self.generator)
        moved = self.positions + self.policy(self.positions) + wind[self.my_envs]
        self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + self.updates)
        self.optimizer.zero_grad()
        moved.square().mean().backward()
        self.optimizer.step()
        self.positions = moved.detach()
        self.updates += 1


def save(learner: Learner, path: Path) -> None:
    # solution:
    # Why this is right: the file holds all that `update` reads, and nothing in it depends on the world size. The
    # positions are the one part that differs between ranks, so they are pooled and stored by environment: each rank
    # fills in its own rows, and a sum puts them together. That collective stands outside the `if`. The old file is
    # never opened, only replaced, in one atomic step and by a file that is already whole.
    positions = learner.positions.new_zeros(NUM_ENVS, 2)
    positions[learner.my_envs] = learner.positions
    dist.all_reduce(positions)
    if dist.get_rank() == 0:
        state = {
            "policy": learner.policy.module.state_dict(),
            "optimizer": learner.optimizer.state_dict(),
            "generator": learner.generator.get_state(),
            "positions": positions,
            "updates": learner.updates,
        }
        partial = path.with_suffix(".partial")
        with open(partial, "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    # starter:
    # raise NotImplementedError
    # end


def load(learner: Learner, path: Path) -> None:
    """Make a new `learner` continue from the checkpoint, which all ranks can read."""
    # solution:
    state = torch.load(path, map_location="cpu", weights_only=True)
    learner.policy.module.load_state_dict(state["policy"])
    learner.optimizer.load_state_dict(state["optimizer"])
    learner.generator.set_state(state["generator"])
    learner.positions = state["positions"][learner.my_envs].to(learner.positions.device)
    learner.updates = state["updates"]
    # starter:
    # raise NotImplementedError
    # end
