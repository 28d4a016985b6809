"""Steps per second on one core: the trainer beside an earlier commit of itself, and beside two PPOs in JAX.

    pip install rejax==0.1.3 gymnax==0.0.9 sbx-rl==0.28.0
    python benchmarks/peers.py

All train two MLPs of 64 × 64 tanh units on CartPole, with 64 environments × 64 steps and 4 epochs of 4 minibatches.
Each has a process of its own, and they take turns. It needs Linux and a git checkout.
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

from targets import at_least, beside, report

ROOT = Path(__file__).resolve().parents[1]
BASELINE = "f50bae4"
STEPS, ROUNDS = 64 * 64 * 20, 15
SIZES: dict[str, Any] = {"num_envs": 64, "rollout_steps": 64, "minibatches": 4, "epochs": 4}


def trainer(checkout: str, vectorization: Any) -> Callable[[], object]:
    sys.path.insert(0, checkout)
    import torch.distributed as dist

    from course_lib.rl.ppo import train
    from course_lib.rl.settings import Settings

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    settings = Settings(steps=STEPS, **SIZES, lr=3e-4, gamma=0.99, gae_lambda=0.95, vectorization=vectorization)

    def learn() -> None:
        with tempfile.TemporaryDirectory() as out:
            train(settings, out)

    return learn


def rejax() -> Callable[[], object]:
    import jax
    from rejax import PPO

    sizes = {"num_envs": 64, "num_steps": 64, "num_minibatches": 4, "num_epochs": 4}
    networks = {"hidden_layer_sizes": (64, 64), "activation": "tanh"}
    algorithm = PPO.create(env="CartPole-v1", total_timesteps=STEPS, eval_freq=STEPS, agent_kwargs=networks, **sizes)
    compiled = jax.jit(algorithm.replace(eval_callback=lambda *_: ()).train)
    return lambda: jax.block_until_ready(compiled(jax.random.PRNGKey(0)))


def sbx() -> Callable[[], object]:
    from sbx import PPO
    from stable_baselines3.common.env_util import make_vec_env

    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 64), n_steps=64, batch_size=1024, n_epochs=4)
    return lambda: model.learn(STEPS)


@cache
def prepared(make: Callable[..., Callable[[], object]], *args: str) -> Callable[[], object]:
    return make(*args)


def seconds(*contestant: Any) -> float:
    learn, started = prepared(*contestant), time.monotonic()
    learn()
    return time.monotonic() - started


def main() -> int:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # the workers inherit these two
    os.environ |= {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as baseline, contextlib.ExitStack() as stack:
        archive = subprocess.check_output(["git", "archive", BASELINE, "course_lib"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", baseline], input=archive, check=True)
        contestants: dict[str, tuple[Any, ...]] = {
            BASELINE: (trainer, baseline, "auto"),
            "trainer": (trainer, str(ROOT), "auto"),
            "rejax": (rejax,),
            "trainer, sync": (trainer, str(ROOT), "sync"),
            "SBX": (sbx,),
        }
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contestants}
        times: dict[str, list[float]] = {name: [] for name in contestants}
        for number in range(1 + ROUNDS):
            for name in list(contestants)[:: -1 if number % 2 else 1]:
                times[name].append(workers[name].submit(seconds, *contestants[name]).result())

    for name, (first, *later) in times.items():
        print(f"{name}: {STEPS / median(later):,.0f} steps/s; the first run took {first - median(later):.1f} s longer")

    def speed_ratio(ours: str, theirs: str) -> tuple[str, float]:
        return f"{ours} / {theirs}", median(b / a for a, b in zip(times[ours][1:], times[theirs][1:], strict=True))

    return report(
        at_least(*speed_ratio("trainer", BASELINE), 1.5),
        beside(*speed_ratio("trainer", "rejax")),
        beside(*speed_ratio("trainer, sync", "SBX")),
    )


if __name__ == "__main__":
    sys.exit(main())
