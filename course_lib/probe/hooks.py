"""Notices ranks starting, raising and exiting, whether multiprocessing, torchrun or the script itself starts them."""

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

from course_lib.probe import groups, records, tracer
from course_lib.probe.cores import thread_share
from course_lib.probe.frames import describe
from course_lib.probe.importhook import when_imported
from course_lib.probe.patching import wrap
from course_lib.probe.rank import become_rank, is_rank, record_gpu_use


def install() -> None:
    """Start watching this process, if it is part of a job."""
    if records.FOLDER not in os.environ:
        return
    index = os.environ.pop(records.SPAWNED, None)
    if index is not None and "--multiprocessing-fork" in sys.orig_argv:  # not multiprocessing's own helpers
        become_rank(int(index))
    elif "TORCHELASTIC_RUN_ID" in os.environ and records.RANK_PID not in os.environ:
        become_rank(int(os.environ["RANK"]))
    _watch_uncaught_exceptions()
    atexit.register(record_gpu_use)
    when_imported("multiprocessing.process", _watch_processes)
    when_imported("multiprocessing.popen_fork", _watch_exits)
    when_imported("multiprocessing.popen_forkserver", _watch_exits)
    when_imported("subprocess", _watch_subprocesses)
    when_imported("torch.multiprocessing.spawn", _watch_spawn)
    when_imported("torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler", _watch_torchrun)
    when_imported("torch.distributed.distributed_c10d", groups.watch_groups)


@contextlib.contextmanager
def _default_variable(name: str, value: object) -> Iterator[None]:
    if name in os.environ:
        yield
        return
    os.environ[name] = str(value)
    try:
        yield
    finally:
        os.environ.pop(name, None)


def _record_exception(error: BaseException) -> bool:
    """Record a rank's or the launcher's exception. Return whether a supervisor will print it, in order of cause."""
    tracer.finish(error)
    is_launcher = os.environ.get(records.KEEPER) == str(os.getppid())
    return (is_rank() or is_launcher) and records.record("raised", **describe(error)) and records.is_supervised()


def _watch_uncaught_exceptions() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not _record_exception(error):
            previous(kind, error, trace)

    sys.excepthook = hook


def _spawn_index(process: Any) -> int | None:
    """Return the index that mp.spawn gave a process; None for other processes and for a rank's own helpers."""
    entry = getattr(sys.modules.get("torch.multiprocessing.spawn"), "_wrap", None)
    if entry is None or getattr(process, "_target", None) is not entry or records.RANK_PID in os.environ:
        return None
    return int(process._args[1])


def _watch_processes(module: Any) -> None:
    def start(original: Callable[..., None], process: Any) -> None:
        index = _spawn_index(process)
        with contextlib.nullcontext() if index is None else _default_variable(records.SPAWNED, index):
            original(process)

    def bootstrap(original: Callable[..., int], process: Any, *args: Any, **kwargs: Any) -> int:
        if (index := _spawn_index(process)) is not None:  # a forked rank has had no start-up of its own
            become_rank(index)
        wrap(process, "run", run)
        return original(process, *args, **kwargs)

    def run(original: Callable[[], None]) -> None:
        try:
            original()
        except SystemExit as leaving:
            if leaving.code:  # mp.spawn catches the worker's exception and exits from the handler
                _record_exception(leaving.__context__ or leaving)
            raise
        except BaseException as error:
            if _record_exception(error):
                sys.exit(1)
            raise
        finally:
            record_gpu_use()  # a forked rank runs no atexit function
        with contextlib.suppress(KeyboardInterrupt):  # the work is done, and a traceback would show only the probe
            tracer.finish()
            if is_rank():
                # gloo's threads need the GIL to let go of the last collective, and abort if Python has begun to exit.
                time.sleep(0.02)

    wrap(module.BaseProcess, "start", start)
    wrap(module.BaseProcess, "_bootstrap", bootstrap)


def _poll(original: Callable[..., Any], child: Any, *args: Any, **kwargs: Any) -> Any:
    """Only its parent learns how a process ended."""
    known = child.returncode
    result = original(child, *args, **kwargs)
    if child.returncode and known is None and not is_rank():
        records.record("exited", pid=child.pid, code=child.returncode)
    return result


def _note_stop(child: Any) -> None:
    """A process that ends because its parent says so has not failed."""
    if not is_rank() and child.poll() is None:
        records.record("stopped", pid=child.pid)


def _send_signal(original: Callable[..., None], child: Any, *args: Any, **kwargs: Any) -> None:
    _note_stop(child)
    original(child, *args, **kwargs)


def _watch_exits(module: Any) -> None:
    wrap(module.Popen, "poll", _poll)
    if "_send_signal" in vars(module.Popen):  # the fork server's class inherits it
        wrap(module.Popen, "_send_signal", _send_signal)


def _watch_subprocesses(module: Any) -> None:
    wrap(module.Popen, "_handle_exitstatus", _poll)
    wrap(module.Popen, "send_signal", _send_signal)


def _watch_torchrun(module: Any) -> None:
    def close(original: Callable[..., None], handler: Any, *args: Any, **kwargs: Any) -> None:
        _note_stop(handler.proc)
        original(handler, *args, **kwargs)

    wrap(module.SubprocessHandler, "close", close)


def _watch_spawn(module: Any) -> None:
    def start_processes(
        original: Callable[..., Any], fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **options: Any
    ) -> Any:
        with _default_variable(records.SIBLINGS, nprocs), contextlib.ExitStack() as stack:
            if options.get("start_method") != "fork":  # the variable is read on import, which a fork does not repeat
                stack.enter_context(_default_variable("OMP_NUM_THREADS", thread_share(nprocs)))
            return original(fn, args, nprocs, *more, **options)

    wrap(module, "start_processes", start_processes)
    # The report names the rank that failed. torch's warning names its peers, and by pid.
    logging = sys.modules["logging"]
    logging.getLogger(module.__name__).addFilter(lambda entry: "Terminating process" not in str(entry.msg))
