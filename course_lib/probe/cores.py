"""How many cores a process may really use, and each rank's share of them."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """A container sees all of its host's cores, even if its CPU quota is worth only two of them."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([visible, *_cpu_quotas(root)])))


def thread_share(ranks: int) -> int:
    """Return how many threads each of `ranks` processes on this machine should compute with."""
    return max(1, min(int(sys.modules["torch"].get_num_threads()), usable_cores() // max(ranks, 1)))


def _cpu_quotas(root: Path) -> Iterator[float]:
    """Yield, in cores, the limit of this process's cgroup and of each cgroup above it that has one."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):  # in a container, the top of the mount is the container's own group
            with contextlib.suppress(OSError, ValueError):  # no such group here, or a quota of "max"
                quota, period = map(int, " ".join((root / mount / group / file).read_text() for file in files).split())
                if quota > 0:
                    yield quota / period
