"""An update that talks too much. (bug hunt, medium, 10 minutes)

`learn` is correct: it equals one process on the pooled rows, although each minibatch has another number of rows on each
rank. But the cost model allows K × M + 2 collectives for K epochs of M minibatches, and this makes about three times
as many. Get down to that number, DDP's own included, and leave the weights and the returned losses as they are.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP


def learn(model: DDP, optimizer: torch.optim.Optimizer, minibatches: list[tuple[Tensor, Tensor]], epochs: int) -> list:
    """Take a step on each minibatch in each epoch. Return every step's loss over the rows of all ranks. Collective."""
    losses = []
    for _ in range(epochs):
        for inputs, targets in minibatches:
            rows = torch.tensor(len(inputs), device=inputs.device)
            dist.all_reduce(rows)
            loss = (model(inputs) - targets).square().sum() / rows
            optimizer.zero_grad()
            (loss * dist.get_world_size()).backward()
            optimizer.step()
            pooled = loss.detach().clone()
            dist.all_reduce(pooled)
            losses.append(pooled.item())
        dist.barrier()
    return losses


# As handed out: bae1718337a3
