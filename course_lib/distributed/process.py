"""Settings of a rank's own process: how it takes a scheduler's signals, and how gloo's threads are scheduled."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


@contextlib.contextmanager
def stop_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether this process has had SIGTERM or SIGUSR1. Neither ends it within the block.

    The handler does nothing else. It runs on one rank, between any two lines, so it can neither save nor vote.
    """
    received: set[int] = set()
    before = {number: signal.signal(number, lambda number, frame: received.add(number)) for number in STOP_SIGNALS}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def batch_scheduled_gloo_threads() -> Iterator[None]:
    """Within the block, this process's gloo threads wait their turn when they wake, and interrupt nobody.

    By default Linux lets a thread that wakes take the core from a running one. When gloo's network thread takes it
    from the thread that holds a connection's lock, it retries that lock for the rest of its time slice, which is
    milliseconds. SCHED_BATCH needs no privilege and changes no priority. On other systems this does nothing.
    """
    changed = [thread for thread in _gloo_threads() if _switch(thread, os.SCHED_OTHER, os.SCHED_BATCH)]
    try:
        yield
    finally:
        for thread in changed:
            _switch(thread, os.SCHED_BATCH, os.SCHED_OTHER)


def _gloo_threads() -> Iterator[int]:
    for name in Path("/proc/self/task").glob("*/comm") if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):  # it has ended
            if "gloo" in name.read_text():
                yield int(name.parent.name)


def _switch(thread: int, old: int, new: int) -> bool:
    with contextlib.suppress(OSError):  # it has ended, or a sandbox forbids the call
        if os.sched_getscheduler(thread) == old:
            os.sched_setscheduler(thread, new, os.sched_param(0))
            return True
    return False
