"""Real faulty programs get their verdict and a marked line. Their fixed twins, and healthy programs, get no finding."""

import functools

import pytest

from course_lib import launch, run
from tests.support import ANY, CASES, REPEATS, ROOT, acceptance, assert_found, assert_silent, functions_in

PROGRAMS = ROOT / "tests" / "programs"


@pytest.fixture(params=REPEATS, autouse=True)
def repeat(request):
    """Once in `.ci/run`, and ten times in `make acceptance`."""
    return request.param


@pytest.fixture
def case(repeat, tmp_path):
    """Run a script of tests/cases. It runs warm, unless this is a repeat or its start or exit is the point."""

    def start(name, *args):
        path = CASES / f"{name}.py"
        if repeat or name in COLD:
            return run(path, args, nproc=2 if "For torchrun" in path.read_text() else None, expect=ANY)
        store = f"file://{tmp_path}/store"
        return launch(f"{PROGRAMS}/warm_case.py:worker", args=[str(path), args, store], backend="gloo", expect=ANY)

    return start


cold = functools.partial(pytest.param, marks=pytest.mark.cold)
COLD = ("missing_guard", "handled_error_exit", "child_rank_killed", "caught_trial", "late_rank")

SCRIPTS = {
    "missing_guard": ("crashed missing-guard", '`if __name__ == "__main__":`'),
    "unused_head": ("crashed unused-parameters", "no gradient to aux_value.weight and aux_value.bias of Phasic"),
    "rank0_validation": (
        "desynced collective-mismatch",
        "rank 0 is in DDP's buffer broadcast in the forward pass of Sequential; rank 1 is in b",
    ),
    "kl_early_stop": ("desynced collective-mismatch", "rank 0 is in gradient bucket 1 of Linear; rank 1 is in barrier"),
    "bucket_order": ("desynced collective-mismatch", "rank 1 is in gradient bucket 1 of MultiTask"),
    "three_models": ("desynced collective-mismatch", "of Linear #2"),
    "bypassed_wrapper": (
        "diverged bypass",
        "Policy diverged at optimizer step 1. Likely cause: the loss did not come from",
    ),
    "same_seed": ("ok identical-data", "identical data"),
    "handled_error_exit": ("crashed exception", "Rank 1 raised KeyError: 'scale'"),
    "child_rank_killed": ("crashed killed", "Rank 1 was killed by SIGKILL"),
    "best_checkpoint_hides": ("diverged learning-rate", "made them equal again, which hid it"),
    "first_step_log": ("desynced collective-mismatch", "Only rank 0 calls this all_reduce"),
    "cast_after_wrap": ("diverged detached", "at optimizer step 5"),
    "nan_spreads": ("diverged not-finite", "at optimizer step 8. Rank 1's own gradient was the first"),
    "no_initial_broadcast": ("diverged unequal-start", "their first weights were not equal"),
    "target_copied_before_wrap": ("ok copy-differs", "`target`, a copy of a trained network"),
    "normaliser_drift": ("ok state-drifts", "`mean` of `policy`"),
    "gather_without_gradient": ("ok no-gradient", "Linear #2 is wrapped in DDP"),
    "env_worker_dies": ("crashed child-failed", "rank 1 died of RuntimeError: the simulator lost its scene"),
    "checkpointed_twice": ("crashed ready-twice", "`block.bias` of Scorer"),
}


@pytest.mark.parametrize("name", [cold(name) if name in COLD else name for name in SCRIPTS])
def test_a_faulty_script(name, case):
    assert_found(case(name), *SCRIPTS[name], CASES / f"{name}.py")


@pytest.mark.parametrize("name", [acceptance(name) if name in COLD else name for name in SCRIPTS])
def test_a_fixed_script(name, case):
    assert_silent(case(name, "fixed"))


@pytest.mark.parametrize("args", [[], ["fixed"]])
def test_a_compiled_step_gets_no_invented_cause_and_no_warning(args, case):
    job = case("compiled_step_skipped", *args)
    assert [(it.kind, it.cause in ("", "skipped-step")) for it in job.findings] == [("diverged", True)] * (not args)
    assert not any("Warning" in output.stderr for output in job.outputs.values())


