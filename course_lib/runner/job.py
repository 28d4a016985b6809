"""A running job as its supervisor holds it: a folder, a lifeline to its keeper, its records and its output."""

import contextlib
import math
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

import psutil

from course_lib.diagnosis.crashes import Record
from course_lib.diagnosis.trace import Frames
from course_lib.probe import records
from course_lib.probe.frames import frames_in_dump
from course_lib.runner.keeper import pause, session_members
from course_lib.runner.lifeline import lifeline
from course_lib.runner.streams import OnOutput, Streams

# One signal can arrive twice, from a scheduler and through a launcher. Only a later one is a second signal.
SAME_SIGNAL_SECONDS = 1

# Starts a keeper, given the job's folder and descriptors for its lifeline, stdout and stderr.
StartKeeper = Callable[[Path, int, int, int], None]


def job_environment(traced: bool = True) -> dict[str, str]:
    """Return this process's environment, less the marks of any job that it is itself a part of."""
    environment = {name: value for name, value in os.environ.items() if name not in records.VARIABLES}
    return environment if traced else environment | {records.NO_TRACE: "1"}


class Job:
    """Leaving the `with` block ends every process of the job and removes its folder."""

    def __init__(self, on_output: OnOutput) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="ddp-course-"))
        self.records: list[Record] = []
        self.ranks: dict[int, int] = {}  # by pid
        self.streams = Streams(on_output)
        self.status: int | None = None  # the launcher's, known once no process is left
        self._started = time.monotonic()
        self._keeper: int | None = None
        self._line, self._keepers_end = lifeline()
        self._line.setblocking(False)
        self._records_file = open(self.folder / records.RECORDS, "a+b")  # noqa: SIM115 - closed in __exit__
        self._unfinished_record = b""
        self._processes: dict[int, psutil.Process] = {}
        self._aborted: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.stop()
        finally:  # if we are interrupted again, the keeper finishes alone
            for resource in (self._line, self._keepers_end, self._records_file, self.streams):
                resource.close()
            shutil.rmtree(self.folder, ignore_errors=True)

    def start(self, start_keeper: StartKeeper) -> None:
        with self._keepers_end, contextlib.ExitStack() as writing_ends:
            descriptors = []
            for name in records.STREAM_FDS:
                reading_end, writing_end = os.pipe()
                writing_ends.callback(os.close, writing_end)
                self.streams.add(reading_end, None, name)
                descriptors.append(writing_end)
            start_keeper(self.folder, self._keepers_end.fileno(), *descriptors)

    def poll(self) -> None:
        """Take in what has happened since the last call. Waits for a moment if nothing has."""
        chunks = self.streams.read(wait=pause(self._started))
        self._read_lifeline()
        self._read_records()  # after the output, so that they tell whose it is
        self.streams.deliver(chunks, self.ranks)

    def stop(self) -> None:
        """End whatever still runs, and read the output to its end."""
        self._keepers_end.close()
        with contextlib.suppress(OSError):
            self._line.send(b"x")
        while self.status is None:
            self.poll()
        deadline = time.monotonic() + 1  # a process beyond our reach could write forever
        while time.monotonic() < deadline and (chunks := self.streams.read(wait=0)):
            self.streams.deliver(chunks, self.ranks)

    def live_ranks(self) -> set[int]:
        """Return the pids of the ranks that still run."""
        alive = set()
        for pid, process in self._processes.items():
            with contextlib.suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.add(pid)
        return alive

    def send_signal(self, pids: set[int], number: int) -> None:
        for pid in pids & self._processes.keys():
            with contextlib.suppress(psutil.Error):
                self._processes[pid].send_signal(number)

    @contextlib.contextmanager
    def relaying(self, numbers: Sequence[int]) -> Iterator[None]:
        """Pass these signals on to the ranks. A second one, or one that comes before any rank, raises SystemExit."""
        first = math.inf

        def relay(number: int, frame: object) -> None:
            nonlocal first
            first = min(first, time.monotonic())
            if not self._processes or time.monotonic() - first > SAME_SIGNAL_SECONDS:
                raise SystemExit(128 + number)
            self.send_signal(set(self._processes), number)

        before = {number: signal.signal(number, relay) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def note_aborts(self) -> None:
        """Record the end of each rank that has aborted. It lingers to write its trace, so its parent does not know."""
        for pid in self.ranks.keys() - self._aborted:
            with open(records.process_file(self.folder, pid, "stack"), errors="replace") as file:
                if records.is_abort(file.read(64)):
                    self._aborted.add(pid)
                    self.records.append({"event": "exited", "pid": pid, "code": -signal.SIGABRT})

    def stacks(self) -> dict[int, Frames]:
        """Return where each live rank is, and where each rank was that died of a fatal signal."""
        files = {pid: Path(records.process_file(self.folder, pid, "stack")) for pid in self.ranks}
        if alive := self.live_ranks() - self._aborted:
            self.send_signal(alive, records.DUMP_STACK)
            deadline = time.monotonic() + 0.5
            while not all(files[pid].stat().st_size for pid in alive) and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(0.05)  # a dump is written in many small pieces
        dumps = {pid: file.read_text(errors="replace") for pid, file in files.items()}
        return {pid: frames_in_dump(dump) for pid, dump in dumps.items() if dump or pid in alive}

    def _read_lifeline(self) -> None:
        try:
            received = self._line.recv(64)
        except BlockingIOError:
            return
        except ConnectionError:
            received = b""
        for number in map(int, received.split()):
            if self._keeper is None:
                self._keeper = number
            else:
                self.status = number
        if not received and self.status is None:  # the keeper itself was killed, so its work falls to us
            for process in {*self._processes.values(), *(session_members(self._keeper) if self._keeper else ())}:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self.status = -signal.SIGKILL

    def _read_records(self) -> None:
        *lines, self._unfinished_record = (self._unfinished_record + self._records_file.read()).split(b"\n")
        for record in records.parse(lines):
            self.records.append(record)
            if record["event"] == "rank":
                if record["pid"] not in self.ranks:
                    self._listen_to(record["pid"])
                self.ranks[record["pid"]] = record["rank"]

    def _listen_to(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self._processes[pid] = psutil.Process(pid)
        for name in records.STREAM_FDS:
            pipe = os.open(records.process_file(self.folder, pid, name), os.O_RDONLY | os.O_NONBLOCK)
            self.streams.add(pipe, pid, name)
