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
    # solution:
    # Why this is right: an all-reduce carries no names, so each place in the ballot has to mean the same on all ranks,
    # and sorting sees to that. Each question is then put as a minimum. "Does any rank want to stop?" is "can all go
    # on?", and a healthy rank enters a number above every rank's. One all_gather of the ballots would do as well.
    names, nobody = sorted(batches), dist.get_world_size()
    go_on = not (out_of_time or failed)
    answers = [*(batches[name] for name in names), go_on, dist.get_rank() if failed else nobody]
    ballot = torch.tensor(answers, device=rank_device())
    dist.all_reduce(ballot, op=dist.ReduceOp.MIN)
    *updates, all_go_on, culprit = ballot.tolist()
    return dict(zip(names, updates, strict=True)), not all_go_on, None if culprit == nobody else culprit
    # starter:
    # raise NotImplementedError
    # end
