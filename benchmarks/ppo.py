"""The PPO trainer against Stable-Baselines3 and against itself. Every process computes with one thread.

Name parts to run only those: throughput, solving, preemption, memory.
"""

import dataclasses
import math
import sys
import tempfile
import time
from statistics import fmean, median
from typing import Any

import gymnasium as gym
import psutil
import torch
import torch.distributed as dist
from gymnasium.envs.classic_control import CartPoleEnv
from targets import at_least, at_most, beside, report

from course_lib import launch
from course_lib.rl.ppo import train
from course_lib.rl.settings import Settings

Figures = list[tuple[str, float, float, float]]
SOLVED = 475
ZOO = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
ZOO_SCHEDULES = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}


class Hiccups(CartPoleEnv):
    """On rank 1, one step in twenty stalls for up to 5 ms."""

    def step(self, action: Any) -> Any:
        if dist.get_rank() == 1 and self.np_random.random() < 0.05:
            time.sleep(self.np_random.uniform(0, 0.005))
        return super().step(action)


gym.register("Hiccups-v0", entry_point=Hiccups, max_episode_steps=500)


def ours(rank: int, world_size: int, settings: Settings) -> dict[str, Any]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as out:
        return train(settings, out).metrics | {"memory": psutil.Process().memory_info().rss}


def peer(rank: int, world_size: int, envs: int, steps: int, options: dict[str, Any], goal: bool) -> dict[str, float]:
    """Its default networks are ours: two separate MLPs with 64 × 64 tanh units."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    def return_mean() -> float:
        episodes = model.ep_info_buffer
        return fmean(episode["r"] for episode in episodes) if len(episodes) == 100 else math.nan

    def goes_on(variables: dict[str, Any], _: object) -> bool:
        return variables["n_steps"] > 0 or not return_mean() >= SOLVED  # asked once for each rollout, as ours is

    torch.set_num_threads(1)
    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", envs), device="cpu", **options)
    started = time.monotonic()
    model.learn(steps, goes_on if goal else None)
    return {"steps": model.num_timesteps, "seconds": time.monotonic() - started, "return_mean": return_mean()}


def in_turn(rank: int, world_size: int, settings: Settings, options: dict[str, Any]) -> list[tuple[float, float]]:
    """Short runs in one process, so that both halves of a pair meet a drifting machine at nearly the same speed."""
    theirs = (rank, world_size, settings.num_envs, settings.steps, options, False)
    return [(speed(ours(rank, world_size, settings)), speed(peer(*theirs))) for _ in range(41)]


def measure(worker: str, ranks: int, *args: Any) -> Any:
    options = {"backend": "gloo", "diagnose": False, "quiet": True, "timeout": None}
    return launch(f"{__file__}:{worker}", ranks, args, **options).results[0]


def speed(run: dict[str, float]) -> float:
    return run["steps"] / run["seconds"]


def median_ratio(name: str, pairs: list[tuple[float, float]]) -> float:
    print(f"{name}, steps per second:", ", ".join(f"{first:.0f} {second:.0f}" for first, second in pairs), flush=True)
    return median(first / second for first, second in pairs)


def throughput() -> Figures:
    figures = []
    for envs, length, updates in ((4, 128, 6), (64, 64, 4)):
        steps, sizes = envs * length * updates, {"num_envs": envs, "rollout_steps": length, "minibatches": 4}
        settings = Settings(steps=steps, **sizes, epochs=4, lr=3e-4, gamma=0.99, gae_lambda=0.95, vectorization="sync")
        options = {"n_steps": length, "batch_size": envs * length // 4, "n_epochs": 4}  # the rest are its defaults
        pairs = measure("in_turn", 1, settings, options)
        name = f"one rank / Stable-Baselines3, {envs} x {length}"
        figures.append(at_least(name, median_ratio(name, pairs), 1.5))
    return figures


def solving() -> Figures:
    runs: dict[str, list[dict[str, float]]] = {"two ranks": [], "one rank": [], "Stable-Baselines3": []}
    for seed in range(1, 6):
        settings = Settings.for_env("CartPole-v1", seed=seed, stop_at_return=SOLVED)
        runs["two ranks"].append(measure("ours", 2, settings))
        runs["one rank"].append(measure("ours", 1, settings))
        runs["Stable-Baselines3"].append(measure("peer", 1, 8, 100_000, ZOO | ZOO_SCHEDULES | {"seed": seed}, True))
    for name, seeds in runs.items():
        print(f"{name}, to solve:", ", ".join(f"{run['seconds']:.1f} s ({run['steps']:,} steps)" for run in seeds))
    two, one, theirs = (median(run["seconds"] for run in seeds) for seeds in runs.values())
    unsolved = sum(not run["return_mean"] >= SOLVED for seeds in runs.values() for run in seeds)
    return [
        at_least("time to solve, Stable-Baselines3 / two ranks", theirs / two, 4),
        beside("time to solve, Stable-Baselines3 / one rank", theirs / one),
        at_most("runs that did not solve it", unsolved, 0),
    ]


def preemption() -> Figures:
    tuned = dataclasses.replace(Settings.for_env("CartPole-v1"), env="Hiccups-v0")
    waiting = dataclasses.replace(tuned, steps=30_000)
    preempting = dataclasses.replace(waiting, preempt=0.5)
    pairs = [(speed(measure("ours", 2, preempting)), speed(measure("ours", 2, waiting))) for _ in range(5)]
    learned = measure("ours", 2, dataclasses.replace(tuned, preempt=0.5, stop_at_return=SOLVED))
    print(f"with preemption, return {learned['return_mean']:.0f} after {learned['steps']:,} steps")
    name = "preempting / waiting for a straggler"
    return [
        at_least(name, median_ratio(name, pairs), 1.3),
        at_least("return reached with preemption", learned["return_mean"], SOLVED),
    ]


def memory() -> Figures:
    settings = [
        Settings.for_env("CartPole-v1", steps=steps, normalize="both", preempt=0.5) for steps in (50_000, 500_000)
    ]
    short, long = (measure("ours", 2, it)["memory"] for it in settings)
    print(f"memory of a rank: {short / 1e6:.1f} and {long / 1e6:.1f} MB")
    return [at_most("memory after ten times the steps / before", long / short, 1.02)]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (throughput, solving, preemption, memory)}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    sys.exit(report(*(figure for name in sys.argv[1:] or parts for figure in parts[name]())))
