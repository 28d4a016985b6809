"""The batch files that lesson 12 shows and cannot submit, on a real Slurm with two nodes and no GPU."""

import re

import nbformat
import pytest
import torch

from tests.cluster.test_slurm import final_state
from tests.support import ROOT, wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.acceptance]
SMALLER = {"#SBATCH --gpus-per-node=4\n": "", "task=16": "task=1", "nproc-per-node=4": "nproc-per-node=1"}


def sources(lesson):
    return [cell.source for cell in nbformat.read(ROOT / "notebooks" / f"{lesson}.ipynb", 4).cells]


def scripts(lesson):
    found = (re.match(r"(?s)%%writefile \S+/(\S+)\n(.*)", source) for source in sources(lesson))
    return {match[1]: match[2] + "\n" for match in found if match}


def changed(text, changes):
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    return text


def submit(slurm, name, batch_file):
    for file, text in (scripts("12_cluster") | {f"{name}.sbatch": batch_file}).items():
        (slurm.folder / file).write_text(text)
    job = slurm.run("sbatch", "--parsable", f"--output={name}.out", f"{name}.sbatch").strip()
    return job, slurm.folder / f"{name}.out"


def test_the_first_batch_file_trains_on_two_nodes(slurm):
    job, log = submit(slurm, "first", changed(scripts("12_cluster")["job.sbatch"], SMALLER))
    assert final_state(slurm, job, 300) == "COMPLETED", log.read_text()
    assert "rank 1 of 2 has the local rank 0" in log.read_text()
    assert log.read_text().count("stops after update 40") == 2


def test_the_last_batch_file_saves_on_its_warning(slurm):
    batch_file = changed(scripts("12_cluster")["job_v2.sbatch"], SMALLER | {"cluster.pt": "long.pt --updates 9999999"})
    job, log = submit(slurm, "last", batch_file)
    assert wait_until((slurm.folder / "long.pt").exists, 300), log.read_text()
    slurm.run("scancel", "--signal=" + re.search(r"--signal=(\w+)@", batch_file)[1], job)
    final_state(slurm, job, 120)
    update = torch.load(slurm.folder / "long.pt")["update"]
    assert f"rank 0 stops after update {update}" in log.read_text()


def test_the_repaired_spawn_script_meets_on_two_nodes(slurm):
    script = re.sub(r'os.environ\["MASTER_ADDR"\].*', "", scripts("01_spawning")["rl_job_guarded.py"])
    on_the_cpu = {'"nccl"': '"gloo"', ".to(rank), device_ids=[rank]": "", "policy, value)": "(rank, world_size))"}
    (slurm.folder / "rl_job.py").write_text(changed(script, {"tcp://127.0.0.1:29500": "env://"} | on_the_cpu))
    (lines,) = re.findall(r"(?s)```bash\n(export MASTER_ADDR.*?)```", "\n".join(sources("12_cluster")))
    header = changed(scripts("12_cluster")["job.sbatch"], SMALLER).partition("srun ")[0]
    job, log = submit(slurm, "spawn", header + changed(lines, {"--gpus=4": "--gpus=1"}))
    final_state(slurm, job, 300)
    assert "(0, 2)" in log.read_text() and "(1, 2)" in log.read_text(), log.read_text()
