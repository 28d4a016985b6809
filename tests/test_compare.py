"""`compare` finds the first step at which N ranks part from one, and its cause. It calls rounding equal."""

import contextlib
import json
import os

import pytest
import torch

from course_lib import UnexpectedVerdict, UsageError, compare
from tests.support import CASES, REPEATS, ROOT, acceptance, ddp_course

PROGRAM = ROOT / "tests" / "programs" / "comparable.py"
TEMPLATE = ROOT / "templates" / "ppo_ddp.py"
SET_UPS = [(2, "float32"), acceptance(2, "float64"), acceptance(3, "float32"), acceptance(3, "float64")]

FAULTS = {  # the first four are lesson 05's
    "masked-mean": (3, "gradient", "the count of a masked mean"),
    "advantages": (1, "gradient", "the deviation of the advantages"),
    "normaliser": (1, "data", "If it normalises the model's inputs"),
    "schedule": (4, "update", "the learning rate was not. One rank alone has 0.00980"),
    "seed": (0, "initial-weights", "torch.manual_seed"),
    "own-seed": (1, "data", "To make the script comparable"),
    "overlap": (4, "data", "the inputs of Sequential had different values"),
    "summed": (1, "gradient-scale", "times as large"),
    "bypass": (1, "gradient", "also differ from each other"),
    "dropout": (1, "gradient", "dropout"),
    "batch-norm": (1, "gradient", "BatchNorm"),
    "target-on-rank-0": (2, "gradient", "`target`, a copy of a trained network"),
    "scaled-rate": (1, "update", "One rank alone has 0.01; ranks"),
    "betas": (2, "update", "Its state or its settings differ"),
    "skip": (3, "update", "rank 1 skipped a step"),
    "frozen": (0, "initial-weights", "Affected parameters: policy.0.bias."),
    "loud-value": (1, "gradient", "Affected parameters: policy.0.weight"),
    "decay": (7, "update", "Affected parameters: value.0.weight."),
}


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def compared(*args, cwd, **options):
    done = ddp_course("compare", "--json", report := cwd / "report.json", *args, cwd=cwd, **options)
    found = json.loads(report.read_text())
    assert list(found) == ["verdict", "step", "cause", "message"]
    assert done.returncode == (found["verdict"] != "equal"), done.stderr
    return done, found


@pytest.mark.parametrize(("ranks", "dtype"), SET_UPS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_at_its_first_step(fault, ranks, dtype):
    step, cause, words = FAULTS[fault]
    found = compare(f"{PROGRAM}:worker", [fault, dtype], nproc=ranks, steps=10, expect="different")
    assert (found.step, found.cause) == (step, cause), found.message
    assert words in f"{found.message} {found.findings[0].fix}"
    assert (ROOT / "notebooks" / f"{found.findings[0].lesson}.ipynb").exists()
    if fault in ("advantages", "bypass", "dropout"):
        assert {name.partition(".")[0] for name in found.parameters} == {"policy"}


@pytest.mark.parametrize(("ranks", "dtype"), SET_UPS)
@pytest.mark.parametrize("form", ["", "closure", "summed-with-a-lower-rate"])
def test_rounding_is_equal(form, ranks, dtype):
    found = compare(f"{PROGRAM}:worker", [form, dtype], nproc=ranks, steps=20 if form else 120)
    assert (found.step, found.cause, len(found.findings)) == (None, None, 1)


def test_three_ranks_in_float64_are_equal():
    assert "10 optimizer steps" in compare(f"{PROGRAM}:worker", ["", "float64"], nproc=3, steps=10).message


def test_rounding_under_autocast_is_equal():
    assert "20 optimizer steps" in compare(f"{PROGRAM}:worker", ["autocast"]).message


def test_an_optimizer_without_a_learning_rate_makes_up_for_no_factor(worker):
    target = worker("""
        model, inner = learner(0)
        class Outer(torch.optim.Optimizer):
            def step(self):
                inner.step()
        (loss_of(model) * world_size).backward()
        Outer(model.parameters(), {}).step()
    """)
    assert compare(target, expect="different").cause == "gradient-scale"


def test_a_checkpoint_that_the_first_run_has_changed_is_named(worker, tmp_path):
    torch.save({"weight": torch.ones(2, 4), "bias": torch.ones(2)}, path := tmp_path / "latest.pt")
    target = worker(f"""
        model, optimizer = learner(0)
        model.module.load_state_dict(torch.load("{path}"))
        train(model, optimizer)
        if rank == 0:
            torch.save(model.module.state_dict(), "{path}")
    """)
    with contextlib.chdir(tmp_path):
        assert "The first run wrote to latest.pt" in compare(target, expect="different").message


def test_a_short_script_is_compared_to_its_end():
    assert "in 3 optimizer steps" in compare(f"{PROGRAM}:worker", ["", "float32", 3]).message
    found = compare(f"{PROGRAM}:worker", ["early-stop"], expect="different")
    assert (found.step, found.cause) == (7, None)


def test_a_run_that_does_not_work_has_failed(worker):
    with pytest.raises(UnexpectedVerdict, match="expected 'equal', got 'failed'") as raised:
        compare(f"{PROGRAM}:worker", ["hang"])
    assert [it.kind for it in raised.value.run.findings[:2]] == ["failed", "collective-mismatch"]
    assert "no step" in compare(worker("dist.barrier()"), expect="failed").message
    nan = worker("model, optimizer = learner(0); (loss_of(model) / 0).backward(); optimizer.step()")
    assert "NaN or infinite at step 1" in compare(nan, expect="failed").message


@pytest.mark.parametrize("options", [{"nproc": 1}, {"steps": 0}, {"timeout": -1}, {"expect": "ok"}])
def test_a_wrong_call_is_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))[1:]):
        compare(PROGRAM, **options)


@pytest.mark.cold
@pytest.mark.parametrize("repeat", REPEATS)
@pytest.mark.parametrize(
    ("args", "result"), [([], ["different", 1, "gradient"]), acceptance(["fixed"], ["equal", None, None])]
)
def test_the_command_on_a_script_for_torchrun(args, result, repeat, tmp_path, temporary):
    _, found = compared(CASES / "local_advantages.py", *args, cwd=tmp_path, env=os.environ | {"TMPDIR": str(temporary)})
    assert list(found.values())[:3] == result
    assert not list(temporary.glob("ddp-course-*"))


@pytest.mark.acceptance
@pytest.mark.parametrize(("ranks", "dtype"), SET_UPS)
def test_the_template_is_equal_although_it_refuses_a_used_folder(ranks, dtype, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "notes.txt").write_text("mine")
    done, found = compared("--nproc", ranks, TEMPLATE, "--ranks", "{ranks}", "--dtype", dtype, cwd=tmp_path)
    assert found["verdict"] == "equal", done.stdout
    assert "It is now ppo.one-rank" in done.stderr
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["notes.txt", "ppo", "ppo.one-rank"]
    assert not list(tmp_path.rglob("*.pt")), "it saves when it is told to stop, but not these weights"
