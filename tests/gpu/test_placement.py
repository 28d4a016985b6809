"""Where ranks are put on a machine with GPUs, and what works there."""

import pytest

from course_lib import UsageError, launch
from course_lib.distributed.placement import SHARED_NCCL
from tests.support import ROOT

pytestmark = pytest.mark.gpu

ADD = """
    total = torch.tensor([rank + 1], device=rank_device())
    dist.all_reduce(total)
    return str(total.device), total.item()
"""


def test_launch_takes_tensors_on_the_cpu_and_on_the_gpu(worker):
    target = worker("""
        sums = []
        for device in ("cpu", rank_device()):
            model = DDP(nn.Linear(1, 1, bias=False).to(device))
            model(torch.tensor([rank + 1.0], device=device)).backward()
            dist.all_reduce(total := torch.tensor(rank + 1, device=device))
            dist.barrier()
            sums.append((total.device.type, total.item(), model.module.weight.grad.item()))
        return sums
    """)
    job = launch(target)
    assert job.results == [[("cpu", 3, 1.5), ("cuda", 3, 1.5)]] * 2
    assert (job.findings, job.hardware.ran_on) == ((), "NCCL")


@pytest.mark.parametrize("backend", ["auto", "nccl", "gloo"])
def test_any_rank_needs_no_device(worker, backend):
    assert launch(worker("return any_rank(rank == 1), any_rank(False)"), backend=backend).results == [(True, False)] * 2


def test_ranks_share_a_single_gpu_over_gloo_or_by_the_switch_over_nccl(worker, one_gpu, monkeypatch):
    with pytest.raises(UsageError, match=f"only 1 GPU for 2 ranks.*{SHARED_NCCL}=1"):
        launch(worker(ADD), backend="nccl")
    for switch, ran_on in (("0", "GPUs over gloo"), ("1", "NCCL")):
        monkeypatch.setenv(SHARED_NCCL, switch)
        job = launch(worker(ADD), diagnose=False)
        assert (job.results, job.hardware.ran_on) == ([("cuda:0", 3)] * 2, ran_on)


def test_place_leaves_a_single_gpu_alone_unless_told_to_share_it(worker, one_gpu):
    target = worker("return [str(place(rank, 2, share_gpus=share).device) for share in (False, True)]")
    assert launch(target, backend="gloo").results == [["cpu", "cuda:0"]] * 2


@pytest.mark.parametrize("options", [{"backend": "gloo"}, {"device": "cpu"}])
def test_ranks_on_the_cpu_open_no_gpu(worker, options):
    target = worker("""
        model = DDP(nn.Linear(4, 2))
        train(model, torch.optim.Adam(model.parameters()), 2)
        return str(rank_device()), torch.cuda.is_initialized(), torch.cuda.is_available()
    """)
    job = launch(target, **options)
    assert job.results == [("cpu", False, "device" not in options)] * 2
    assert (job.hardware.ran_on, job.hardware.meant_for_gpus) == ("the CPU", False)


def test_a_worker_on_gloo_can_still_use_a_gpu(worker):
    target = worker("return torch.ones(1).cuda().device.type")
    assert launch(target, backend="gloo").results == ["cuda"] * 2


def test_the_solutions_give_on_nccl_what_they_give_on_the_cpu():
    target = f"{ROOT}/tests/programs/solved.py:results"
    on_cpu, on_gpus = (launch(target, backend=backend).results for backend in ("gloo", "nccl"))
    for name in on_cpu[0]:
        assert [it[name] for it in on_gpus] == [pytest.approx(it[name], abs=1e-9) for it in on_cpu], name
