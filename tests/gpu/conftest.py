import os

import pytest

from course_lib.distributed.placement import SHARED_NCCL


@pytest.fixture(autouse=True)
def nccl_even_on_one_gpu(monkeypatch):
    monkeypatch.setenv(SHARED_NCCL, "1")


@pytest.fixture
def one_gpu(monkeypatch):
    """Ranks see a machine with a single GPU, on which the switch is off."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first)
    monkeypatch.delenv(SHARED_NCCL)