@pytest.mark.parametrize(
    ("name", "lines", "kinds"),
    [
        ("listener_thread", {"finished 0 4.0", "finished 1 4.0"}, []),
        acceptance("caught_trial", {"gave up on 10", "finished 0.1"}, ["survived"]),
        acceptance("late_rank", {"finished 1"}, []),
    ],
)
def test_a_healthy_script_reaches_its_end(name, lines, kinds, case):
    job = case(name)
    assert (job.verdict, [finding.kind for finding in job.findings], job.stops) == ("ok", kinds, ())
    assert lines <= {line for output in (job.main, *job.outputs.values()) for line in output.stdout.splitlines()}


def test_a_slow_rank_earns_only_a_notice(capsys, case):
    assert_silent(case("slow_rank"))
    assert "Rank 0 waits for rank 1 in gradient bucket 1 of Linear. Rank 1 was last seen at" in capsys.readouterr().err


STARTS = {
    "absent": (None, "desynced rendezvous", "rank 2 ended without calling it"),
    "elsewhere": (None, "desynced rendezvous", "another meeting point"),
    "twins": (None, "desynced rendezvous", "claim the ranks 0, 0 and 0"),
    "port": (None, "crashed port-in-use", "already in use"),
    "lambda": (None, "crashed not-picklable", "cannot be pickled"),
    "guarded": (None, "crashed not-picklable", "`under_the_guard` cannot be pickled and found again"),
    "torchrun": (3, "desynced collective-mismatch", "ranks 0 and 2 are in barrier; rank 1 is in all_reduce"),
}


@pytest.mark.cold
@pytest.mark.parametrize("name", STARTS)
def test_a_faulty_start(name):
    nproc, *expected = STARTS[name]
    assert_found(run(PROGRAMS / "starts.py", [name], nproc=nproc, expect=ANY), *expected, PROGRAMS / "starts.py")


@pytest.mark.cold
@pytest.mark.parametrize("nproc", [None, 2])
def test_a_fixed_start(nproc):
    assert_silent(job := run(PROGRAMS / "starts.py", ["fixed"], nproc=nproc))
    if nproc:
        assert [output.stdout.splitlines()[-1] for output in job.outputs.values()] == ["rank 0", "rank 1"]


