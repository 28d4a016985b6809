"""Runs a script on one rank and then on N, and puts the result into words."""

import contextlib
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from course_lib.comparison.judge import Cause, first_difference, largest_gap
from course_lib.comparison.schema import CHANGED, CREATED, Orders, Step
from course_lib.diagnosis import wording
from course_lib.diagnosis.findings import Finding
from course_lib.diagnosis.outcome import readable
from course_lib.errors import UsageError
from course_lib.probe.rank import COMPARE
from course_lib.runner.cold import check_script, run_command
from course_lib.runner.ranks import FileWorker
from course_lib.runner.result import Run
from course_lib.runner.supervisor import View, check_timeout, check_world_size
from course_lib.runner.warm import run_worker
from course_lib.trace import decode, encode

Verdict = Literal["equal", "different", "failed"]
# Runs the job, given its number of ranks, variables for its environment, and a function that says when to end it.
Start = Callable[[int, View, Mapping[str, str], Callable[[], str]], Run]

STEPS = 20
RANKS = "{ranks}"
_LAGGARD_SECONDS = 10  # after one rank has taken its steps, for a rank that takes fewer
_OWN_RANKS = f"If the script starts its own ranks, put {RANKS} where its arguments give their number."


@dataclass(frozen=True, repr=False)
class Comparison:
    verdict: Verdict
    findings: tuple[Finding, ...]  # the first is the result, and any others are from a run
    step: int | None = None
    cause: Cause | None = None
    parameters: tuple[str, ...] = ()  # that differ

    @property
    def message(self) -> str:
        return self.findings[0].message

    def __repr__(self) -> str:
        return f"Comparison(verdict={self.verdict!r}, step={self.step!r}, cause={self.cause!r})"


@dataclass(frozen=True)
class _Trial:
    ranks: int
    run: Run
    steps: dict[int, list[Step]]  # by rank
    has_ended_well: bool


def compare_script(
    script: str, args: Sequence[str], ranks: int, steps: int, timeout: float | None, view: View
) -> Comparison:
    check_script(script)
    spawns = any(RANKS in arg for arg in args)

    def start(size: int, view: View, variables: Mapping[str, str], enough: Callable[[], str]) -> Run:
        command = [sys.executable, "--", script, *(arg.replace(RANKS, str(size)) for arg in args)]
        return run_command(command, timeout, view, nproc=None if spawns else size, variables=variables, enough=enough)

    check_timeout(timeout)
    return _compare(start, args, ranks, steps, view, "" if spawns else _OWN_RANKS)


def compare_worker(
    worker: FileWorker, args: Sequence[Any], ranks: int, steps: int, timeout: float | None, view: View
) -> Comparison:
    def start(size: int, view: View, variables: Mapping[str, str], enough: Callable[[], str]) -> Run:
        return run_worker(worker, size, args, timeout, view, share_gpus=True, variables=variables, enough=enough)

    return _compare(start, [arg for arg in args if isinstance(arg, str)], ranks, steps, view, "")


def _compare(start: Start, args: Sequence[str], ranks: int, steps: int, view: View, hint: str) -> Comparison:
    if isinstance(ranks, int) and ranks < 2:
        raise UsageError(f"`nproc` must be 2 or more, not {ranks}, since that many ranks are compared with one.")
    check_world_size(ranks, "nproc")
    if not isinstance(steps, int) or steps < 1:
        raise UsageError(f"`steps` must be a whole number of optimizer steps, 1 or more, not {steps!r}.")
    started = time.time()
    with tempfile.TemporaryDirectory(prefix="ddp-course-") as folder:
        first = Orders(os.path.join(folder, "one"), steps)
        one = _trial(start, 1, first, view)
        if not (result := _failure(one, hint)):
            result = _judge(
                one, _trial(start, ranks, Orders(os.path.join(folder, "many"), steps, first.folder), view), hint
            )
            made = _written(Path(first.folder, CREATED), args)
            could_be_files = result.cause == "initial-weights" or result.verdict == "failed"
            if could_be_files and _move_aside(made, view):
                again = Orders(os.path.join(folder, "again"), steps, first.folder)
                result = _judge(one, _trial(start, ranks, again, view), hint)
            changed = [path for path in _written(Path(first.folder, CHANGED), args) if path not in made]
            if changed and result.cause == "initial-weights":
                message = f"{result.message} The first run wrote to {wording.listed(changed, most=3)}, which the second"
                result = replace(result, findings=(replace(result.findings[0], message=f"{message} may have read."),))
    return replace(result, findings=(readable(result.findings[0], os.getcwd(), started), *result.findings[1:]))


