"""The course's failures, on two NCCL ranks."""

import pytest

from course_lib import compare, launch
from tests.support import ANY, ROOT, assert_found, assert_silent, functions_in

pytestmark = pytest.mark.gpu

PROGRAMS = ROOT / "tests" / "programs" / "on_gpus.py"
FAULTS = {
    "validates_on_rank_0": (
        "desynced collective-mismatch",
        "rank 0 is in DDP's buffer broadcast in the forward pass of Sequential; rank 1 is in barrier",
    ),
    "stops_on_its_own_kl": (
        "desynced collective-mismatch",
        "rank 0 is in gradient bucket 1 of Linear; rank 1 is in barrier",
    ),
    "bypasses_the_wrapper": ("diverged bypass", "at optimizer step 1. Likely cause: the loss did not come from a call"),
    "skips_a_head_beside_sync_batch_norm": (
        "desynced collective-mismatch",
        "rank 0 is in SyncBatchNorm's all_reduce inside backward",
    ),
    "misses_the_first_collective": ("desynced left-early", "Rank 1 has left, but rank 0 waits in all_reduce"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_and_its_fixed_twin(name):
    job = launch(f"{PROGRAMS}:{name}", 2, [False], backend="nccl", expect=ANY, timeout=60)
    assert_found(job, *FAULTS[name], PROGRAMS, within=functions_in(PROGRAMS)[name])
    assert_silent(fixed := launch(f"{PROGRAMS}:{name}", 2, [True], backend="nccl"))
    assert fixed.hardware.ran_on == "NCCL"


def test_a_desync_is_found_in_a_group_with_a_backend_for_each_device():
    job = launch(f"{PROGRAMS}:stops_on_its_own_kl", 2, [False], expect=ANY, timeout=60)
    assert_found(job, *FAULTS["stops_on_its_own_kl"], PROGRAMS)


def test_sync_batch_norm_equals_one_process():
    assert max(launch(f"{PROGRAMS}:sync_batch_norm_gap", backend="nccl").results) < 1e-9


def test_compare_calls_a_gpus_rounding_equal_and_finds_a_fault():
    assert compare(f"{PROGRAMS}:shares_out_a_batch", [False]).verdict == "equal"
    found = compare(f"{PROGRAMS}:shares_out_a_batch", [True], expect="different")
    assert (found.step, found.cause) == (1, "gradient")


def test_one_rank_is_traced(worker):
    target = worker("""
        model = DDP(Actor().cuda())
        model(torch.randn(8, 4).cuda()).sum().backward()
        dist.barrier()
    """)
    job = launch(target, 1, backend="nccl")
    assert job.findings == ()
    assert [box.label for box in job.timeline.lanes[0][-2:]] == ["bucket 1 of Actor", "barrier"]


def test_different_operations(worker):
    target = worker("""
        dist.all_reduce(tensor := torch.ones(1).cuda())
        dist.broadcast(tensor, 0) if rank else dist.all_reduce(tensor)
        torch.cuda.synchronize()
    """)
    assert "Collective 2 differs" in launch(target, backend="nccl", expect="desynced").findings[0].message


def test_a_cpu_tensor_gets_advice(worker):
    (finding,) = launch(worker("dist.all_reduce(torch.ones(1))"), backend="nccl", expect="crashed").findings
    assert finding.kind == "cpu-tensor-on-nccl" and "cpu:gloo,cuda:nccl" in finding.fix


def test_two_nccl_ranks_on_one_gpu_get_advice(worker, one_gpu):
    target = worker("""
        group = dist.new_group(backend="nccl")
        dist.all_reduce(torch.ones(1).cuda(), group=group)
    """)
    finding = launch(target, expect="crashed").findings[0]
    assert finding.kind == "duplicate-gpu" and "set_device" in finding.fix
