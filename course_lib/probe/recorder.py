"""Reads Flight Recorder, and works out who asked for each collective. Its private calls are all here.

gloo and NCCL keep separate rings with entries of the same form. An entry has the Python stack that enqueued it, which
tells DDP's own collectives from the script's. It does not name a model, so the hooks leave notes for that.

A note says how many collectives its backend had started, and holds no time. The recorder's clock is not Python's on
every system: on macOS it counts from the machine's start.
"""

import bisect
import functools
import math
import pickle
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from course_lib.probe.frames import Site, is_user_file
from course_lib.probe.patching import blind_spots, wrap

_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_KEPT = 2000
# The first of these that is on the stack decides. Functions in torch, not in the user's code.
_ORIGINS = (
    ("join", {"notify_join_context", "_get_num_nonjoined_procs", "_notify_procs_to_terminate"}),
    ("stand-in", {"main_hook", "post_hook"}),  # a rank that has joined, answering its peers' collectives
    ("join", {"_check_global_requires_backward_grad_sync"}),
    ("buffers", {"_sync_buffers"}),
    ("constructor", {"_verify_param_shape_across_processes", "_sync_module_states"}),
)

Channel = tuple[str, str]  # a group's name and one of its backends, which counts its collectives by itself
Position = tuple[Channel, int]  # and how many it has started
Note = tuple[Any, ...]  # starts with that count
_this_thread = threading.local()