def _trial(start: Start, ranks: int, orders: Orders, view: View) -> _Trial:
    (folder := Path(orders.folder)).mkdir()
    done: dict[str, float] = {}  # when each rank's file was complete
    reason, is_cut = f"Stopped the run on {_ranks(ranks)} after {orders.steps} optimizer steps.", False

    def enough() -> str:
        nonlocal is_cut
        files = list(folder.glob("*.jsonl"))
        for file in files:
            if file.name not in done and file.read_bytes().count(b"\n") >= orders.steps:
                done[file.name] = time.monotonic()
        is_cut = bool(done) and (len(done) >= ranks or time.monotonic() > max(done.values()) + _LAGGARD_SECONDS)
        return reason * is_cut

    view.notice(f"Running it on {_ranks(ranks)}.")
    run = start(ranks, Filtered(view, lambda: not is_cut), {COMPARE: encode(orders)}, enough)
    lines = {int(file.stem): file.read_text().split("\n")[:-1] for file in folder.glob("*.jsonl")}
    steps = {rank: [decode(Step, json.loads(line)) for line in lines[rank]] for rank in sorted(lines) if lines[rank]}
    if is_cut:
        run = replace(run, findings=tuple(it for it in run.findings if it.kind != "timeout"))
    return _Trial(ranks, run, steps, run.verdict in ("ok", "diverged") or (is_cut and run.verdict == "timed-out"))


def _ranks(count: int) -> str:
    return "one rank" if count == 1 else f"{count} ranks"


def _failure(trial: _Trial, hint: str) -> Comparison | None:
    run, firsts = trial.run, [steps[0] for steps in trial.steps.values()]
    message, fix = f"The run on {_ranks(trial.ranks)}", hint
    if not trial.has_ended_well:
        run.raise_wrong_call()
        message += f" did not work: its verdict is `{run.verdict}`."
        fix = hint if not firsts else ""
    elif not firsts:
        message += " took no step with a torch.optim optimizer that could be seen."
        fix = "Steps on sharded parameters, as in FSDP, are not compared."
    elif firsts[0].world_size != trial.ranks:
        message += f" trained on {_ranks(firsts[0].world_size)}."
        fix = f"The script must join a process group of the size that it is given. {hint}".rstrip()
    elif trial.ranks == 1 and (bad := [step for step in trial.steps[0] if not step.is_finite]):
        message, fix = f"{message} has a gradient that is NaN or infinite at step {bad[0].number}.", ""
    else:
        return None
    return Comparison("failed", (Finding("failed", message, fix=fix), *run.findings))


def _judge(one: _Trial, many: _Trial, hint: str) -> Comparison:
    if failure := _failure(many, hint):
        return failure
    warnings = tuple(finding for finding in many.run.findings if finding.kind != "diverged")
    if found := first_difference(one.steps[0], many.steps, warnings):
        message = found.message + f" Affected parameters: {wording.listed(found.parameters, most=4)}." * bool(
            found.parameters
        )
        finding = Finding("different", message, found.locations, found.fix, found.lesson)
        return Comparison("different", (finding,), found.step, found.cause, found.parameters)
    count = len(one.steps[0])
    message = f"{many.ranks} ranks compute what one rank does, in {count} optimizer step{'s' * (count != 1)}."
    if (gap := largest_gap(many.steps)) < 0.1:  # or the learning rate makes up for a factor
        message += f" The gradients differ only by rounding, with a relative error of ≈ {gap:.0e}." if gap else ""
    return Comparison("equal", (Finding("equal", message), *warnings))


def _written(log: Path, args: Sequence[str]) -> list[Path]:
    """Return the paths in a log that lie in the present folder, or where an argument points."""
    made = {Path(os.fsdecode(name)) for name in log.read_bytes().split(b"\0") if name} if log.exists() else set()
    places = [Path.cwd(), *(Path(os.path.abspath(arg.rpartition("=")[2])) for arg in args)]
    return [
        path
        for path in sorted(made)
        if path.exists() and "__pycache__" not in path.parts and not path.is_relative_to(log.parent.parent)
        if any(path.is_relative_to(place) for place in places)
    ]


def _move_aside(made: Sequence[Path], view: View) -> bool:
    """Rename what the first run has made, and return whether there was anything."""
    moved = False
    for path in (path for path in made if set(made).isdisjoint(path.parents)):
        names = (path.with_name(f"{path.name}.one-rank{f'-{n}' * bool(n)}") for n in itertools.count())
        with contextlib.suppress(OSError):
            new = path.rename(next(name for name in names if not name.exists()))
            view.notice(f"The first run made {os.path.relpath(path)}, which may be in the way. It is now {new.name}.")
            moved = True
    return moved


class Filtered:
    """Passes on what the supervisor says, and the job's output only at times. A launcher complains when it is ended."""

    def __init__(self, view: View, shows_output: Callable[[], bool]) -> None:
        self._view, self._shows_output = view, shows_output

    def write(self, rank: int | None, stream: str, text: str) -> None:
        if self._shows_output():
            self._view.write(rank, stream, text)

    def notice(self, text: str) -> None:
        self._view.notice(text)

    def tick(self) -> None:
        self._view.tick()
