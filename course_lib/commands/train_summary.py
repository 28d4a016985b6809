"""What `ddp-course train` says when a run has ended. Does not import torch, which only the ranks need."""

import sys
from dataclasses import dataclass
from pathlib import Path

from course_lib.rl.metrics import CHECKPOINT, METRICS
from course_lib.rl.settings import Settings


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, float] | None = None
    reached_return: bool = False
    stopped: bool = False
    identical: bool = False
    failure: str = ""  # one that needs no traceback


def summarise(settings: Settings, out: Path, outcome: Outcome) -> int:
    """Print how the run ended, and return the exit status."""
    if (metrics := outcome.metrics) is None:
        kept = f" {out / CHECKPOINT} is from before that." if (out / CHECKPOINT).exists() else ""
        print(f"ddp-course train: {outcome.failure}{kept}", file=sys.stderr)
        return 1
    print(f"Mean return {metrics['return_mean']:.1f} after {metrics['steps']:,} steps and {metrics['seconds']:.1f} s.")
    print(f"The run is in {out / METRICS} and {out / CHECKPOINT}.")
    if not outcome.identical:
        print("The networks differ between ranks, so this run cannot be trusted.", file=sys.stderr)
        return 1
    print("Both networks are bit-identical on all ranks.")
    if outcome.stopped:
        print(f"A signal stopped all ranks after update {metrics['update']}. Continue with `--out {out} --resume`.")
    elif settings.stop_at_return is not None and not outcome.reached_return:
        print(f"The steps ran out before 100 episodes in a row averaged {settings.stop_at_return:g}.")
    return 0
