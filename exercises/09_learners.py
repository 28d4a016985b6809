"""They voted, and still learn nonsense. (bug hunt, medium, 10 minutes)

Several learners have networks of the same size, and come in the same order on every rank. `learner.waiting` is the
number of new transitions in this rank's memory. `learner.update()` is a collective, and needs BATCH of them on every
rank. There is time for only MOST updates in a step, so of the learners that can be updated, those with the most
transitions waiting in the whole job get one update each.

The first version of `update_some` hung, so its author added an all-reduce. Now torch reports nothing, and the models
learn nonsense. Repair it so that it does what the paragraph above says.
"""

import torch
import torch.distributed as dist

from course_lib.distributed import rank_device

BATCH, MOST = 32, 2


def update_some(learners: list) -> None:
    """Collective."""
    ready = [learner for learner in learners if learner.waiting >= BATCH]
    ready.sort(key=lambda learner: -learner.waiting)
    count = torch.tensor(min(len(ready), MOST), device=rank_device())
    dist.all_reduce(count, op=dist.ReduceOp.MIN)
    for learner in ready[: int(count)]:
        learner.update()


# As handed out: 5575cb208a0e
