"""The race: how much sooner do two ranks reach a target return than one process does?

All runners are `ddp-course train` on the CPU, with the same algorithm, total batch, seed and target.
"""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from targets import at_least, at_most, beside, report
from torch.optim.optimizer import register_optimizer_step_pre_hook

from course_lib import launch
from course_lib.rl import ppo
from course_lib.rl.agent import Agent
from course_lib.rl.metrics import read_metrics
from course_lib.rl.settings import Settings

# Few and large minibatches, because each rank pays the fixed cost of an optimizer step in full.
RACE: dict[str, Any] = {
    "env": "course_lib/Forager-v0",
    "num_envs": 512,
    "rollout_steps": 32,
    "minibatches": 1,
    "epochs": 4,
    "lr": 0.01,
    "gamma": 0.9,
    "gae_lambda": 0.5,
    "stop_at_return": 30,
}
SEEDS = range(1, 10)


class Runner(NamedTuple):
    ranks: int = 1
    threads: int = 1
    vectorization: str = "sync"


# Every other seed runs them in the opposite order. Two ranks are next to both rivals, since the machine drifts.
RUNNERS = {
    "one rank": Runner(),
    "two ranks": Runner(ranks=2),
    "two threads": Runner(threads=2),
}
ASYNC = Runner(vectorization="async")  # a process for each environment; so far behind that one seed is enough


class Result(NamedTuple):
    seconds: float  # from the first rollout to the target
    with_start_up: float
    steps: float


def race(runner: Runner, seed: int) -> Result:
    options = RACE | {"seed": seed, "ranks": runner.ranks, "vectorization": runner.vectorization, "device": "cpu"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    variables = os.environ | {"OMP_NUM_THREADS": str(runner.threads)}
    with tempfile.TemporaryDirectory() as out:
        command, started = [sys.executable, "-m", "course_lib", "train", f"--out={out}", *flags], time.monotonic()
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        elapsed = time.monotonic() - started
        if done.returncode:
            sys.exit(done.stderr)
        last = {name: column[-1] for name, column in read_metrics(f"{out}/metrics.csv").items()}
    if not last["return_mean"] >= RACE["stop_at_return"]:
        sys.exit(f"{runner} did not reach the target with seed {seed}.")
    return Result(last["seconds"], elapsed, last["steps"])


def timed_collectives(rank: int, world_size: int, seed: int) -> tuple[list[tuple[float, float]], float]:
    """Run the race. Return when this rank arrived at each collective and when it left, and the seconds of the run."""
    torch.set_num_threads(1)
    spans, gradient_times, all_gather = [], [], dist.all_gather

    def timed_all_gather(*args: Any) -> None:
        arrival = time.monotonic()
        all_gather(*args)
        spans.append((arrival, time.monotonic()))

    def timed_agent(*args: Any) -> Agent:
        agent = Agent(*args)
        for parameter in agent.ddp_model.parameters():
            parameter.register_hook(lambda _: gradient_times.append(time.monotonic()))  # type: ignore[no-untyped-call]
        return agent

    # From the last gradient to the optimizer: DDP's all-reduce, its copies, and also the clipping.
    register_optimizer_step_pre_hook(lambda *_: spans.append((gradient_times[-1], time.monotonic())))
    with (
        mock.patch.object(dist, "all_gather", timed_all_gather),
        mock.patch.object(ppo, "Agent", timed_agent),
        tempfile.TemporaryDirectory() as out,
    ):
        return spans, ppo.train(Settings(**RACE, seed=seed), out).metrics["seconds"]


def shares_of_an_update(seed: int) -> tuple[float, float]:
    """Return the share spent in collectives by the last rank to arrive, and the share that a rank waits for it."""
    run = launch(f"{__file__}:timed_collectives", 2, [seed], backend="gloo", diagnose=False, quiet=True)
    assert run.results is not None
    spans, seconds = np.array([spans for spans, _ in run.results]), run.results[0][1]
    arrivals, departures = spans[..., 0], spans[..., 1]  # [ranks, collectives], on a clock that the ranks share
    of_the_last = np.take_along_axis(departures - arrivals, arrivals.argmax(0)[None], 0)
    return of_the_last.sum() / seconds, (arrivals.max(0) - arrivals).sum(1).mean() / seconds


def main() -> int:
    results: dict[str, list[Result]] = {name: [] for name in RUNNERS}
    for seed in SEEDS:
        for name in list(RUNNERS)[:: 1 if seed % 2 else -1]:
            results[name].append(result := race(RUNNERS[name], seed))
            print(f"seed {seed}, {name}: {result.seconds:.1f} s, {result.steps:,.0f} steps", flush=True)

    sooner = {}
    for name, runs in results.items():
        ratios = [run.seconds / two.seconds for run, two in zip(runs, results["two ranks"], strict=True)]
        sooner[name] = median(ratios)
        seconds, whole = median(run.seconds for run in runs), median(run.with_start_up for run in runs)
        spread = f"{sooner[name]:.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times as long as two ranks"
        print(f"{name}: {seconds:.1f} s, or {whole:.1f} s with start-up; {spread}")
    del sooner["two ranks"]
    sooner["async"] = race(ASYNC, SEEDS[0]).seconds / results["two ranks"][0].seconds
    print(f"async environments: {sooner['async']:.1f} times as long as two ranks")
    in_collectives, waiting = zip(*map(shares_of_an_update, SEEDS[:5]), strict=True)
    return report(
        at_least("time to the target, one rank / two ranks", sooner["one rank"], 1.7),
        at_least("time to the target, best single process / two ranks", min(sooner.values()), 1.3),
        at_most("seconds of the race on one rank", median(run.with_start_up for run in results["one rank"]), 30),
        at_most("share of an update that the last rank spends staying in step", median(in_collectives), 0.05),
        beside("share of an update that a rank waits for the other", median(waiting)),
    )


if __name__ == "__main__":
    sys.exit(main())
