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
    raise NotImplementedError


# As handed out: 321d9e62153c
