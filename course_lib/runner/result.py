"""What a finished job leaves to its caller."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Any

from course_lib.diagnosis.findings import Finding, Verdict
from course_lib.diagnosis.hardware import Hardware
from course_lib.diagnosis.timeline import Timeline
from course_lib.errors import UsageError

JOB_LOG = "DDP_COURSE_JOB_LOG"  # a file in which `pytest --gpus` learns where a lesson's jobs ran


@dataclass(frozen=True)
class Output:
    """What one process printed. Of a very long stream, the beginning and the end are kept."""

    stdout: str = ""
    stderr: str = ""


@dataclass(frozen=True, repr=False)
class Run:
    verdict: Verdict
    findings: tuple[Finding, ...]  # the cause comes first
    outputs: dict[int, Output]  # by rank, in rank order
    main: Output  # the process that started the ranks
    seconds: float
    timeline: Timeline | None = None  # for `show_timeline`
    results: list[Any] | None = None  # what a launched worker returned, in rank order
    hardware: Hardware | None = None  # None unless every rank reached its end

    def raise_wrong_call(self) -> None:
        """If a rank refused the call that it was given, raise its UsageError here."""
        if self.findings and self.findings[0].kind == "wrong-call":
            raise UsageError(self.findings[0].message)

    def __repr__(self) -> str:
        return f"Run(verdict={self.verdict!r})"


def log_job(run: Run) -> None:
    if path := os.environ.get(JOB_LOG):
        with open(path, "a") as file:
            print(json.dumps({"verdict": run.verdict, **asdict(run.hardware or Hardware())}), file=file)