WORKERS = {
    "uneven_batches": (
        3,
        "desynced left-early",
        "Rank 2 has left, but ranks 0 and 1 wait in gradient bucket 1 of Actor",
    ),
    "leaves_and_lingers": (2, "desynced left-early", "Rank 1 has left, but rank 0 waits in all_reduce"),
    "exits_without_a_word": (2, "desynced left-early", "Rank 1 has left"),
    "exits_without_unwinding": (2, "desynced left-early", "Rank 1 has left"),
    "logs_on_rank_0": (
        4,
        "desynced collective-mismatch",
        "rank 0 is in all_reduce; ranks 1, 2 and 3 are in DDP's bucket rebuild",
    ),
    "gathers_ragged_returns": (3, "desynced collective-mismatch", "rank 2 is in all_gather (5 × float32)"),
    "broadcasts_from_itself": (2, "desynced collective-mismatch", "rank 1 is in broadcast (root 1)"),
    "reduces_in_two_ways": (4, "desynced collective-mismatch", "rank 3 is in all_reduce (MAX)"),
    "after_the_ring_has_wrapped": (2, "desynced collective-mismatch", "Collective 2501 differs"),
    "in_one_subgroup": (
        4,
        "desynced collective-mismatch",
        "(ranks 2 and 3) differs: rank 2 is in barrier; rank 3 is in all_gather_object",
    ),
    "group_made_by_members_only": (3, "desynced group-mismatch", "members or not"),
    "group_made_by_one_rank": (2, "desynced deadlock", "rank 0 waits for rank 1 in new_group([0, 1])"),
    "a_group_for_each_model": (2, "desynced deadlock", "rank 1 waits for rank 0 in gradient bucket 1 of Critic"),
    "both_receive_first": (2, "desynced deadlock", "rank 0 waits for rank 1 in recv from rank 1"),
    "barrier_in_finally": (2, "desynced collective-mismatch", "while handling KeyError: 'reward'"),
    "models_in_another_order": (
        3,
        "desynced collective-mismatch",
        "bucket 1 of Actor; rank 1 is in gradient bucket 1 of Critic",
    ),
    "skips_a_head": (
        2,
        "desynced collective-mismatch",
        "On rank 1 the last backward gave no gradient to 1.weight and 1.bias",
    ),
    "forgets_to_wrap_the_critic": (
        3,
        "diverged unwrapped",
        "Critic diverged at optimizer step 1. Likely cause: the model is not wrapped in DDP",
    ),
    "learns_a_temperature_alone": (2, "diverged unwrapped", "a parameter of shape (1,)"),
    "learns_a_temperature_with_one_equal_step": (2, "diverged unwrapped", "diverged at optimizer step 2"),
    "never_leaves_no_sync": (2, "diverged no_sync", "ran under no_sync"),
    "two_forwards_then_two_backwards": (2, "diverged unprepared", "call backward once"),
    "steps_before_the_bucket_is_full": (2, "diverged incomplete", "did not reach every parameter"),
    "schedules_on_rank_0": (
        2,
        "diverged learning-rate",
        "at optimizer step 501. Likely cause: the ranks have different learning",
    ),
    "resumes_on_rank_0": (
        4,
        "diverged changed-outside",
        "just before optimizer step 3. Likely cause: its weights were changed outside",
    ),
    "skips_a_step_on_its_own": (3, "diverged skipped-step", "ranks 0 and 1 took 6; rank 2 took 5"),
    "each_skips_another_step": (
        2,
        "diverged skipped-step",
        "at optimizer step 3. Likely cause: the ranks did not skip the same",
    ),
    "updates_by_hand_past_the_wrapper": (2, "diverged bypass", "Parameters that differ: weight and bias"),
    "hidden_by_join": (3, "diverged after-averaging", "Leaving join() then overwrote the weights"),
    "a_join_for_each_model": (2, "diverged", "threw away training of Actor"),
    "mirrored_inside_join": (2, "diverged bypass", "overwrote the weights, which hid it"),
    "same_data_behind_dropout": (3, "ok identical-data", "identical data"),
    "a_critic_of_its_own": (2, "ok not-a-replica", "different on each from the start"),
    "reads_from_the_wrapper": (2, "crashed wrapper-attribute", "no attribute `in_features`"),
    "loads_a_prefixed_checkpoint": (2, "crashed module-prefix", "puts `module.` before each"),
    "joins_a_listener_before_sending": (2, "desynced deadlock", "rank 0 waits for rank 1 in recv from rank 1"),
    "leaves_from_a_handler": (2, "desynced left-early", "Rank 1 fell out of step while handling KeyError"),
    "three_ranks_apart_as_join_ends": (3, "diverged changed-outside", "Leaving join() then overwrote"),
    "a_broadcast_hides_it_halfway": (2, "diverged bypass", "made them equal again"),
    "a_load_hides_an_unwrapped_critic": (2, "diverged unwrapped", "made them equal again"),
    "converts_after_wrapping": (2, "diverged detached", "were not averaged"),
    "sets_gradients_itself": (2, "diverged no-backward", "torch.autograd.grad"),
    "averages_by_hand_at_its_own_rate": (2, "diverged learning-rate", "at optimizer step 1"),
    "skips_a_step_under_a_schedule": (2, "diverged skipped-step", "at optimizer step 3"),
    "a_load_hides_it_in_a_long_run": (2, "diverged learning-rate", "made them equal again"),
    "skips_one_of_two_optimizers": (2, "diverged skipped-step", "at optimizer step 5"),
    "one_of_twelve_logs": (12, "desynced collective-mismatch", "ranks 0 to 6 and 8 to 11 are in barrier; rank 7 is in"),
}


