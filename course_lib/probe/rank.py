"""Turns the current process into a watched rank."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys

from course_lib.probe import records


def is_rank() -> bool:
    return os.environ.get(records.RANK_PID) == str(os.getpid())


def become_rank(rank: int) -> None:
    """Give this process its own output pipes and stack file. A second call only corrects the number."""
    if is_rank():
        records.record("rank", rank=rank)
        return
    with contextlib.suppress(OSError, KeyError):  # without its folder the process runs on, unwatched
        folder, pid = os.environ[records.FOLDER], os.getpid()
        for name in records.STREAM_FDS if records.is_supervised() else ():
            os.mkfifo(records.process_file(folder, pid, name))
        stack_file = os.open(records.process_file(folder, pid, "stack"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.disable()
        if records.NO_TRACE not in os.environ:
            _linger_on_abort()
        faulthandler.enable(stack_file)
        faulthandler.register(records.DUMP_STACK, stack_file)
        siblings = os.environ.get(records.SIBLINGS) or os.environ.get("LOCAL_WORLD_SIZE") or 0
        if records.record("rank", rank=rank, siblings=int(siblings)):
            os.environ[records.RANK_PID] = str(pid)
            if records.is_supervised():
                _take_own_streams(folder, pid)


def record_gpu_use() -> None:
    """Record, at a rank's end, whether it ever held a tensor on a GPU and whether `place` was to give it one."""
    if is_rank() and (torch := sys.modules.get("torch")):
        placement = sys.modules.get("course_lib.distributed.placement")
        with contextlib.suppress(Exception):  # a GPU that has failed is the script's to report
            used = torch.cuda.is_initialized() and torch.cuda.max_memory_allocated() > 0
            records.record("gpu", used=used, wanted=bool(placement and placement.this_rank.wanted_gpu))


def _linger_on_abort() -> None:
    """Park a thread that aborts, as gloo's does on a size mismatch, so that the rank can still write its trace.

    The handler is C's `sleep`, which takes the signal's number, 6, as seconds. faulthandler's handler runs first.
    """
    libc = ctypes.CDLL(None)
    libc.signal(int(signal.SIGABRT), libc.sleep)


def _take_own_streams(folder: str, pid: int) -> None:
    shared = os.environ[records.STREAMS].split(",")
    for name, fd in records.STREAM_FDS.items():
        pipe = os.open(records.process_file(folder, pid, name), os.O_WRONLY)  # waits for the supervisor to listen
        if str(os.fstat(fd).st_ino) in shared:  # otherwise the script has redirected it, and that stands
            os.dup2(pipe, fd)
            shared.append(str(os.fstat(fd).st_ino))
        os.close(pipe)
    os.environ[records.STREAMS] = ",".join(shared)  # for a rank that starts the other ranks itself
