"""What several test files need: real kernels, the real command, and a watch on processes."""

import ast
import collections
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
from jupyter_client.manager import KernelManager

from course_lib.rl.metrics import read_metrics

ROOT = Path(__file__).parents[1]
WORKERS = ROOT / "tests" / "programs" / "workers.py"
JOBS, CASES = WORKERS.with_name("jobs.py"), ROOT / "tests" / "cases"
TORCHRUN_OPTIONS = [
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]
COMMAND = [str(Path(sys.executable).with_name("ddp-course"))]
ANY = ["ok", "crashed", "desynced", "diverged", "timed-out"]


def acceptance(*values):
    """Parameters for `make acceptance`: a repeat, or a slow variant of what `.ci/run` checks in another form."""
    return pytest.param(*values, marks=pytest.mark.acceptance)


REPEATS = [0, *map(acceptance, range(1, 11))]


def ddp_course(*args, **options):
    return subprocess.run([*COMMAND, *map(str, args)], capture_output=True, text=True, timeout=600, **options)


def verdict_of(*args, cwd, **options):
    """Call `run` or `explain` as a user would. Return the finished command and its JSON."""
    done = ddp_course(args[0], "--json", report := Path(cwd, "report.json"), *args[1:], cwd=cwd, **options)
    found = json.loads(report.read_text())
    assert done.returncode == (found["verdict"] != "ok"), done.stderr
    return done, found


def skip_for(obstacle):
    """Skip, if there is a reason to. `.ci/run` has installed all that the tests need, so there it is a failure."""
    if obstacle:
        (pytest.fail if os.environ.get("DDP_COURSE_CI") else pytest.skip)(obstacle)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def noted_pids(folder):
    """Wait for both ranks of the `stubborn` worker, and return the pids that they noted."""

    def read():
        pids = [int(pid) for file in folder.glob("*.pids") for pid in file.read_text().split()]
        return len(pids) == 8 and set(pids)

    pids = wait_until(read)
    assert pids, "the ranks never started"
    return pids


def assert_gone(pids):
    wait_until(lambda: not any(map(alive, pids)), seconds=5)
    left = [psutil.Process(pid) for pid in pids if alive(pid)]
    names = [process.cmdline() for process in left]
    for process in left:
        process.kill()
    assert not left, f"still running after 5 s: {names}"


def saved_weights(folder):
    """Return both networks of a run's checkpoint as one vector."""
    saved = torch.load(Path(folder, "checkpoint.pt"), weights_only=True)
    return torch.cat([tensor.flatten() for name in ("policy", "value") for tensor in saved[name].values()])


def updates_in(folder):
    """Return the column `update` of a run that may be under way, or not have begun."""
    path = Path(folder, "metrics.csv")
    return read_metrics(path).get("update", []) if path.exists() else []


def assert_whole(folder, last=None):
    """No update is repeated or missing in metrics.csv, and the checkpoint is that of the last."""
    saved = torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["metrics"]["update"]
    assert updates_in(folder) == list(range(1, (last or saved) + 1))
    assert saved == (last or saved)


def line_of(file, text):
    (number,) = [n for n, line in enumerate(Path(file).read_text().splitlines(), 1) if text in line]
    return number


def functions_in(path):
    return {node.name: node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)}


def assert_found(job, what, words, path, within=None):
    """`what` is the verdict, then the finding's kind unless that is the same, then the cause of a divergence."""
    finding = job.findings[0] if job.findings else None
    assert finding and " ".join(dict.fromkeys([job.verdict, finding.kind, finding.cause])).strip() == what, job.findings
    assert words in f"{finding.message} {finding.fix}"
    marked = {n for n, line in enumerate(path.read_text().splitlines(), 1) if line.endswith("# <- here")}
    if within:
        marked &= set(range(within.lineno, within.end_lineno + 1))
    assert any(place.file.endswith(path.name) and place.line in marked for place in finding.locations), finding
    assert max(collections.Counter(place.rank for place in finding.locations).values()) <= 2
    if finding.kind not in ("exception", "killed"):
        assert finding.fix and (ROOT / "notebooks" / f"{finding.lesson}.ipynb").exists()


def assert_silent(job):
    assert (job.verdict, job.findings) == ("ok", ())


class Kernel:
    def __init__(self, temporary):
        # Over TCP, another test can take a port between the moment Jupyter picks it and the moment the kernel binds it.
        self.sockets = tempfile.TemporaryDirectory()
        self.manager = KernelManager(kernel_name="python3", transport="ipc", ip=f"{self.sockets.name}/kernel")
        self.manager.kernel_spec.argv[0] = sys.executable
        self.manager.start_kernel(cwd=str(ROOT), env=os.environ | {"TMPDIR": str(temporary)})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.process = psutil.Process(self.manager.provisioner.pid)
        self.execute("from course_lib import launch, run")

    def execute(self, code):
        """Run a cell, and return its output messages."""
        return self.outputs(self.client.execute(code))

    def outputs(self, request):
        messages = []
        while True:
            message = self.client.get_iopub_msg(timeout=300)
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["content"].get("execution_state") == "idle":
                return messages
            if message["msg_type"] not in ("status", "execute_input"):
                messages.append({"type": message["msg_type"], **message["content"]})

    def close(self):
        self.client.stop_channels()
        with contextlib.suppress(RuntimeError):
            self.manager.shutdown_kernel(now=True)
        self.sockets.cleanup()