RL_WORKERS = {
    "nan_deep_in_an_embedding": (3, "diverged not-finite", "at optimizer step 601. Rank 2's own gradient"),
    "nan_in_updates_by_hand": (
        2,
        "diverged not-finite",
        "Rank 1's own gradient was the first to be NaN or infinite, in backward pass 6",
    ),
    "keeps_moments_in_a_dict": (2, "ok state-drifts", "of `stats`"),
    "one_of_two_simulators_gives_up": (2, "crashed child-failed", "of rank 1 died of ZeroDivisionError"),
    "adam_without_epsilon": (2, "diverged not-finite", "step 21. The gradients that backward had given were finite"),
    "nan_then_a_distribution_refuses": (2, "crashed diverged not-finite", "step 3. Rank 0's own gradient"),
    "sums_one_flat_gradient_over_its_own_weights": (3, "diverged unequal-start", "from the start"),
    "adds_a_head_after_wrapping": (2, "diverged added-late", "1.weight and 1.bias in Sequential"),
    "unfreezes_after_wrapping": (2, "diverged added-late", "0.weight and 0.bias in Sequential"),
    "adds_a_head_that_nothing_trains": (2, "ok added-late", "after wrapping: 1.weight and 1.bias"),
    "an_agent_builds_its_own_copy": (3, "ok copy-differs", "`agent.slow`, a copy"),
    "refreshes_the_target_by_its_own_episodes": (2, "ok copy-differs", "at the same optimizer steps"),
    "freezes_a_copy_before_wrapping": (2, "ok copy-differs", "It was copied before DDP's constructor"),
    "distils_its_own_random_network": (2, "ok copy-differs", "`target`, a network that no optimizer trains"),
    "keeps_moments_in_numpy": (2, "ok state-drifts", "`mean` and `var` of `moments`"),
    "normalises_in_a_gymnasium_wrapper": (2, "ok state-drifts", "of `envs.envs[0].obs_rms`"),
    "updates_a_buffer_that_ddp_broadcasts": (3, "ok buffer-overwritten", "ranks 1 and 2 had written to `0.mu`"),
    "keeps_its_own_epsilon_in_a_buffer": (2, "ok buffer-overwritten", "rank 1 had written to `epsilon`"),
    "detaches_the_critic": (2, "ok no-gradient", "Critic is wrapped"),
    "forgets_set_epoch": (2, "ok repeated-order", "set_epoch"),
    "makes_the_same_sampler_for_each_epoch": (2, "ok repeated-order", "set_epoch"),
    "a_simulator_is_killed": (2, "crashed child-failed", "of rank 0 was killed by SIGKILL, and rank 0 waits at"),
    "a_simulator_hangs_up": (2, "crashed child-failed", "of rank 0 died of KeyError: 'sky'"),
    "uses_a_layer_outside_forward": (2, "crashed ready-twice", "`1.bias` of Sequential"),
    "checkpoints_with_unused_parameters": (2, "crashed ready-twice", "`1.bias` of Sequential"),
    "sizes_a_head_by_its_own_environment": (2, "crashed models-differ", "`1.weight` is (2, 4) float32 on rank 0, but"),
    "one_rank_has_another_layer": (3, "crashed models-differ", "on rank 0, but missing on ranks 1 and 2"),
    "sizes_a_buffer_by_its_rank": (2, "desynced collective-mismatch", "`table` is (3,) float32 on rank 0, but (4,)"),
    "loads_half_a_checkpoint": (2, "crashed file-being-written", "weights.pt, which had just been written to"),
    "reads_settings_that_are_not_flushed": (2, "crashed file-being-written", "settings.json"),
    "reads_before_the_file_exists": (2, "crashed exception", "If another rank writes this file"),
}


LONG = ("nan_deep_in_an_embedding", "a_load_hides_it_in_a_long_run", "one_of_two_simulators_gives_up")


@pytest.mark.parametrize("name", [acceptance(name) if name in LONG else name for name in WORKERS | RL_WORKERS])
def test_a_faulty_worker_and_its_fixed_twin(name):
    size, *expected = (WORKERS | RL_WORKERS)[name]
    path = PROGRAMS / ("faults.py" if name in WORKERS else "rl_faults.py")
    job = launch(f"{path}:{name}", size, [False], backend="gloo", expect=ANY, timeout=60)
    assert_found(job, *expected, path, within=functions_in(path)[name])
    assert_silent(launch(f"{path}:{name}", size, [True], backend="gloo"))


HEALTHY = [f"{file}:{name}" for file in ("healthy.py", "rl_healthy.py") for name in functions_in(PROGRAMS / file)]


@pytest.mark.parametrize("name", [name for name in HEALTHY if ":_" not in name])
def test_a_healthy_worker(name):
    assert_silent(launch(f"{PROGRAMS}/{name}", 4 if "subgroups" in name else 3, backend="gloo"))
