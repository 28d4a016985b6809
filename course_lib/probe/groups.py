"""Hooks on process groups, for what Flight Recorder misses: making and leaving them, send and receive, roots."""

import contextlib
import functools
import inspect
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any
from urllib.parse import urlparse

from course_lib.probe import records, tracer
from course_lib.probe.cores import thread_share
from course_lib.probe.frames import site_of
from course_lib.probe.patching import guarded, wrap
from course_lib.probe.rank import become_rank
from course_lib.probe.recorder import position

_RING = "512"  # a dump costs in proportion, and the tracer dumps often enough for this
_FIRST_COLLECTIVES = {"allreduce": "all_reduce", "allgather": "all_gather"} | {
    name: name for name in ("barrier", "broadcast", "reduce", "gather", "scatter", "reduce_scatter")
}
_transfers: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()  # by their Work


def watch_groups(c10d: Any) -> None:
    wrap(c10d, "init_process_group", functools.partial(_init_process_group, c10d))
    if records.NO_TRACE not in os.environ:
        _trace_calls(c10d)
    # launch's fork server has imported torch before us, so its public names already point at the originals.
    for name in ("init_process_group", "destroy_process_group"):
        if hasattr(public := sys.modules["torch.distributed"], name):
            setattr(public, name, getattr(c10d, name))


def _trace_calls(c10d: Any) -> None:
    wrap(c10d, "_new_group_with_tag", functools.partial(_new_group, c10d), sees="the members of subgroups")
    wrap(c10d, "destroy_process_group", functools.partial(_destroy_process_group, c10d))
    wrap(c10d.Work, "wait", _wait, sees="which ranks are blocked")
    wrap(c10d.ProcessGroup, "monitored_barrier", _monitored_barrier)
    for name in ("send", "recv"):
        wrap(c10d.ProcessGroup, name, functools.partial(_transfer, name), sees="send and recv")
    for name in ("allreduce", "broadcast", "reduce", "gather", "scatter"):
        wrap(c10d.ProcessGroup, name, _collective)
    for name, what in _FIRST_COLLECTIVES.items():
        wrap(c10d.ProcessGroup, name, functools.partial(_connect, what))
    wrap(
        sys.modules["torch.distributed"],
        "_verify_params_across_processes",
        functools.partial(_connect, "DDP's constructor"),
    )


def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    try:
        return dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    except TypeError:
        return {}  # the call itself will say what is wrong


