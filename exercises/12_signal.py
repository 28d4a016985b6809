"""The warning that went unheard. (bug hunt, hard, 10 minutes)

The handler only sets a flag, and the ranks vote in every update. Yet once in a while a job ignores the scheduler's
warning and is killed, and more rarely one rank stops without the others. Repair `train`.

The check sends SIGUSR1 to one rank, during an update and then before each of your lines in turn. Wherever it lands,
all ranks must stop after the same update, the next one at the latest, and rank 0 alone must save that state.
Without a signal they do all the updates.
"""

import signal
from collections.abc import Callable

import torch
import torch.distributed as dist

from course_lib.distributed import rank_device


def train(update: Callable[[], None], save: Callable[[], None], updates: int) -> None:
    """Call `update`, which is a collective, `updates` times or until a warning comes. Then call `save`."""
    stop = False

    def on_warning(number, frame):
        nonlocal stop
        stop = True

    signal.signal(signal.SIGUSR1, on_warning)
    for _ in range(updates):
        update()
        votes = torch.tensor(int(stop), device=rank_device())
        dist.all_reduce(votes)
        stop = votes.item() > 0
        if stop:
            break
    if dist.get_rank() == 0:
        save()


# As handed out: 6afee72b6071
