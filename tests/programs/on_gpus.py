"""Workers for two ranks with GPUs. Each fault of the first group is marked, and has a fixed twin."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from course_lib.distributed import any_rank, rank_device


def _learner(rank, network):
    model = DDP(network.to(rank_device()), device_ids=[rank_device()])
    torch.manual_seed(rank)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def _batch():
    return torch.randn(16, 4).to(rank_device())


def _step(optimizer, outputs):
    optimizer.zero_grad()
    outputs.square().mean().backward()
    optimizer.step()


def validates_on_rank_0(rank, world_size, fixed):
    model, optimizer = _learner(rank, nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)))
    for _ in range(3):
        model.train()
        for _ in range(4):
            _step(optimizer, model(_batch()))
        if rank == 0:
            model.eval()
            with torch.no_grad():
                (model.module if fixed else model)(_batch()).sum().item()  # <- here
        dist.barrier()  # <- here


def stops_on_its_own_kl(rank, world_size, fixed):
    model, optimizer = _learner(rank, nn.Linear(4, 2))
    for _ in range(3):
        for epoch in range(4):
            _step(optimizer, model(_batch()))
            too_far = 0.004 * (epoch + 1) * (rank + 1) > 0.015
            if any_rank(too_far) if fixed else too_far:
                break
        dist.barrier()  # <- here


def bypasses_the_wrapper(rank, world_size, fixed):
    model, optimizer = _learner(rank, nn.Linear(4, 2))
    for _ in range(20):
        optimizer.zero_grad()
        (model if fixed else model.module)(_batch()).square().mean().backward()  # <- here
        optimizer.step()  # <- here


class _TwoHeads(nn.Module):
    """The reward head fills the first buckets. A rank that skips it sends them before the layer's all-reduce."""

    def __init__(self):
        super().__init__()
        self.trunk, self.norm = nn.Linear(4, 64), nn.SyncBatchNorm(64)
        self.policy, self.reward = nn.Linear(64, 2), nn.Linear(64, 1)

    def forward(self, observations, skip):
        features = self.trunk(observations)
        loss = 0 if skip else self.reward(features).square().mean()
        return loss + self.policy(self.norm(features)).square().mean()


def skips_a_head_beside_sync_batch_norm(rank, world_size, fixed):
    model = DDP(_TwoHeads().to(rank_device()), find_unused_parameters=True, bucket_cap_mb=1e-4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(rank)
    for step in range(4):
        _step(optimizer, model(_batch(), skip=rank == 1 and step == 2 and not fixed))  # <- here
    dist.barrier()


def misses_the_first_collective(rank, world_size, fixed):
    """Without `device_id`, rank 0 waits while NCCL connects, before Flight Recorder has anything to say."""
    store = dist.PrefixStore("again", dist.group.WORLD.get_group_store())
    dist.destroy_process_group()
    dist.init_process_group("nccl", store=store, rank=rank, world_size=world_size)
    if rank == 1:
        time.sleep(3)  # late, which is no fault
    if rank == 0 or fixed:
        dist.all_reduce(steps := torch.ones(1, device=rank_device()))  # <- here
        assert steps.item() == 2


def sync_batch_norm_gap(rank, world_size):
    """Return how far gradients and running statistics are from those of plain BatchNorm on the pooled rows."""
    torch.manual_seed(0)
    rows, weights = torch.randn(2, 24, 4, dtype=torch.float64)
    states = []
    for layer in (nn.BatchNorm1d, nn.SyncBatchNorm):
        torch.manual_seed(1)
        network = nn.Sequential(nn.Linear(4, 8), layer(8), nn.Tanh(), nn.Linear(8, 4)).double()
        if layer is nn.BatchNorm1d:
            (network(rows) * weights).sum().backward()
        else:
            mine, device = slice(10) if rank == 0 else slice(10, None), rank_device()
            model = DDP(network.to(device))
            (model(rows[mine].to(device)) * weights[mine].to(device) * world_size).sum().backward()
        tensors = [*(it.grad for it in network.parameters()), network[1].running_mean, network[1].running_var]
        states.append(torch.cat([tensor.cpu().flatten() for tensor in tensors]))
    return (states[0] - states[1]).abs().max().item()


def shares_out_a_batch(rank, world_size, own_statistics):
    """For `compare`: the ranks together see the batch of one rank."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))
    model = DDP(network.to(rank_device()))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(30):
        inputs, returns = torch.randn(64, 4).to(rank_device()), torch.randn(64, 1).to(rank_device())
        mine = slice(rank, None, world_size)
        advantages = returns[mine] - (returns[mine] if own_statistics else returns).mean()
        _step(optimizer, model(inputs[mine]) - advantages)
