"""ddp-course evaluate"""

import argparse
import contextlib
import os
import statistics
import sys
from pathlib import Path

from course_lib.commands.reports import check_report_path, report_failure, write_report
from course_lib.display.terminal import TerminalView
from course_lib.errors import UsageError
from course_lib.runner.supervisor import MOST_RANKS
from course_lib.runner.warm import run_worker

MOST_EPISODES = 1_000_000


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ddp-course evaluate",
        description="Play a trained policy's likeliest actions. The returns are the same on any number of ranks.",
    )
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="a checkpoint.pt from `ddp-course train`")
    parser.add_argument(
        "--ranks", type=int, default=2, metavar="N", help="processes to share the episodes (default: 2)"
    )
    parser.add_argument("--episodes", type=int, default=100, metavar="K", help="episodes in all (default: 100)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the returns to FILE")
    options = parser.parse_args(argv)
    for name, most in (("ranks", MOST_RANKS), ("episodes", MOST_EPISODES)):
        if not 1 <= getattr(options, name) <= most:
            raise UsageError(f"`--{name}` must be 1 or more, and at most {most:,}, not {getattr(options, name)}.")
    check_report_path(options.json, options.checkpoint)

    sys.path.append(os.getcwd())  # for an environment given as module:Id
    with contextlib.closing(TerminalView()) as view:
        args = (options.checkpoint, options.episodes)
        run = run_worker(_evaluate_rank, options.ranks, args, None, view, device="cpu", traced=False)
    if run.results is None:
        return report_failure(run)
    returns = run.results[0]
    mean = statistics.fmean(returns)
    write_report(options.json, {"returns": returns, "return_mean": mean})
    print(f"Mean return {mean:.1f} over {len(returns)} episodes, from {min(returns):g} to {max(returns):g}.")
    return 0


def _evaluate_rank(rank: int, world_size: int, checkpoint: Path, episodes: int) -> list[float]:
    # Imported here so that only the ranks pay for importing torch.
    import torch

    from course_lib.rl.checkpoint import load_run, policy_of
    from course_lib.rl.evaluation import evaluate

    torch.set_num_threads(1)  # or rounding could depend on each rank's share of the cores
    # One rank reads, since a trainer may replace the file between two reads.
    shared = [load_run(checkpoint) if rank == 0 else {}]
    torch.distributed.broadcast_object_list(shared)
    return evaluate(policy_of(shared[0]), shared[0]["settings"]["env"], episodes)
