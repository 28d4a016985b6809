"""The books do not balance. (bug hunt, medium, 10 minutes)

Each learner rank has a `Feed` between its actor and its updates, and time passes in ticks. The ranks stay in step and
memory stays flat. But the queue was meant to block, and far more rollouts are produced than are ever trained on.
There are two faults. Repair them, so that on every rank and in every tick:

- produced = trained + in flight, with at most `room` rollouts in flight, and the oldest is trained on first;
- the actor plays once if there is room for a rollout;
- all ranks train once if each has a rollout, and otherwise none does.
"""

from collections import deque
from collections.abc import Callable

import torch
import torch.distributed as dist

from course_lib.distributed import rank_device


class Feed:
    def __init__(self, room: int) -> None:
        self.room = room
        self.queue = deque(maxlen=room)

    def in_flight(self) -> int:
        return len(self.queue)

    def tick(self, play: Callable[[], object], train: Callable[[object], None]) -> None:
        """Collective. `play()` lets the actor work for one tick, and returns a rollout if it finished one, or None."""
        rollout = play()
        if rollout is not None:
            self.queue.append(rollout)

        batch = self.queue.popleft() if self.queue else None
        ready = torch.tensor(int(batch is not None), device=rank_device())
        dist.all_reduce(ready, op=dist.ReduceOp.MIN)
        if ready:
            train(batch)


# As handed out: 36bd0e4990cd
