"""gloo groups that call themselves NCCL, and refuse what NCCL would refuse."""

import functools
import json
import os
import traceback
from dataclasses import dataclass

import torch
import torch.distributed as dist
from simulated_cuda import CPU, device_of, open_gpu, process, replace_outside_torch, tensors_in
from torch.distributed import distributed_c10d as c10d

from course_lib.probe.patching import wrap

_CALLS = ["allreduce", "allgather", "_allgather_base", "all_gather_single", "broadcast", "reduce", "gather", "scatter"]
_CALLS += ["reduce_scatter", "_reduce_scatter_base", "alltoall", "alltoall_base", "send", "recv"]


@dataclass
class Nccl:
    """The part of a group that carries GPU tensors."""

    takes_cpu_tensors: bool  # through a second backend
    gpu: torch.device | None = None  # known once it has connected


_groups = {}  # by name; a plain gloo group has None
_device_id = None  # of the default group


def _init_process_group(original, *args, device_id=None, **kwargs):
    global _device_id
    _device_id = None if device_id is None else open_gpu(device_id)
    original(*args, **kwargs)


def _make_group(original, size, rank, members, backend, *args, **kwargs):
    config = str(c10d.BackendConfig(backend))
    group, store = original(size, rank, members, c10d.Backend("gloo") if "nccl" in config else backend, *args, **kwargs)
    if isinstance(group, dist.ProcessGroup):  # otherwise this rank is no member
        _groups[group.group_name] = None
        if "nccl" in config:
            open_gpu()
            _groups[group.group_name] = Nccl(takes_cpu_tensors="cpu:" in config)
            c10d._world.pg_map[group], c10d._world.pg_backend_config[group] = (backend, store), config
            if _device_id:
                _connect(group, _device_id)
    return group, store


def _connect(group, gpu):
    """Wait for every member, with no record of it in Flight Recorder, and refuse two on one GPU of one host."""
    _log_version()
    store = group.get_group_store()
    store.set(f"gpu/{group.rank()}", json.dumps([os.environ.get("NCCL_HOSTID"), gpu.index]))
    places = [store.get(f"gpu/{rank}") for rank in range(group.size())]
    if len(set(places)) < len(places):
        raise dist.DistBackendError(f"NCCL error: invalid usage. Duplicate GPU detected : two ranks both on {gpu}")
    _groups[group.group_name].gpu = gpu


def _log_version():
    """NCCL logs to stdout. It heeds NCCL_DEBUG_FILE only at levels above VERSION."""
    if level := os.environ.get("NCCL_DEBUG", "").upper():
        with open(os.environ.get("NCCL_DEBUG_FILE" if level != "VERSION" else "", "/dev/stdout"), "a") as log:
            print("NCCL version: simulated", file=log)


def _check(group, tensors):
    nccl = _groups.get(group.group_name)
    if nccl is None or torch._C._current_graph_task_id() != -1:  # tensors that autograd makes have no label
        return
    for tensor in tensors:
        if (device := device_of(tensor)) == CPU:
            if not nccl.takes_cpu_tensors and not _carries_objects():
                raise RuntimeError("No backend type associated with device type cpu")
            continue
        if nccl.gpu is None:
            _connect(group, device)
        if device != nccl.gpu:
            raise dist.DistBackendError(f"Tensor found on device {device} but backend constrained to {nccl.gpu}")


def _carries_objects():
    """For pickled objects, torch picks a device that the real group takes."""
    return any(frame.f_code.co_name.endswith(("_object", "_object_list")) for frame, _ in traceback.walk_stack(None))


def _collective(name, original, group, *args, **kwargs):
    _check(group, tensors := list(tensors_in(args)))
    on_gpu = [tensor for tensor in tensors if device_of(tensor) != CPU]
    if _groups.get(group.group_name):
        direct = on_gpu[-1:] if name in ("allgather", "gather") else on_gpu  # these copy into their list of outputs
        if not all(tensor.is_contiguous() for tensor in direct):
            raise ValueError("Tensors must be contiguous")
    elif on_gpu and name in ("send", "recv"):
        raise RuntimeError(f"gloo cannot {name} a tensor on a GPU")
    return original(group, *args, **kwargs)


def _barrier(original, group, *args, **kwargs):
    if (nccl := _groups.get(group.group_name)) and nccl.gpu is None and not nccl.takes_cpu_tensors:
        _connect(group, torch.device("cuda", process.current))
    return original(group, *args, **kwargs)


def _wrap_in_ddp(original, group, parameters, *args):
    """DDP's later collectives are made in C++, on the device of these parameters."""
    _check(group, parameters)
    return original(group, parameters, *args)


def install():
    replace_outside_torch(dist, "is_nccl_available", lambda: True)
    c10d.default_pg_nccl_timeout = c10d.default_pg_timeout
    torch.cuda.nccl.version = lambda: (0, 0, 0)  # torch logs it with every error
    wrap(c10d, "init_process_group", _init_process_group)
    dist.init_process_group = c10d.init_process_group
    wrap(c10d, "_new_process_group_helper", _make_group)
    for name in _CALLS:
        wrap(dist.ProcessGroup, name, functools.partial(_collective, name))
    wrap(dist.ProcessGroup, "barrier", _barrier)
    wrap(dist, "_verify_params_across_processes", _wrap_in_ddp)
    bindings = torch._C._distributed_c10d
    bindings._dump_nccl_trace_json = bindings._dump_fr_trace_json  # the same entries, under gloo's name