def _init_process_group(c10d: Any, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    given = _arguments(original, args, kwargs)
    rank, world_size = (_number(given.get(name), name.upper()) for name in ("rank", "world_size"))
    again = c10d.is_initialized()  # torch will refuse
    if rank is not None and not again:
        become_rank(rank)  # early, since the rendezvous may fail or hang
    if records.NO_TRACE not in os.environ and not again:
        if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:
            os.environ.setdefault("TORCH_FR_BUFFER_SIZE", _RING)
        tracer.start(_rendezvous(given), rank, world_size)
    original(*args, **kwargs)
    become_rank(c10d.get_rank())
    if "nccl" in c10d.get_backend_config():
        records.record("nccl")
    if trace := tracer.current():
        _add_group(c10d, trace, c10d.GroupMember.WORLD)
        trace.joined(c10d.get_rank(), c10d.get_world_size())
    if "OMP_NUM_THREADS" not in os.environ:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", c10d.get_world_size()))
        sys.modules["torch"].set_num_threads(thread_share(ranks))


def _number(given: object, variable: str) -> int | None:
    return next((int(text) for text in (str(given), os.environ.get(variable, "")) if text.isdecimal()), None)


def _rendezvous(given: dict[str, Any]) -> str:
    """Name the meeting point, in a way that does not depend on how a rank spells the host."""
    if (store := given.get("store")) is not None:
        store = getattr(store, "underlying_store", store)
        return f"port {store.port}" if hasattr(store, "port") else getattr(store, "path", "a store")
    url = urlparse(str(given.get("init_method") or "env://"))
    if url.scheme == "file":
        return os.path.realpath(url.path)
    return f"port {url.netloc.rpartition(':')[2] if url.scheme == 'tcp' else os.environ.get('MASTER_PORT')}"


def _new_group(c10d: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not (trace := tracer.current()):
        return original(*args, **kwargs)
    given = _arguments(original, args, kwargs)
    ranks = given.get("ranks")
    members = sorted(map(int, ranks)) if ranks is not None else list(range(trace.world_size))
    # torch names a group by counting calls, so ranks that have counted differently wait under different names.
    number = None if given.get("use_local_synchronization") else c10d.get_pg_count()
    what = f"new_group({members})" + (f", its group number {number}" if number else "")
    wait = trace.count(what, members, what)
    if number:
        trace.creations.append(wait | {"number": number, "site": site_of(), "time": time.time_ns()})
    with trace.waiting_in(wait) if trace.rank in members else contextlib.nullcontext():
        group = original(*args, **kwargs)
    if trace.rank in members:
        _add_group(c10d, trace, group)
    return group


@guarded("a process group")
def _add_group(c10d: Any, trace: tracer.Tracer, group: Any) -> None:
    name, backends = group.group_name, c10d.get_backend_config(group)
    trace.groups[name] = c10d.get_process_group_ranks(group)
    if "nccl" in backends and "gloo" in backends:
        trace.recorder.renamed[name, "nccl"] = f"{name}/nccl"
        trace.groups[f"{name}/nccl"] = trace.groups[name]
    elif "nccl" in backends and group.bound_device_id is None:
        trace.unconnected.add(name)


def _connect(what: str, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    """Without `device_id`, NCCL waits for the other ranks in a group's first collective, and records it only then."""
    if not (trace := tracer.current()) or not trace.unconnected or (name := group.group_name) not in trace.unconnected:
        return original(group, *args, **kwargs)
    trace.unconnected.remove(name)
    with trace.waiting_in(trace.count(name, trace.groups[name], what)):
        return original(group, *args, **kwargs)


def _destroy_process_group(c10d: Any, original: Callable[..., None], group: Any = None) -> None:
    if (trace := tracer.current()) and group in (None, c10d.GroupMember.WORLD):
        trace.leave(site_of(), sys.exception())
    original(group)


def _monitored_barrier(original: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    if not (trace := tracer.current()) or group.group_name not in trace.groups:
        return original(group, *args, **kwargs)
    wait = trace.count(f"{group.group_name} monitored", trace.groups[group.group_name], "monitored_barrier")
    with trace.waiting_in(wait):
        return original(group, *args, **kwargs)


def _transfer(name: str, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    work = original(group, *args, **kwargs)
    _count_transfer(name, work, group, args)
    return work


@guarded("send and recv")
def _count_transfer(name: str, work: Any, group: Any, args: Any) -> None:
    if (trace := tracer.current()) and work is not None and group.group_name in trace.groups:
        peer = trace.groups[group.group_name][args[1]]
        ends = [trace.rank, peer] if name == "send" else [peer, trace.rank]
        what = f"send to rank {peer}" if name == "send" else f"recv from rank {peer}"
        _transfers[work] = trace.count(f"{group.group_name} {ends}", ends, what)


def _wait(original: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
    if _transfers and (wait := _transfers.pop(work, None)) and (trace := tracer.current()):
        with trace.waiting_in(wait):
            return original(work, *args, **kwargs)
    return original(work, *args, **kwargs)


def _collective(original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 1:
        _note_options(group, args[:-1], args[-1])
    return original(group, *args, **kwargs)


@guarded("the roots and reduce operations of collectives")
def _note_options(group: Any, operands: Any, options: Any) -> None:
    tensors = [it for operand in operands if isinstance(operand, list) for it in operand if not isinstance(it, list)]
    if tensors and (trace := tracer.current()) and (members := trace.groups.get(group.group_name)):
        parts = [options.reduceOp.op.name] if hasattr(options, "reduceOp") else []
        if 0 <= getattr(options, "rootRank", -1) < len(members):
            parts.append(f"root {members[options.rootRank]}")
        with contextlib.suppress(RuntimeError):  # no backend takes this device, as the call itself is about to say
            trace.recorder.note_options(position(group, tensors[0].device), ", ".join(parts))
