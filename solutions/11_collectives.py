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
    # solution:
    # Why this is right: a small collective costs the same for one number as for a hundred, so ask when each number is
    # known and when it is needed. The row counts are all known before the first step, and no step reads the pooled
    # losses, so each kind can travel as one tensor. Only the gradients are needed as soon as they are known. The
    # barrier did nothing that the gradients' all-reduce does not do already.
    totals = torch.tensor([len(inputs) for inputs, _ in minibatches], device=model.device)
    dist.all_reduce(totals)
    for _ in range(epochs):
        for (inputs, targets), rows in zip(minibatches, totals, strict=True):
            loss = (model(inputs) - targets).square().sum() / rows
            optimizer.zero_grad()
            (loss * dist.get_world_size()).backward()
            optimizer.step()
            losses.append(loss.detach())
    pooled = torch.stack(losses)
    dist.all_reduce(pooled)
    return pooled.tolist()
    # starter:
    # for _ in range(epochs):
    #     for inputs, targets in minibatches:
    #         rows = torch.tensor(len(inputs), device=inputs.device)
    #         dist.all_reduce(rows)
    #         loss = (model(inputs) - targets).square().sum() / rows
    #         optimizer.zero_grad()
    #         (loss * dist.get_world_size()).backward()
    #         optimizer.step()
    #         pooled = loss.detach().clone()
    #         dist.all_reduce(pooled)
    #         losses.append(pooled.item())
    #     dist.barrier()
    # return losses
    # end
