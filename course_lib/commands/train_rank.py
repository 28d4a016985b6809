"""What each rank of `ddp-course train` does once its group exists, and what the user is told at the end."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from course_lib.commands.train_options import Options
from course_lib.errors import CannotWrite
from course_lib.rl.metrics import CHECKPOINT, METRICS
from course_lib.rl.settings import Settings

if TYPE_CHECKING:
    from course_lib.distributed import Placement


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, float] | None = None
    reached_return: bool = False
    stopped: bool = False
    identical: bool = False
    failure: str = ""  # one that needs no traceback


def train_rank(options: Options, settings: Settings, out: Path, placement: "Placement", local_ranks: int) -> Outcome:
    """Collective. `local_ranks` is the number of ranks on this machine."""
    # Imported here so that only the ranks pay for importing torch.
    import torch.distributed as dist

    from course_lib.distributed import replicas_identical, stop_signals
    from course_lib.distributed.placement import usable_gpus
    from course_lib.rl.ppo import train

    with stop_signals() as signalled:
        if dist.get_rank() == 0:
            print(f"Using {placement.reason}.", flush=True)
            used = local_ranks if placement.device.type == "cuda" else 0
            if options.device != "cpu" and (gpus := usable_gpus()) > used:
                print(unused_gpus_note(gpus, used, settings.num_envs), flush=True)
        try:
            trained = train(
                settings,
                out,
                placement.device,
                resume=options.resume,
                stop=signalled,
                checkpoint_seconds=options.checkpoint_seconds,
            )
        except (FloatingPointError, CannotWrite) as error:  # all ranks raise these together
            return Outcome(failure=str(error))
        identical = replicas_identical(trained.policy) and replicas_identical(trained.value)
    return Outcome(trained.metrics, trained.reached_return, trained.stopped, identical)


def unused_gpus_note(gpus: int, used: int, num_envs: int) -> str:
    unused = "The GPU is" if gpus == 1 else f"{gpus - used} of {gpus} GPUs {'is' if gpus - used == 1 else 'are'}"
    ranks = f"Start {gpus} rank{'s' * (gpus > 1)} on this machine (`--ranks {gpus}`)"
    envs = f" with a `--num-envs` that is a multiple of {gpus}" if num_envs % gpus else ""
    return f"{unused} left unused. {ranks}{envs}" + ("." if used else ", or share with `--device cuda`.")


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
