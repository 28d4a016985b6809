"""ddp-course train"""

import contextlib
import itertools
import os
import re
import signal
import sys
from pathlib import Path

from course_lib.commands.reports import report_failure
from course_lib.commands.train_options import Options, parse
from course_lib.commands.train_rank import summarise, train_rank
from course_lib.display.progress import TrainingView
from course_lib.rl.metrics import METRICS, check_unused, check_writable
from course_lib.rl.settings import Settings
from course_lib.runner.supervisor import check_world_size
from course_lib.runner.warm import run_worker


def main(argv: list[str]) -> int:
    # More threads gain little on networks this small, and cost tenfold when something else wants the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    options, settings = parse(argv)
    if os.environ.keys() & {"RANK", "SLURM_PROCID"}:  # otherwise this process need not pay for importing torch
        from course_lib.commands.train_job import train_in_job
        from course_lib.distributed import identify

        if me := identify():
            return train_in_job(me, options, settings)
        if os.environ.get("SLURM_NNODES", "1") != "1":
            print("Without srun, this uses only the first node of the Slurm job.", file=sys.stderr)
    return _train_here(options, settings)


def _train_here(options: Options, settings: Settings) -> int:
    ranks = 2 if options.ranks is None else options.ranks
    check_world_size(ranks, "--ranks")
    settings.local_envs(0, ranks)
    out = options.out or _new_folder(settings)
    check_writable(out) if options.resume else check_unused(out)
    try:
        with contextlib.closing(TrainingView(out / METRICS, settings.total_steps)) as view:
            args, relayed = (options, settings, out), (signal.SIGTERM, signal.SIGUSR1)
            run = run_worker(_spawned_rank, ranks, args, None, view, "auto", options.device, False, relayed)
    finally:
        if options.out is None:
            with contextlib.suppress(OSError):
                out.rmdir()  # succeeds only if nothing was written
    if run.results is None:
        return report_failure(run)
    return summarise(settings, out, run.results[0])


def _new_folder(settings: Settings) -> Path:
    name = re.sub(r"[^\w.-]", "_", settings.env)
    for number in itertools.count(1):
        folder = Path("runs", f"{name}-{number}")
        if not os.path.lexists(folder):
            check_unused(folder)
            with contextlib.suppress(FileExistsError):  # another run may take it first
                folder.mkdir(parents=True)
                break
    return folder


def _spawned_rank(rank: int, world_size: int, options: Options, settings: Settings, out: Path) -> object:
    from course_lib.distributed import place

    return train_rank(options, settings, out, place(rank, world_size, device=options.device), world_size)
