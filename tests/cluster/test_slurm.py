"""A real Slurm with two nodes."""

import sys
import time

import pytest

from tests.cluster.test_torchrun import EXACT
from tests.support import ROOT, assert_whole, ddp_course, saved_weights, wait_until

pytestmark = pytest.mark.cluster
SHOW = "from course_lib.distributed import identify as i; it = i(); print('>', *(vars(it).values() if it else [it]))"


def submit(slurm, file, name, *options):
    log = slurm.folder / f"{name}.out"
    command = ["sbatch", "--parsable", f"--job-name={name}", f"--output={log}", ROOT / "slurm" / file]
    return slurm.run(*command, *EXACT, f"--out={name}", *options).strip(), log


def final_state(slurm, job, seconds):
    """`sbatch --wait` would take up to half a minute to notice the end."""
    assert wait_until(lambda: not slurm.run("squeue", "--noheader", f"--jobs={job}") or time.sleep(0.5), seconds)
    return slurm.run("squeue", "--noheader", f"--jobs={job}", "--states=all", "--format=%T").strip()


@pytest.fixture(scope="module")
def weights_of_one_machine(tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    assert ddp_course("train", *EXACT, "--steps=1280", "--ranks=1", "--out", out).returncode == 0
    return saved_weights(out)


@pytest.mark.parametrize("launcher", ["srun", "torchrun"])
def test_an_sbatch_file_gives_the_weights_of_one_machine(slurm, launcher, weights_of_one_machine):
    job, log = submit(slurm, f"{launcher}.sbatch", launcher, "--steps=1280", "--ranks=2")
    assert final_state(slurm, job, 300) == "COMPLETED", log.read_text()
    assert log.read_text().count("bit-identical") == 1
    assert (saved_weights(slurm.folder / launcher) - weights_of_one_machine).abs().max() < 1e-9


@pytest.mark.parametrize(("launcher", "warning"), [("srun", "USR1"), ("torchrun", "TERM")])
def test_the_warning_that_an_sbatch_file_asks_for_saves_the_run(slurm, launcher, warning):
    assert f"#SBATCH --signal={warning}@" in (ROOT / "slurm" / f"{launcher}.sbatch").read_text()
    name = f"warned-{launcher}"
    job, log = submit(slurm, f"{launcher}.sbatch", name, "--steps=100000000", "--checkpoint-seconds=1000")
    assert wait_until((slurm.folder / name / "checkpoint.pt").exists), log.read_text()
    slurm.run("scancel", f"--signal={warning}", job)
    final_state(slurm, job, 120)
    assert "A signal stopped all ranks" in log.read_text()
    assert_whole(slurm.folder / name)


def test_uneven_tasks_are_identified_and_a_batch_script_is_no_task(slurm):
    python = f'{sys.executable} -c "{SHOW}"'
    options = ["--wait", "--nodes=2", "--ntasks=5", "--output=who.out"]
    slurm.run("sbatch", *options, f"--wrap={python} && srun --ntasks=3 --distribution=cyclic {python}")
    batch, *tasks = [line.split()[1:] for line in (slurm.folder / "who.out").read_text().splitlines() if ">" in line]
    assert batch == ["None"]
    # launcher, rank, world size, local rank, ranks on the node
    assert sorted(" ".join(task[:5]) for task in tasks) == ["slurm 0 3 0 2", "slurm 1 3 0 1", "slurm 2 3 1 2"]
    (meeting,) = {task[5] for task in tasks}
    assert meeting.startswith("tcp://node01:")
