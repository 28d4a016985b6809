"""The launcher and the ranks of a warm launch. Runs in forks of the fork server."""

import os
import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from course_lib.distributed import place
from course_lib.distributed.joining import use_loopback
from course_lib.errors import UsageError
from course_lib.probe.cores import thread_share
from course_lib.probe.hooks import install
from course_lib.runner.request import Request, result_file

# Keeps the group alive until the process ends. If a DDP wrapper held the last reference, it would join gloo's threads
# while holding the GIL, which they may be waiting for: a deadlock, for a worker that calls destroy_process_group.
_groups: list[object] = []


def start_ranks(request: Request, folder: Path, probe_variables: dict[str, str]) -> NoReturn:
    status = 1
    try:
        os.environ.clear()
        os.environ.update(request.environment | probe_variables | {"PYTHONUNBUFFERED": "1"})
        os.chdir(request.cwd)
        sys.path[:] = request.path
        use_loopback(force=True)
        install()
        tempfile.tempdir = str(folder)  # start_processes leaves a file behind for each rank that raises
        ranks = mp.start_processes(_rank, (request, folder), request.world_size, join=False, start_method="fork")
        while not ranks.join(grace_period=1):  # time for a failed rank's peers to write their traces
            pass
        status = 0
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(status)


def _rank(rank: int, request: Request, folder: Path) -> None:
    world_size = request.world_size
    tempfile.tempdir = None
    # Forks share their parent's generators. Separate interpreters would each have drawn a seed.
    torch.default_generator.seed()
    np.random.seed()
    threads = os.environ.setdefault("OMP_NUM_THREADS", str(thread_share(world_size)))
    torch.set_num_threads(int(threads.split(",")[0]))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    placement = place(rank, world_size, device=request.device, backend=request.backend, share_gpus=request.share_gpus)
    backend = placement.backend
    if backend == "nccl" and request.backend == "auto":
        backend = "cpu:gloo,cuda:nccl"  # so that a worker that was written for the CPU runs here too
    store = dist.FileStore(str(folder / "store"), world_size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, device_id=placement.device_id)
    _groups.append(dist.group.WORLD)
    # A rank that left at once would hang up on peers that are still connecting. The store is no collective.
    store.set(f"connected/{rank}", "")
    store.wait([f"connected/{peer}" for peer in range(world_size)])
    worker, args = pickle.loads(request.call)
    result = worker(rank, world_size, *args)
    with result_file(folder, rank).open("wb") as file:
        try:
            _ResultPickler(file).dump(result)
        except Exception as error:
            raise UsageError(f"What rank {rank} returned cannot be sent back to the caller: {error}") from None
    if dist.is_initialized():
        dist.destroy_process_group()


class _ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Moves tensors to the CPU, so that the caller does not initialise CUDA to read a result."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)
