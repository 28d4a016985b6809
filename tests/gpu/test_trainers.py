import dataclasses
import subprocess
import sys

import pytest

from course_lib import launch
from course_lib.rl.impala.settings import ImpalaSettings
from course_lib.rl.metrics import read_metrics
from course_lib.rl.settings import Settings
from tests.support import ROOT, saved_weights

pytestmark = pytest.mark.gpu

PROGRAMS = ROOT / "tests" / "programs"
SMALL = Settings(num_envs=4, rollout_steps=16, epochs=3, steps=4 * 16 * 20, vectorization="sync", dtype="float64")


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "course_lib/Catch-v0"])
def test_ppo_on_gpus_equals_the_cpu(env, tmp_path):
    def weights(ranks, backend, device):
        arguments = [dataclasses.replace(SMALL, env=env), tmp_path / f"{ranks}-{backend}", device]
        job = launch(f"{PROGRAMS}/trainers.py:weights", ranks, arguments, backend=backend, timeout=300)
        return job.results[0], job.hardware.ran_on

    on_cpu, _ = weights(1, "gloo", "cpu")
    for ranks, backend, expected in ((1, "nccl", "NCCL"), (2, "nccl", "NCCL"), (2, "gloo", "GPUs over gloo")):
        on_gpu, ran_on = weights(ranks, backend, "cuda")
        assert ran_on == expected and (on_gpu - on_cpu).abs().max() < 1e-6


def test_impala_learns_on_gpus_with_actors_on_the_cpu(tmp_path):
    settings = ImpalaSettings(envs_per_actor=4, rollout_steps=8, steps=640)
    job = launch(f"{PROGRAMS}/learners.py:learner", 2, [settings, tmp_path, "cuda"], backend="nccl")
    assert job.hardware.ran_on == "NCCL" and read_metrics(tmp_path / "metrics.csv")["steps"][-1] == 640


def train(out, *options, launcher=()):
    """Run the command, which `make gpu` has not installed, and return what it printed."""
    sizes = ["--num-envs=4", "--rollout-steps=16", "--vectorization=sync", "--dtype=float64", "--steps=256"]
    command = [sys.executable, *launcher, "-m", "course_lib", "train", f"--out={out}", *sizes, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_command_uses_nccl_and_its_checkpoint_resumes_on_the_cpu(tmp_path):
    assert "Using nccl" in train(tmp_path / "gpus")
    train(tmp_path / "cpu", "--device=cpu")
    for name in ("gpus", "cpu"):
        assert "unused" not in train(tmp_path / name, "--resume", "--steps=512", "--device=cpu")
    assert (saved_weights(tmp_path / "gpus") - saved_weights(tmp_path / "cpu")).abs().max() < 1e-6


def test_the_command_joins_torchrun_on_nccl(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=1", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    assert "Using nccl" in train(tmp_path, launcher=torchrun)


def test_the_command_says_when_it_leaves_the_gpu_unused(tmp_path, one_gpu):
    output = train(tmp_path / "two")
    assert "Using gloo on the CPU" in output and "The GPU is left unused" in output and "`--ranks 1`" in output
    assert "unused" not in train(tmp_path / "shared", "--device=cuda")
