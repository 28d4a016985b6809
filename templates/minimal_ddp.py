"""The least that a DDP program needs, on CPUs and on GPUs. Copy it, and replace the model and the data in `train`.

    python minimal_ddp.py --ranks 2
    torchrun --standalone --nproc-per-node 2 minimal_ddp.py

A comment that starts with "DDP, lesson NN" marks code that one process would not need, and names the lesson about it.
"""

import argparse
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def train(rank: int, world_size: int, device: torch.device) -> None:
    model = nn.Linear(4, 1).to(device)
    ddp_model = DDP(model)  # DDP, lesson 03: copies rank 0's weights to all ranks
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(rank)  # DDP, lesson 04: each rank draws different data

    for _ in range(100):  # DDP, lesson 07: all ranks must take the same number of steps
        inputs = torch.randn(32, 4, device=device)
        loss = nn.functional.mse_loss(ddp_model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()  # DDP, lesson 03: averages the gradients over the ranks
        optimizer.step()

    total = loss.detach().clone()
    dist.all_reduce(total)  # DDP, lesson 05: every rank must call this, although only rank 0 prints
    if rank == 0:
        print(f"{world_size} ranks on {device.type} ({dist.get_backend()}): loss {total.item() / world_size:.2g}")


def worker(local_rank: int, local_world_size: int, init_method: str) -> None:
    # DDP, lesson 01: torchrun sets these variables. Under mp.spawn, all ranks are on this machine.
    rank, world_size = int(os.environ.get("RANK", local_rank)), int(os.environ.get("WORLD_SIZE", local_world_size))
    if world_size == local_world_size:  # DDP, lesson 01: ranks on one machine need only the loopback interface
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    if "OMP_NUM_THREADS" not in os.environ:  # DDP, lesson 02: otherwise each rank starts a thread for every core
        torch.set_num_threads(1)

    if torch.cuda.device_count() >= local_world_size:  # DDP, lesson 02: NCCL needs a GPU for each rank
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", init_method, rank=rank, world_size=world_size, device_id=device)
    else:  # DDP, lesson 02: gloo works on CPUs
        device = torch.device("cpu")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or an optimizer may open GPU 0 on every rank
        dist.init_process_group("gloo", init_method, rank=rank, world_size=world_size)

    train(rank, world_size, device)
    dist.destroy_process_group()  # DDP, lesson 01: only after `train` has returned, so that the DDP wrapper is gone
    time.sleep(0.2)  # gloo's threads can abort the process if Python exits directly after a collective


if __name__ == "__main__":  # DDP, lesson 01: mp.spawn imports this file again in every rank
    parser = argparse.ArgumentParser(description="Fit a linear model with DDP.")
    parser.add_argument("--ranks", type=int, default=2, help="processes to start; ignored under torchrun")
    ranks = parser.parse_args().ranks
    if ranks < 1:
        sys.exit(f"`--ranks` must be 1 or more, not {ranks}.")
    if "LOCAL_RANK" in os.environ:  # DDP, lesson 01: torchrun has started the ranks already
        worker(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]), "env://")
    else:  # DDP, lesson 01: the ranks find each other through a file, so they need no free port
        with tempfile.TemporaryDirectory() as folder:
            mp.spawn(worker, args=(ranks, f"file://{folder}/store"), nprocs=ranks)
