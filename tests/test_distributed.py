import os

import pytest

from course_lib import UsageError, launch
from course_lib.distributed import choose_placement, default_world_size, local_rendezvous, place
from course_lib.probe import cores


@pytest.mark.parametrize(
    ("ranks", "gpus", "options", "backend", "devices", "reason"),
    [
        (2, 2, {}, "nccl", "cuda:0 cuda:1", "a GPU of its own"),
        (2, 8, {}, "nccl", "cuda:0 cuda:1", "a GPU of its own"),
        (1, 1, {}, "nccl", "cuda:0", "a GPU of its own"),
        (2, 2, {"device": "cuda", "backend": "nccl"}, "nccl", "cuda:0 cuda:1", "a GPU of its own"),
        (2, 0, {}, "gloo", "cpu cpu", "no GPU"),
        (2, 1, {}, "gloo", "cpu cpu", "only 1 GPU for 2 ranks"),
        (2, 1, {"device": "cuda"}, "gloo", "cuda:0 cuda:0", "only 1 GPU for 2 ranks"),
        (3, 2, {"device": "cuda"}, "gloo", "cuda:0 cuda:1 cuda:0", "only 2 GPUs for 3 ranks"),
        (2, 2, {"device": "cpu"}, "gloo", "cpu cpu", "CPU was asked for"),
        (2, 2, {"backend": "gloo"}, "gloo", "cpu cpu", "gloo was asked for"),
        (2, 2, {"backend": "gloo", "device": "cuda"}, "gloo", "cuda:0 cuda:1", "gloo was asked for"),
        (2, 2, {"has_nccl": False}, "gloo", "cpu cpu", "no NCCL"),
        (2, 0, {"share_gpus": True, "shared_nccl": True}, "gloo", "cpu cpu", "no GPU"),
        (2, 1, {"share_gpus": True}, "gloo", "cuda:0 cuda:0", "only 1 GPU for 2 ranks"),
        (2, 2, {"share_gpus": True}, "nccl", "cuda:0 cuda:1", "a GPU of its own"),
        (2, 1, {"share_gpus": True, "backend": "gloo"}, "gloo", "cpu cpu", "gloo was asked for"),
        (2, 1, {"share_gpus": True, "shared_nccl": True, "device": "cpu"}, "gloo", "cpu cpu", "CPU was asked for"),
        (3, 2, {"shared_nccl": True}, "nccl", "cuda:0 cuda:1 cuda:0", "DDP_COURSE_SHARED_NCCL is set"),
        (2, 2, {"shared_nccl": True}, "nccl", "cuda:0 cuda:1", "a GPU of its own"),
        (2, 1, {"shared_nccl": True, "has_nccl": False, "share_gpus": True}, "gloo", "cuda:0 cuda:0", "no NCCL"),
    ],
)
def test_placement(ranks, gpus, options, backend, devices, reason):
    placements = [choose_placement(rank, ranks, gpus=gpus, **options) for rank in range(ranks)]
    assert " ".join(str(placement.device) for placement in placements) == devices
    for placement in placements:
        assert placement.backend == backend
        assert placement.device_id == (placement.device if backend == "nccl" else None)
        assert reason in placement.reason and "\n" not in placement.reason


@pytest.mark.parametrize(
    ("rank", "gpus", "options", "message"),
    [
        (0, 0, {"device": "cuda"}, "sees no GPU"),
        (0, 0, {"backend": "nccl"}, "sees no GPU"),
        (0, 1, {"backend": "nccl"}, "only 1 GPU for 2 ranks"),
        (0, 2, {"backend": "nccl", "device": "cpu"}, "CPU was asked for"),
        (0, 2, {"backend": "nccl", "has_nccl": False}, "no NCCL"),
        (0, 2, {"device": "tpu"}, "no device 'tpu'"),
        (2, 2, {}, "Local rank 2 is not one of 2"),
    ],
)
def test_the_impossible_is_refused(rank, gpus, options, message):
    with pytest.raises(UsageError, match=message):
        choose_placement(rank, 2, gpus=gpus, **options)


@pytest.mark.parametrize(("gpus", "asked", "expected"), [(0, "", 2), (1, "", 2), (8, "", 8), (8, "2", 2)])
def test_default_world_size(gpus, asked, expected, monkeypatch):
    monkeypatch.setattr("course_lib.distributed.placement.usable_gpus", lambda: gpus)
    monkeypatch.setenv("DDP_COURSE_WORLD_SIZE", asked)
    assert default_world_size() == expected


def test_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv("DDP_COURSE_SHARED_NCCL", "yes")
    with pytest.raises(UsageError, match="must be 1 or 0, not 'yes'"):
        place(0, 2)


V1 = "2:memory:/elsewhere\n1:cpu,cpuacct:/docker/abc\n"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/pod/app\n", {"pod/cpu.max": "350000 100000\n", "pod/app/cpu.max": "800000 100000\n"}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        (V1, {"cpu/docker/abc/cpu.cfs_quota_us": "-1\n", "cpu/docker/abc/cpu.cfs_period_us": "100000\n"}, 64),
        (None, {}, 64),
    ],
)
def test_cores_are_counted_within_a_containers_quota(membership, files, expected, tmp_path, monkeypatch):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert cores.usable_cores(tmp_path) == expected


def test_a_rendezvous_is_new_each_time_and_leaves_nothing():
    before = dict(os.environ)
    with local_rendezvous() as first, local_rendezvous() as second:
        assert first != second
        assert os.environ["GLOO_SOCKET_IFNAME"].startswith("lo")
    assert not os.path.exists(os.path.dirname(first.removeprefix("file://")))
    assert dict(os.environ) == before


def test_replicas_identical_notices_one_bit_on_one_rank(tmp_path):
    (tmp_path / "bits.py").write_text("""
import torch
from course_lib.distributed import replicas_identical
def worker(rank, world_size):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 3)
    before = replicas_identical(model)
    if rank == 2:
        model.bias.data.view(torch.int32)[1] ^= 1
    return before, replicas_identical(model)
""")
    assert launch(f"{tmp_path}/bits.py:worker", 3, backend="gloo").results == [(True, False)] * 3
