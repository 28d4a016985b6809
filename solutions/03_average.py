"""Average gradients by hand, over unequal shards. (write, easy, 8 minutes)

Each rank has called `backward` on the mean loss of its own `rows` transitions, and `rows` differs between ranks.
Write `average_gradients` so that every rank is left with the gradient of the mean loss over all transitions.
"""

import torch
import torch.distributed as dist
from torch import nn


def average_gradients(model: nn.Module, rows: int) -> None:
    """Change each parameter's `.grad` in place. Collective."""
    # solution:
    # Why this is right: a rank's gradient is the sum over its rows divided by `rows`. Multiplied by rows / total, it
    # is that sum divided by the total, and these add up over the ranks to the pooled mean. The world size never
    # appears: dividing by it is the special case of equal shards, which is all that DDP knows.
    total = torch.tensor(rows, device=next(model.parameters()).device)
    dist.all_reduce(total)
    for parameter in model.parameters():
        parameter.grad *= rows / total.item()
        dist.all_reduce(parameter.grad)
    # starter:
    # raise NotImplementedError
    # end
