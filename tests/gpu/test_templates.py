"""The templates, unchanged, on two NCCL ranks."""

import os

import pytest
import torch

from tests.support import ROOT

pytestmark = pytest.mark.gpu

SHORT = {
    "ppo_ddp.py": ("checkpoint.pt", ["--rollout-steps", 16, "--steps", 24 * 16 * 3, "--validation-episodes", 2]),
    "sac_ddp.py": ("weights.pt", ["--warmup-steps", 24 * 10, "--steps", 24 * 30]),
    "grpo_ddp.py": ("model.pt", ["--steps", 10]),
}


@pytest.fixture
def on_nccl(folder, free_port):
    def run(*arguments):
        (folder.path / "course_lib.py").unlink()  # simulated GPUs import it
        folder.variables = os.environ.copy()
        output = folder.run(ROOT / "tests" / "programs" / "as_nodes.py", free_port, *arguments)
        assert "2 ranks on cuda (nccl)" in output
        return output

    return run


def test_the_minimal_template_fits_its_model(on_nccl):
    assert float(on_nccl("minimal_ddp.py").partition("loss ")[2].split()[0]) < 1e-6


@pytest.mark.parametrize("template", SHORT)
def test_in_float64_two_ranks_on_nccl_equal_one_on_the_cpu(folder, on_nccl, template):
    file, flags = SHORT[template]
    assert "on cpu" in folder.run(template, *flags, "--dtype=float64", "--ranks=1", "--out=cpu")
    on_nccl(template, *flags, "--dtype=float64", "--out=nccl")
    on_cpu, on_gpus = (networks_in(folder.saved(out, file)) for out in ("cpu", "nccl"))
    assert on_cpu
    torch.testing.assert_close(on_gpus, on_cpu, rtol=0, atol=1e-6)


def networks_in(saved):
    return {name: saved[name] for name in ("agent", "actor", "critics", "targets", "model") if name in saved}
