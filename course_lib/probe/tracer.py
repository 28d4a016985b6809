"""Keeps a rank's trace file up to date from a side thread, which still runs when the rank hangs.

The file is replaced whole and has a fixed greatest size. diagnosis/trace.py describes its fields.
"""

import atexit
import contextlib
import functools
import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from course_lib.probe import records
from course_lib.probe.frames import Site, site_of
from course_lib.probe.patching import blind_spots, guarded, wrap
from course_lib.probe.recorder import Recorder
from course_lib.probe.training import Training, watch_training

_TICK_SECONDS = 0.1
_BUSY_TICK_SECONDS = 0.4  # while the rank makes progress, since every look takes the GIL from it
_TICKS_TO_STALL = 2  # with an unfinished collective; the rank is idle then, so writing costs it nothing
_TICKS_TO_REST = 10  # without one
_BUSY_SHARE = 0.005  # of a working rank's time, the most that goes into writing
_WAITING_ROOMS = ("/torch/distributed/", "/torch/autograd/", "/torch/nn/parallel/", "/torch/futures/", "/probe/")


class Tracer:
    """Follows one rank from one call of init_process_group to the next, or to its end."""

    def __init__(self, path: str, rendezvous: str, rank: int | None, world_size: int | None) -> None:
        self.pid, self.rank, self.world_size = os.getpid(), -1 if rank is None else rank, world_size or 0
        self.groups: dict[str, list[int]] = {}
        self.unconnected: set[str] = set()  # NCCL groups that will connect in their first collective
        self.creations: deque[dict[str, Any]] = deque(maxlen=256)
        self.recorder = Recorder()
        self.training = Training(self.recorder)
        self.state = "joining"
        self._path = path
        self._facts: dict[str, Any] = {"rendezvous": rendezvous, "started": time.time_ns()}
        self._counts: dict[str, int] = {}
        self._wait: dict[str, Any] | None = None
        self._rank_thread = threading.get_ident()
        self._writing, self._finished = threading.RLock(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="ddp-course probe", daemon=True)
        self._watcher.start()

    def joined(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size, self.state = rank, world_size, "running"
        if os.environ.get("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")) == "0":
            blind_spots["collectives"] = "Flight Recorder is switched off by a buffer size of 0"
        self.write()

    def count(self, channel: str, members: list[int], what: str) -> dict[str, Any]:
        """Number a call that Flight Recorder does not record, and that each of `members` has to match."""
        self._counts[channel] = self._counts.get(channel, 0) + 1
        return {"channel": channel, "number": self._counts[channel], "members": members, "what": what}

    @contextlib.contextmanager
    def waiting_in(self, wait: dict[str, Any]) -> Iterator[None]:
        self._wait = wait | {"site": site_of(), "time": time.time_ns()}
        try:
            yield
        except BaseException:
            self._facts["failed_wait"] = self._wait
            raise
        finally:
            self._wait = None

    def leave(self, site: Site, error: BaseException | None) -> None:
        on_purpose = error is None or (isinstance(error, SystemExit) and not error.code)
        self.state = "left" if on_purpose else "failed"
        self._facts["left_at"] = site or self._facts.get("left_at", ())
        self.write()

    def finish(self, error: BaseException | None) -> None:
        if self._finished.is_set():
            return
        self._finished.set()
        self._watcher.join(timeout=2)
        if error is None:  # after an error the GPU may be stuck, and reading weights from it would hang
            for network in self.training.networks:
                network.close()
        if error or self.state != "joining":
            self.leave((), error)

    @guarded("what happened last")
    def write(self, stalled: bool = False, idle: bool = False) -> None:
        with self._writing:
            calls: list[dict[str, Any]] = []
            guarded("collectives")(lambda: calls.extend(self.recorder.calls()))()
            frame = sys._current_frames().get(self._rank_thread)
            in_torch = frame is not None and any(room in frame.f_code.co_filename for room in _WAITING_ROOMS)
            handled: Any = sys._current_exceptions().get(self._rank_thread)
            handled = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
            trace = self._facts | {
                "pid": self.pid,
                "rank": self.rank,
                "world_size": self.world_size,
                "state": self.state,
                "groups": dict(self.groups),
                "creations": list(self.creations),
                "calls": calls,
                "progress": self._counts | self.recorder.progress,
                "stalled": stalled,
                "blocked": stalled and (self._wait is not None or (idle and in_torch)),
                "wait": self._wait,
                "site": site_of(frame) if frame else (),
                "handling": f"{type(handled).__name__}: {handled}"[:200] if handled and stalled else "",
                "networks": [network.facts() for network in self.training.networks],
                "blind_spots": dict(blind_spots),
            }
            del frame, handled
            with open(self._path + ".new", "w") as file:
                file.write(json.dumps(trace, separators=(",", ":")))
            os.replace(self._path + ".new", self._path)

    @guarded("the rank while it runs")
    def _watch(self) -> None:
        seen = written = None
        quiet_ticks, due, cpu = 0, time.monotonic() + 1, 0.0
        while not self._finished.wait(_TICK_SECONDS if quiet_ticks or not seen else _BUSY_TICK_SECONDS):
            counts, unfinished = self.recorder.status()
            status = (counts, self._wait, self.state, self.training.steps)
            quiet_ticks, seen = quiet_ticks + 1 if status == seen else 0, status
            cpu, earlier_cpu = time.process_time() - time.thread_time(), cpu
            waiting = unfinished or self._wait is not None or self.state == "joining"
            stalled = quiet_ticks >= (_TICKS_TO_STALL if waiting else _TICKS_TO_REST)
            idle = stalled and waiting and cpu - earlier_cpu < _TICK_SECONDS / 5
            # A stall, and the end of one, is news at once. Anything else waits its turn.
            news = stalled or (written is not None and written[1]) or time.monotonic() >= due
            if news and (status, stalled, idle) != written:
                began = time.thread_time()
                self.write(stalled, idle)
                written = (status, stalled, idle)
                due = time.monotonic() + max(1, (time.thread_time() - began) / _BUSY_SHARE)


_tracers: list[Tracer] = []  # at most one: the latest


def current() -> Tracer | None:
    """Return the tracer of this process's live group. A fork of a rank inherits one that is not its own."""
    return next((it for it in _tracers if it.pid == os.getpid() and it.state in ("joining", "running")), None)


@guarded("this rank")
def start(rendezvous: str, rank: int | None, world_size: int | None) -> None:
    finish()
    _install_once()
    path = records.process_file(os.environ[records.FOLDER], os.getpid(), f"{time.monotonic_ns()}.trace")
    _tracers[:] = [Tracer(path, rendezvous, rank, world_size)]


def finish(error: BaseException | None = None) -> None:
    for tracer in _tracers:
        if tracer.pid == os.getpid():
            tracer.finish(error)


@functools.cache
def _install_once() -> None:
    def exit_at_once(original: Callable[[int], None], status: int) -> None:
        finish(SystemExit(status) if status else None)
        original(status)

    atexit.register(finish)
    wrap(os, "_exit", exit_at_once)
    watch_training(lambda: tracer.training if (tracer := current()) else None)
