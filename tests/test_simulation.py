"""The simulated GPUs catch mistakes of placement, and `--gpus` and `make gpu` tell the truth."""

import os
import re
import shutil
import subprocess
import sys

import nbformat
import pytest

from course_lib import launch
from course_lib.runner import warm
from tests import simulation
from tests.support import ROOT

SUMMARY = re.compile(r"(?m)jobs: (\d+) on NCCL, (\d+) on GPUs over gloo, (\d+) on the CPU$")


@pytest.fixture(scope="class")
def two_simulated_gpus(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, value in simulation.variables(tmp_path_factory.mktemp("simulation"), 2).items():
            patch.setenv(name, value)
        warm._server.stop()  # it has imported torch already
        yield
        warm._server.stop()


# The mistake, its repair, and the error. `device` is this rank's GPU.
MISTAKES = {
    "a CPU tensor in a collective": (
        "dist.all_reduce(torch.ones(1))",
        "dist.all_reduce(torch.ones(1, device=device))",
        "No backend type associated with device type cpu",
    ),
    "a CPU model in DDP": ("DDP(nn.Linear(1, 1))", "DDP(nn.Linear(1, 1).to(device))", "No backend type"),
    "numpy": ("on_gpu.exp().numpy()", "on_gpu.exp().cpu().numpy()", "can't convert cuda"),
    "cuda:0 on every rank": (
        'dist.all_reduce(torch.ones(1, device="cuda:0"))',
        'dist.all_reduce(torch.ones(1, device="cuda"))',
        "found on device cuda:0 but backend constrained to cuda:1",
    ),
    "a GPU that does not exist": ("on_gpu.to(rank + 1)", "on_gpu.to(rank)", "invalid device ordinal"),
    "a CPU generator": (
        "torch.randn(2, device=device, generator=torch.Generator())",
        "torch.randn(2, generator=torch.Generator()).to(device)",
        "Expected a 'cuda' device type for generator",
    ),
    "a CPU batch": (
        "nn.Linear(2, 1).to(device)(torch.ones(2))",
        "nn.Linear(2, 1).to(device)(on_gpu * torch.tensor(2))",
        "on the same device",
    ),
    "GPU indices": ("torch.ones(2)[on_gpu.long()]", "on_gpu[torch.ones(2).long()]", "indices should be"),
    "a strided tensor": ("dist.all_reduce(on_gpu[0].expand(2))", "dist.all_reduce(on_gpu[0])", "must be contiguous"),
    "no map_location": (
        "torch.save(on_gpu, file := io.BytesIO()); file.seek(0); torch.load(file).numpy()",
        'torch.save(on_gpu, file := io.BytesIO()); file.seek(0); torch.load(file, map_location="cpu").numpy()',
        "can't convert cuda",
    ),
}


@pytest.mark.usefixtures("two_simulated_gpus")
class TestRules:
    @pytest.mark.parametrize("name", MISTAKES)
    def test_a_planted_mistake_fails_and_its_repair_passes(self, name, worker):
        mistake, repair, error = MISTAKES[name]
        start = "import io\ndevice = rank_device()\non_gpu = torch.ones(2, device=device)\n"
        assert error in launch(worker(start + mistake), backend="nccl", expect="crashed").findings[0].traceback
        assert launch(worker(start + repair), backend="nccl").hardware.ran_on == "NCCL"

    def test_adam_would_open_a_gpu_if_place_did_not_prevent_it(self, tmp_path):
        step = "torch.optim.Adam([torch.ones(1, requires_grad=True)]).step(); print(torch.cuda.is_initialized())"
        code = f"import torch; {step}"
        assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"


def bare(*command, cwd=ROOT, **variables):
    """Run a command as from a shell, also if this test is itself under `--gpus`."""
    outer = ("DDP_COURSE_JOB_LOG", "NCCL_DEBUG_FILE", *(["PYTHONPATH"] if "SIMULATED_GPUS" in os.environ else []))
    environment = {name: value for name, value in os.environ.items() if name not in outer} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def run_pytest(*options, **keywords):
    return bare(sys.executable, "-m", "pytest", "--quiet", "--nbval", *options, **keywords)


def make_gpu(*settings, **variables):
    return bare("make", "--silent", "gpu", f"PYTHON={sys.executable}", *settings, **variables)


@pytest.mark.cold
def test_real_gpus_are_demanded_at_once():
    status, output = run_pytest("--gpus", "real", CUDA_VISIBLE_DEVICES="")
    assert status == pytest.ExitCode.USAGE_ERROR
    assert "needs a GPU, but torch" in output and len(output.strip().splitlines()) == 1
    status, output = make_gpu(CUDA_VISIBLE_DEVICES="")
    assert status != 0 and "needs a GPU, but torch" in output and "Traceback" not in output


@pytest.mark.packaging
@pytest.mark.parametrize(
    ("parts", "jobs"),
    [
        (["tests", "03"], "10 on NCCL, 0 on GPUs over gloo, 1 on the CPU"),
        pytest.param(["tests", "00"], "2 on NCCL, 0 on GPUs over gloo, 2 on the CPU", marks=pytest.mark.acceptance),
    ],
)
def test_make_gpu_in_parts_adds_to_one_report_on_simulated_gpus(tmp_path, parts, jobs):
    """NCCL_DEBUG is set on many GPU machines, and must not end up in the outputs that nbval compares."""
    for part in parts:
        status, output = make_gpu("GPUS=simulated", f"PARTS={part}", f"REPORTS={tmp_path}", NCCL_DEBUG="VERSION")
        assert status == 0, output + "".join(log.read_text() for log in tmp_path.rglob("*.log"))
    report = (tmp_path / "simulated-2-ranks" / "report.md").read_text()
    assert "SIMULATED" in report and "skipped" not in report
    assert re.findall(r"\| (\w+) \| passed", report) == parts and "| 01 | not run" in report
    assert f"jobs: {jobs}" in report


@pytest.mark.cold
def test_a_cell_fails_if_its_job_falls_back(tmp_path):
    (tmp_path / "notebooks").mkdir()
    for name in ("conftest.py", "notebooks/nbval.cfg"):
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "notebooks" / "add.py").write_text("""
import torch
from course_lib.distributed import rank_device
def add(rank, world_size, device=None):
    torch.distributed.all_reduce(torch.ones(1, device=device or rank_device()))
""")
    start = "import os; from course_lib import launch; from course_lib.distributed import default_world_size"
    job = "_ = launch('add.py:add', default_world_size(), {}, quiet=True)"
    cells = [
        f"{start}; assert default_world_size() == 3; print('this is not the stored output')",
        job.format("[]"),
        job.format("backend='gloo'"),
        job.format("['cpu']"),
        "os.environ.update(CUDA_VISIBLE_DEVICES='0', DDP_COURSE_SHARED_NCCL='0'); " + job.format("[]"),
        "os.environ.update(CUDA_VISIBLE_DEVICES=''); " + job.format("[]"),
    ]
    cells = [nbformat.v4.new_code_cell(cell, execution_count=number) for number, cell in enumerate(cells, 1)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "notebooks" / "lesson.ipynb")

    status, output = run_pytest("--gpus", "simulated", "--ranks", "3", "notebooks", cwd=tmp_path)
    assert status == 1 and output.startswith("...FFF")
    assert re.findall(r"(?m)^A job .* but ran on (.*?)\.", output) == ["the CPU", "GPUs over gloo", "the CPU"]
    assert "3 simulated GPUs, which check placement only" in output and SUMMARY.findall(output) == [("1", "1", "3")]


@pytest.mark.acceptance
@pytest.mark.parametrize(("ranks", "folders"), [(2, ["tests", "notebooks"]), (4, ["notebooks"])])
def test_the_course_passes_on_simulated_gpus(ranks, folders):
    status, output = run_pytest("--gpus", "simulated", "--ranks", str(ranks), *folders)
    print(output)
    on_nccl, *others = map(int, SUMMARY.findall(output)[-1])
    assert status == 0 and on_nccl >= 4 * sum(others) > 0
