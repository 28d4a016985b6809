"""A vote that says how many, and who. (write, medium, 10 minutes)

In the lesson, a model is either ready or not. Here each rank knows how many `batches` it has for each model, such as
{"detector": 3, "agent": 1}. All ranks have the same names, but not always in the same order.

Write `vote`. It returns the same three things on every rank:

1. for each model, in alphabetical order, the number of updates for which every rank has batches;
2. whether to stop, because some rank is out of time or has failed (this does not change the numbers of updates);
3. the lowest rank that has failed, or None.

It runs on every step, so it may call only one collective. `all_gather_object` counts as two.
"""

import torch
import torch.distributed as dist

from course_lib.distributed import rank_device


def vote(batches: dict[str, int], out_of_time: bool, failed: bool) -> tuple[dict[str, int], bool, int | None]:
    """Collective."""
    raise NotImplementedError


# As handed out: 9ab5e0beae7c