class Recorder:
    def __init__(self) -> None:
        self._started = time.time_ns()
        self._since = max(
            (it["time_created_ns"] for _, it in _entries(stacks=False)), default=0
        )  # rings outlive groups
        self._clock_offset: int | None = None  # from the recorder's clock to ours
        self._calls: dict[tuple[str, int], dict[str, Any]] = {}
        self._buckets: dict[str, tuple[int, int]] = {}  # by network: its latest backward pass, and its buckets so far
        self._notes: defaultdict[tuple[str, Channel], deque[Note]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self.renamed: dict[Channel, str] = {}  # the second backend of a group is reported as a group of its own
        self._latest_gradient: tuple[str, int] | None = None
        self.progress: dict[str, int] = {}  # by group: the number of the last collective enqueued

    def note_options(self, at: Position, options: str) -> None:
        """The next collective has these options."""
        self._notes["options", at[0]].append((at[1], options))

    def note_wrapper(self, at: Position, network: str | None, site: Site) -> None:
        """A DDP wrapper's forward begins."""
        self._notes["wrapper", at[0]].append((at[1], network, site))

    def note_gradient(self, group: str, parameter: Any, network: str, backward_pass: int) -> None:
        """A parameter has its gradient, so a bucket that this thread sends next is of its network."""
        if self._latest_gradient != (network, backward_pass):
            self._latest_gradient = network, backward_pass
            channel, count = position(_bindings()._resolve_process_group(group), parameter.device)
            self._notes["gradient", channel].append((count, network, backward_pass, str(threading.get_ident())))

    def status(self) -> tuple[object, bool]:
        """Return a value that changes with every collective, and whether one may be unfinished. Cheap."""
        groups = [group for dump in _dump(collectives=False).values() for group in dump.get("pg_status", {}).values()]
        counts = [(str(group["last_enqueued_collective"]), str(group["last_completed_collective"])) for group in groups]
        return counts, any(enqueued != completed for enqueued, completed in counts)

    def calls(self) -> list[dict[str, Any]]:
        """Return the collectives that are still in the rings, oldest first."""
        entries = [
            ((backend, entry["record_id"]), entry)
            for backend, entry in _entries(stacks=True)
            if entry["time_created_ns"] > self._since and not entry["is_p2p"]
        ]
        entries.sort(key=lambda pair: pair[1]["time_created_ns"])
        notes = {key: list(some) for key, some in dict(self._notes).items()}
        self._calls = {key: self._calls.get(key) or self._label(entry, notes) for key, entry in entries[-_KEPT:]}
        for key, entry in entries[-_KEPT:]:
            self._calls[key]["done"] = entry["retired"] or entry["state"] == "completed"
        return list(self._calls.values())

    def _label(self, entry: Any, notes: dict[tuple[str, Channel], list[Note]]) -> dict[str, Any]:
        backend, _, op = entry["profiling_name"].partition(":")
        channel, frames = (entry["process_group"][0], backend), entry.get("frames", ())
        group, origin = self.renamed.get(channel, channel[0]), _origin(op, frames)
        earlier = entry["op_id" if backend == "gloo" else "collective_seq_id"] - 1  # as `position` counts
        options, wrapper, gradient = (
            _latest(notes.get((kind, channel), []), earlier) for kind in ("options", "wrapper", "gradient")
        )
        call = {
            "group": group,
            "number": entry["collective_seq_id"],
            "op": "barrier" if op == "all_reduce_barrier" else op,
            "origin": origin,
            "time": self._our_time(entry["time_created_ns"]),
            "site": [(frame["filename"], frame["line"]) for frame in frames if is_user_file(frame["filename"])][:2],
        }
        # Elsewhere the ranks' inputs may rightly differ in size.
        if op in ("all_reduce", "broadcast", "reduce", "gather") or (backend, op) == ("gloo", "all_gather"):
            call["size"] = sum(map(math.prod, entry["input_sizes"]))
            call["dtype"] = next(iter(entry["input_dtypes"]), "")
        if origin in ("buffers", "rebuild") and wrapper:
            call["network"] = wrapper[1]
        elif origin == "bucket":
            if call.get("dtype") == "Int":
                call["origin"] = "unused"
            if gradient and gradient[3] == str(entry.get("thread_id")):
                _, network, backward_pass, _ = gradient
                latest_pass, count = self._buckets.get(network, (None, 0))
                count = count + 1 if latest_pass == backward_pass else 1
                self._buckets[network] = backward_pass, count
                call |= {"network": network, "bucket": count}
        elif origin in ("call", "backward"):
            call["name"] = _public_name(frames)
            if options and options[0] == earlier:
                call["options"] = options[1]
        if not call["site"] and origin in ("bucket", "backward") and wrapper:
            call["site"] = wrapper[2]  # on CUDA, backward runs on a thread without the user's frames
        self.progress[group] = max(call["number"], self.progress.get(group, 0))
        return call

    def _our_time(self, created: int) -> int:
        """On another clock, count from our start. That keeps the order, and makes no call later than it was."""
        if self._clock_offset is None:
            self._clock_offset = 0 if self._started <= created <= time.time_ns() else self._started - created
        return created + self._clock_offset


def position(group: Any, device: Any) -> Position:
    """Return which of the group's backends serves `device`, and how many collectives it has started."""
    backend = group._get_backend(device)
    return (group.group_name, backend.name()), backend._get_sequence_number_for_group()


def _bindings() -> Any:
    return sys.modules["torch"]._C._distributed_c10d


def _entries(stacks: bool) -> list[tuple[str, Any]]:
    dumps = _dump(collectives=True, stacks=stacks)
    return [(backend, entry) for backend, dump in dumps.items() for entry in dump.get("entries", ())]


def _dump(collectives: bool, stacks: bool = False) -> dict[str, Any]:
    bindings = _bindings()
    if not hasattr(bindings, _DUMPS["gloo"]):
        blind_spots["collectives on gloo"] = f"this version of torch has no `{_DUMPS['gloo']}`"
    _refuse_lazy_imports_to_dumps()
    dumps = {backend: getattr(bindings, name) for backend, name in _DUMPS.items() if hasattr(bindings, name)}
    _this_thread.dumping = True
    try:
        return {backend: pickle.loads(dump(collectives, stacks, False)) for backend, dump in dumps.items()}
    finally:
        _this_thread.dumping = False


@functools.cache
def _refuse_lazy_imports_to_dumps() -> None:
    """A dump looks for `torch._inductor`, which imports it. On our thread that would race with the rank's imports."""

    def lazy_attribute(original: Callable[[str], Any], name: str) -> Any:
        if getattr(_this_thread, "dumping", False):
            raise AttributeError(name)
        return original(name)

    wrap(sys.modules["torch"], "__getattr__", lazy_attribute)


def _latest(notes: list[Note], count: int) -> Note | None:
    index = bisect.bisect_right(notes, count, key=lambda note: note[0])
    return notes[index - 1] if index else None


def _origin(op: str, frames: Any) -> str:
    if not frames:
        return "bucket" if op == "all_reduce" else "unknown"
    in_torch = {frame["name"] for frame in frames if "/torch/" in frame["filename"]}
    if any(frame["name"] == "__exit__" and frame["filename"].endswith("algorithms/join.py") for frame in frames):
        in_torch.add("main_hook")  # which may be the user's own
    for origin, functions in _ORIGINS:
        if functions & in_torch:
            return origin
    if frames[0]["name"] == "_engine_run_backward":
        return "bucket"
    if frames[0]["name"] == "_pre_forward":
        return "rebuild"
    return "backward" if in_torch & {"_engine_run_backward", "backward"} else "call"


def _public_name(frames: Any) -> str:
    """Return what the script called, such as all_gather_object, which the recorder knows as two all_gathers."""
    name = ""
    for frame in frames:
        if frame["filename"].endswith("nn/modules/_functions.py"):
            return f"SyncBatchNorm's {name}"
        if is_user_file(frame["filename"]):
            break
        if frame["filename"].endswith("distributed_c10d.py"):
            name = frame["name"]
    return name
