"""Exact totals from sharded episodes. (write, medium, 10 minutes)

`play(seed)` plays one episode, and gives its return and its length. Write `evaluate` so that the seeds 0 to
`episodes - 1` are each played once in the whole job, and no rank plays more than its share, rounded up.
Every rank must get the mean return, the best return and the total number of steps that one process would get.
There is at least one episode, but there may be fewer than ranks. Returns can be negative, and episodes very long.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist

from course_lib.distributed import rank_device


def evaluate(play: Callable[[int], tuple[float, int]], episodes: int) -> tuple[float, float, int]:
    """Return the mean return, the best return and the total number of steps. Collective."""
    # solution:
    # Why this is right: each episode has a row, which one rank fills and the others leave at zero, so the sum is the
    # table that one process would have made. All arithmetic comes after that, and so a rank with no episode needs no
    # mean or maximum of its own. There is one collective, outside the loop, and float64 counts exactly up to 2**53.
    table = torch.zeros(episodes, 2, dtype=torch.float64, device=rank_device())
    for seed in range(dist.get_rank(), episodes, dist.get_world_size()):
        table[seed] = table.new_tensor(play(seed))
    dist.all_reduce(table)
    returns, lengths = table.T
    return returns.mean().item(), returns.max().item(), int(lengths.sum())
    # starter:
    # raise NotImplementedError
    # end
