"""The PPO trainer on GPUs beside its own speed on the CPU. There is no target: a small network may well be slower."""

import sys
import tempfile
from statistics import median

import torch
from targets import beside, report

from course_lib import launch
from course_lib.distributed import rank_device
from course_lib.distributed.placement import usable_gpus
from course_lib.rl.metrics import read_metrics
from course_lib.rl.ppo import train
from course_lib.rl.settings import Settings

TASKS = {"CartPole-v1": "MLP", "course_lib/Catch-v0": "CNN"}
ENVS_PER_RANK, ROLLOUT_STEPS, UPDATES, PAIRS = 64, 64, 4, 5


def in_turn(rank: int, world_size: int, env: str) -> list[tuple[float, float]]:
    """Return pairs of steps per second, on the GPU and on the CPU. Each run's first update warms up."""
    torch.set_num_threads(1)
    envs = ENVS_PER_RANK * world_size
    settings = Settings(env=env, num_envs=envs, rollout_steps=ROLLOUT_STEPS, steps=envs * ROLLOUT_STEPS * UPDATES)

    def speed(device: torch.device) -> float:
        with tempfile.TemporaryDirectory() as out:
            train(settings, out, device)
            if rank > 0:
                return 0
            metrics = read_metrics(f"{out}/metrics.csv")
        return (metrics["steps"][-1] - metrics["steps"][0]) / (metrics["seconds"][-1] - metrics["seconds"][0])

    return [(speed(rank_device()), speed(torch.device("cpu"))) for _ in range(PAIRS)]


if __name__ == "__main__":
    if not (gpus := usable_gpus()):
        sys.exit("This benchmark needs a GPU, but torch sees none.")
    figures = []
    for ranks in sorted({1, gpus}):  # never a shared GPU, whose timings mean nothing
        for env, network in TASKS.items():
            pairs = launch(f"{__file__}:in_turn", ranks, [env], diagnose=False, quiet=True, timeout=None).results[0]
            on_gpu, on_cpu = map(median, zip(*pairs, strict=True))
            name = f"{network} on {ranks} rank{'s' * (ranks > 1)}, GPU / CPU ({on_gpu:,.0f} and {on_cpu:,.0f} steps/s)"
            figures.append(beside(name, median(first / second for first, second in pairs)))
    sys.exit(report(*figures))
