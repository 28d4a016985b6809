"""The folder of a run, which rank 0 alone reads and writes."""

import contextlib
import dataclasses
import fcntl
import itertools
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from course_lib.distributed.collectives import raise_on_all_ranks
from course_lib.errors import CannotWrite, UsageError
from course_lib.rl.agent import Agent
from course_lib.rl.checkpoint import check_fits, load_checkpoint, load_run, save_checkpoint, write_atomically
from course_lib.rl.metrics import (
    BEST,
    CHECKPOINT,
    EVALUATIONS,
    METRICS,
    append_row,
    check_unused,
    check_writable,
    text_before,
)

_EVALUATION_COLUMNS = ("update", "steps", "return_mean")


class RunFolder:
    """Every rank calls every method. If a write fails, `failed` says so on rank 0, to be put to the next vote."""

    def __init__(self, path: Path, settings: Any, agent: Agent, checkpoint_seconds: float = 10) -> None:
        self._settings, self._agent = dataclasses.asdict(settings), agent
        self._path, self._checkpoint_seconds, self._saved_at = path, checkpoint_seconds, -math.inf
        self._best_return = -math.inf
        self._lock: int | None = None
        self._failure: CannotWrite | None = None

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def open(self, resume: bool = False) -> dict[str, Any] | None:
        """Claim the folder. Return, on every rank, the checkpoint to continue from or None. Collective."""
        _check_same_on_all_ranks(self._settings | {"resume": resume})
        shared = [raise_on_all_ranks(lambda: self._claim(resume) if dist.get_rank() == 0 else None)]
        dist.broadcast_object_list(shared)
        return shared[0]

    def write(self, row: dict[str, float], recent_returns: list[float], last: bool) -> None:
        """Add a row of metrics, and save a checkpoint if one is due."""
        if dist.get_rank() > 0 or self.failed:
            return
        try:
            due = last or time.monotonic() - self._saved_at >= self._checkpoint_seconds
            with self._writing(METRICS) as path:  # synced first, so that no crash leaves it behind the checkpoint
                append_row(path, row, first=row["update"] == 1, sync=due)
            if due:
                self._save(CHECKPOINT, metrics=row, recent_returns=recent_returns)
                self._saved_at = time.monotonic()
        except CannotWrite as error:
            self._failure = error

    def write_evaluation(self, row: dict[str, float], recent_returns: list[float], return_mean: float) -> None:
        """Add a validation's result, and keep the policy if it is the best so far. Call it before `write`."""
        if dist.get_rank() > 0 or self.failed:
            return
        evaluation = dict(zip(_EVALUATION_COLUMNS, (row["update"], row["steps"], return_mean), strict=True))
        try:
            with self._writing(EVALUATIONS) as path:
                append_row(path, evaluation, first=not path.exists(), sync=True)
            if return_mean > self._best_return:
                self._save(BEST, metrics=row, recent_returns=recent_returns, evaluation=evaluation)
                self._best_return = return_mean
            self._saved_at = -math.inf  # a checkpoint follows, so that a resumed run keeps this row
        except CannotWrite as error:
            self._failure = error

    def finish(self) -> None:
        """Wait until the files are written, and raise on every rank if they could not be. Collective."""
        raise_on_all_ranks(self._raise_failure)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _claim(self, resume: bool) -> dict[str, Any] | None:
        check_writable(self._path)
        with self._writing(""):
            self._path.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self._path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another run is writing to `{self._path}`. Stop it, or choose another folder.") from None
        except OSError:
            pass  # some network file systems have no locks
        if not resume:
            check_unused(self._path)
        saved = self._saved_run() if resume else None
        if self._settings.get("evaluate_every") and not saved:
            self._set_aside(EVALUATIONS)
            self._set_aside(BEST)
        return saved

    def _saved_run(self) -> dict[str, Any] | None:
        """Return the checkpoint, if there is one, and bring the other files in line with it."""
        if not os.path.lexists(self._path / CHECKPOINT):
            print(f"There is nothing to resume in `{self._path}`, so the run starts afresh.", flush=True)
            self._set_aside(METRICS)
            return None
        saved = load_run(self._path / CHECKPOINT)
        check_fits(saved, self._path / CHECKPOINT, self._settings["env"], self._agent)
        row = saved["metrics"]
        with self._writing(METRICS) as path:
            write_atomically(path, text_before(path, list(row), row["update"]).encode())
            append_row(path, row, first=False, sync=True)
        if self._settings.get("evaluate_every"):
            self._resume_validation(row["update"])
        print(f"Resuming after update {row['update']} ({row['steps']:,} steps).", flush=True)
        return saved

    def _resume_validation(self, update: int) -> None:
        with self._writing(EVALUATIONS) as path:
            write_atomically(path, text_before(path, _EVALUATION_COLUMNS, update + 1).encode())
        try:
            self._best_return = load_checkpoint(self._path / BEST)["evaluation"]["return_mean"]
        except (UsageError, KeyError):  # there is none yet, or it is a file of the user's own
            self._set_aside(BEST)

    def _save(self, name: str, **run: Any) -> None:
        with self._writing(name) as path:
            save_checkpoint(path, self._agent.state_dict() | {"settings": self._settings} | run)

    def _set_aside(self, name: str) -> None:
        if os.path.lexists(path := self._path / name):
            names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
            aside = path.rename(next(name for name in names if not os.path.lexists(name)))
            print(f"The {name} that was there is now {aside.name}.", flush=True)

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        try:
            yield self._path / name
        except OSError as error:
            raise CannotWrite(
                f"Cannot write `{self._path / name}`: {error.strerror or error}. Nothing that was saved is lost. "
                "Put that right, then continue with `--resume`."
            ) from error


def _check_same_on_all_ranks(mine: dict[str, Any]) -> None:
    """Collective. With different settings the ranks would make different collectives, and hang."""
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, mine)
    for (rank, theirs), name in itertools.product(enumerate(everyones), mine):
        if theirs[name] != everyones[0][name]:
            raise UsageError(
                f"`--{name.replace('_', '-')}` is {everyones[0][name]} on rank 0 but {theirs[name]} on rank {rank}. "
                "Give all ranks the same options, and an output folder that all nodes share."
            )
