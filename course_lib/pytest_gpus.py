"""The pytest options `--gpus` and `--ranks`, with which a green run proves where the lessons' jobs ran."""

import json
import os
import runpy
import tempfile
from collections import Counter
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import pytest

from course_lib.runner.result import JOB_LOG


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ddp-course")
    group.addoption(
        "--gpus",
        choices=["real", "simulated"],
        help="fail unless the lessons' jobs that are meant for GPUs ran on them with NCCL. One real GPU is enough. "
        "Simulated ones check only where tensors are placed.",
    )
    group.addoption(
        "--ranks",
        type=int,
        default=2,
        metavar="N",
        help="the ranks of the lessons' main scripts, and the number of simulated GPUs. "
        "Unless N is 2, asserts are checked but stored outputs are not compared.",
    )


def pytest_configure(config: pytest.Config) -> None:
    option = config.option
    if option.ranks < 2:
        raise pytest.UsageError(f"The lessons compare ranks, so `--ranks` must be 2 or more, not {option.ranks}.")
    os.environ["DDP_COURSE_WORLD_SIZE"] = str(option.ranks)  # however many GPUs there are
    if option.ranks != 2 and option.nbval:
        option.nbval_lax = True
    _send_nccl_log_to_stderr()
    if option.gpus:
        folder = tempfile.TemporaryDirectory(prefix="ddp-course-gpus-")
        config.add_cleanup(folder.cleanup)
        setup = _use_real_gpus() if option.gpus == "real" else _use_simulated_gpus(config, Path(folder.name))
        config.pluginmanager.register(_JobCount(Path(folder.name, "jobs.jsonl"), setup))


def _send_nccl_log_to_stderr() -> None:
    """nbval compares a rank's stdout, which is where NCCL logs. At the level VERSION it cannot be diverted."""
    if os.environ.get("NCCL_DEBUG", "").upper() == "VERSION":
        os.environ["NCCL_DEBUG"] = "WARN"
    os.environ.setdefault("NCCL_DEBUG_FILE", "/dev/stderr")


def _use_real_gpus() -> str:
    import torch

    from course_lib.distributed.placement import SHARED_NCCL, usable_gpus

    if not (gpus := usable_gpus()):
        raise pytest.UsageError(
            f"`--gpus real` needs a GPU, but torch {torch.__version__} sees none. `ddp-course doctor` says why. "
            "Without one, `--gpus simulated` checks where tensors are placed."
        )
    if not torch.distributed.is_nccl_available():
        raise pytest.UsageError(f"`--gpus real` needs NCCL, which this build of torch {torch.__version__} lacks.")
    os.environ[SHARED_NCCL] = "1"  # it acts only on jobs that have more ranks than there are GPUs
    return f"{gpus} real GPU{'s' * (gpus > 1)} ({torch.cuda.get_device_name(0)})"


def _use_simulated_gpus(config: pytest.Config, folder: Path) -> str:
    from course_lib.distributed.placement import SHARED_NCCL

    simulation = Path(__file__).resolve().parents[1] / "tests" / "simulation" / "__init__.py"
    if not simulation.exists():
        raise pytest.UsageError("`--gpus simulated` needs tests/simulation/, which only a checkout of the course has.")
    os.environ.update(runpy.run_path(str(simulation))["variables"](folder, config.option.ranks), **{SHARED_NCCL: "1"})
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # it speaks of the real ones
    return f"{config.option.ranks} simulated GPUs, which check placement only"


class _JobCount:
    """Fails a cell whose job was meant for GPUs and did not use NCCL, and sums up where all jobs ran."""

    def __init__(self, log: Path, setup: str) -> None:
        self._log, self._setup = log, setup
        self._jobs: list[dict[str, Any]] = []
        os.environ[JOB_LOG] = str(log)

    def pytest_runtest_setup(self) -> None:
        self._log.write_text("")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "call" and item.path.suffix == ".ipynb":  # the tests choose their devices for themselves
            jobs = [json.loads(line) for line in self._log.read_text().splitlines()]
            report.user_properties.append(("jobs", jobs))
            if report.passed and (strays := [it for it in jobs if it["meant_for_gpus"] and it["ran_on"] != "NCCL"]):
                report.outcome = "failed"
                report.longrepr = (
                    f"A job in this cell was meant for GPUs and NCCL, but ran on {strays[0]['ran_on']}. Every rank "
                    'must put its tensors on its device. If the job is about the CPU, give it backend="gloo".'
                )
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        jobs: Any = dict(report.user_properties).get("jobs", [])
        self._jobs += jobs if report.when == "call" else []

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        healthy = [job for job in self._jobs if job["verdict"] == "ok"]
        terminalreporter.section(self._setup)
        terminalreporter.line(f"Failures that the lessons show, not counted below: {len(self._jobs) - len(healthy)}")
        terminalreporter.line(f"The lessons' healthy jobs: {_where(healthy)}")


def _where(jobs: Iterable[dict[str, Any]]) -> str:
    counts = Counter(job["ran_on"] for job in jobs)
    return ", ".join(f"{counts[place]} on {place}" for place in ("NCCL", "GPUs over gloo", "the CPU"))
