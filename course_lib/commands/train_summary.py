"""What `ddp-course train` says when a run has ended. Does not import torch, which only the ranks need."""

import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from course_lib.errors import UsageError
from course_lib.rl.metrics import BEST, CHECKPOINT, EVALUATIONS, METRICS, read_metrics
from course_lib.rl.settings import Settings

CURVE = "learning_curve.png"
_STANDARD_ERRORS = 4  # by which a return must differ from the last one to count as having moved


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, float] | None = None
    reached_return: bool = False
    stopped: bool = False
    identical: bool = False
    recent_returns: Sequence[float] = ()
    failure: str = ""  # one that needs no traceback


def summarise(settings: Settings, out: Path, outcome: Outcome) -> int:
    """Print how the run ended, and return the exit status."""
    if (metrics := outcome.metrics) is None:
        kept = f" {out / CHECKPOINT} is from before that." if (out / CHECKPOINT).exists() else ""
        print(f"ddp-course train: {outcome.failure}{kept}", file=sys.stderr)
        return 1
    print(f"Mean return {metrics['return_mean']:.1f} after {metrics['steps']:,} steps and {metrics['seconds']:.1f} s.")
    print(f"The run is in {out / METRICS} and {out / CHECKPOINT}.")
    try:
        _describe_learning(settings, out, outcome)
    except (OSError, UsageError) as error:  # the run itself is saved
        print(f"Cannot draw {out / CURVE}: {error}", file=sys.stderr)
    if not outcome.identical:
        print("The networks differ between ranks, so this run cannot be trusted.", file=sys.stderr)
        return 1
    print("Both networks are bit-identical on all ranks.")
    if outcome.stopped:
        print(f"A signal stopped all ranks after update {metrics['update']}. Continue with `--out {out} --resume`.")
    elif settings.stop_at_return is not None and not outcome.reached_return:
        print(f"The steps ran out before 100 episodes in a row averaged {settings.stop_at_return:g}.")
    return 0


def _describe_learning(settings: Settings, out: Path, outcome: Outcome) -> None:
    from course_lib.display.curve import learning_curve  # a wrong call should not wait for matplotlib's import

    metrics = read_metrics(out / METRICS)
    evaluations = read_metrics(out / EVALUATIONS) if settings.evaluate_every and (out / BEST).exists() else {}
    if returns := evaluations.get("return_mean"):
        steps = evaluations["steps"][returns.index(max(returns))]
        print(f"The best policy is {out / BEST}: {max(returns):.1f} in validation, after {steps:,.0f} steps.")
    if not outcome.stopped and not outcome.reached_return and (note := stagnation(metrics, outcome.recent_returns)):
        print(note)
    learning_curve(metrics, evaluations).savefig(out / CURVE)
    print(f"The learning curve is {out / CURVE}.")


def stagnation(metrics: dict[str, list[float]], recent_returns: Sequence[float]) -> str:
    """Return a note if no mean return of the run differs from the last by more than chance would explain."""
    if not recent_returns:
        return "No episode ended, so the return never moved. Train for more steps, or give the episodes a time limit."
    rows = [(mean, count) for mean, count in zip(metrics["return_mean"], metrics["episodes"], strict=True) if count]
    last, spread, window = statistics.fmean(recent_returns), statistics.pstdev(recent_returns), len(recent_returns)
    moved = any(
        abs(mean - last) > _STANDARD_ERRORS * spread * math.sqrt(1 / min(count, window) + 1 / window) + 1e-9
        for mean, count in rows
    )
    if moved or len(rows) < 2:
        return ""
    return (
        f"The return never moved from about {last:.3g}. Check that the reward depends on the actions. "
        "If a reward is rare, train for more steps or raise `--entropy-coef`."
    )
