"""The diagnosis as pure functions, on generated traces."""

import dataclasses
import itertools
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from course_lib.diagnosis.desync import find_desync, worlds
from course_lib.diagnosis.outcome import Evidence, diagnose
from course_lib.display.plots import timeline_figure
from course_lib.display.text import timeline_text
from course_lib.trace import (
    Call,
    Error,
    Exited,
    Frame,
    Network,
    Point,
    Raised,
    Rank,
    Signalled,
    Trace,
    Wait,
    decode,
    encode,
)

quick = settings(derandomize=True, database=None, deadline=None, max_examples=200)
LAUNCHER = 1000
KINDS = [
    {"op": "barrier"},
    {"op": "all_reduce", "size": 1, "dtype": "Float", "options": "SUM"},
    {"op": "all_reduce", "size": 1, "dtype": "Float", "options": "MAX"},
    {"op": "all_reduce", "size": 1, "dtype": "Long", "options": "SUM"},
    {"op": "all_reduce", "size": 10, "dtype": "Float", "options": "SUM"},
    {"op": "all_reduce", "size": 10, "dtype": "Float", "origin": "bucket", "network": "policy", "bucket": 1},
    {"op": "all_reduce", "size": 10, "dtype": "Float", "origin": "bucket", "network": "value", "bucket": 1},
    {"op": "broadcast", "size": 10, "dtype": "Float", "origin": "buffers", "network": "policy"},
]


@st.composite
def programs(draw):
    """Return groups by name, and a correct program: the calls of all groups, in an order in which they can run."""
    size = draw(st.integers(2, 5))
    subgroups = draw(st.lists(st.sets(st.integers(0, size - 1), min_size=2).map(sorted), max_size=3))
    groups = {str(name): members for name, members in enumerate([list(range(size)), *subgroups])}
    steps = draw(st.lists(st.tuples(st.sampled_from(list(groups)), st.sampled_from(KINDS)), min_size=1, max_size=25))
    numbers = {name: itertools.count(1) for name in groups}
    return groups, [Call(name, next(numbers[name]), time=t, **kind) for t, (name, kind) in enumerate(steps)]


def trace_of(rank, groups, program, ring=100, waiting=False, **facts):
    """The trace of a rank that has run its part of `program`. Each rank has other line numbers."""
    calls = [
        dataclasses.replace(call, site=[("train.py", 100 * rank + call.time)])
        for call in program
        if rank in groups[call.group]
    ]
    if waiting and calls:
        calls[-1] = dataclasses.replace(calls[-1], done=False)
    return Trace(
        rank,
        len(groups["0"]),
        pid=rank,
        groups={name: members for name, members in groups.items() if rank in members},
        calls=calls[-ring:],
        progress={call.group: call.number for call in calls},
        stalled=waiting,
        held=waiting,
        blocked=waiting,
        **facts,
    )


def judge(traces, status=None, **facts):
    events = [Rank(trace.pid, 0, trace.rank, LAUNCHER) for trace in traces]
    events += [Exited(LAUNCHER, 1, status)] if status is not None else []
    return diagnose(Evidence(events, traces, [LAUNCHER], **facts))


@quick
@given(programs(), st.data())
def test_a_correct_program_is_never_desynced_however_unevenly_it_is_seen(program, data):
    groups, calls = program
    world = {}
    for rank in groups["0"]:  # each at a moment of its own, waiting or not, with a ring of its own
        seen, ring = data.draw(st.integers(0, len(calls))), data.draw(st.integers(1, 30))
        state = "left" if seen == len(calls) else "running"
        world[rank] = trace_of(rank, groups, calls[:seen], ring, data.draw(st.booleans()), state=state)
    assert find_desync(world) is None
    found = judge([trace_of(rank, groups, calls, state="left") for rank in groups["0"]], status=0)
    assert (found.verdict, found.findings) == ("ok", ())


@quick
@given(programs(), st.data())
def test_a_planted_mismatch_is_named_even_after_the_ring_has_wrapped(program, data):
    groups, calls = program
    right = data.draw(st.sampled_from(calls))
    culprit = data.draw(st.sampled_from(groups[right.group]))
    others = [Call(right.group, right.number, time=right.time, **kind) for kind in KINDS]
    wrong = data.draw(st.sampled_from([call for call in others if call != right]))
    # From there on the culprit is lost, and its next call on that group differs too.
    more = [Call(right.group, right.number + 1, "gather", time=right.time + 1)]
    traces = [
        trace_of(rank, groups, [*calls[: right.time], wrong, *more], ring=data.draw(st.integers(2, 30)))
        if rank == culprit
        else trace_of(rank, groups, calls, ring=len(calls) - right.time)
        for rank in groups["0"]
    ]
    found = judge(traces)
    assert found.verdict == "desynced"
    assert found.findings[0].message.startswith(f"Collective {right.number} ")
    assert {(place.rank, place.line) for place in found.findings[0].locations} == {
        (rank, 100 * rank + right.time) for rank in groups[right.group]
    }
    assert timeline_text(found.timeline).splitlines()[-1].startswith(f"-> #{right.number} ")


@quick
@given(programs(), st.data())
def test_a_rank_that_leaves_is_named_and_one_that_is_slow_is_not(program, data):
    groups, calls = program
    missed = data.draw(st.sampled_from(calls))
    culprit = data.draw(st.sampled_from(groups[missed.group]))
    others = [
        trace_of(rank, groups, calls[: missed.time + 1], waiting=rank in groups[missed.group])
        for rank in groups["0"]
        if rank != culprit
    ]
    left = judge([*others, trace_of(culprit, groups, calls[: missed.time], state="left")])
    assert left.verdict == "desynced" and left.findings[0].message.startswith(f"Rank {culprit} has left")
    slow = judge([*others, trace_of(culprit, groups, calls[: missed.time])], timed_out_after=9)
    assert slow.verdict == "timed-out" and f"for rank {culprit} in" in slow.findings[0].message


@pytest.mark.parametrize("size", [2, 3, 5])
def test_a_ring_of_waits_is_a_deadlock_unless_one_rank_is_not_blocked(size):
    groups = {"0": list(range(size))} | {str(1 + rank): sorted([rank, (rank + 1) % size]) for rank in range(size)}
    world = {rank: trace_of(rank, groups, [Call(str(1 + rank), 1, "barrier")], waiting=True) for rank in range(size)}
    assert (find_desync(world).kind, set(find_desync(world).calls)) == ("deadlock", set(range(size)))
    assert find_desync(world | {1: dataclasses.replace(world[1], blocked=False)}) is None


def replica(rank, size, steps, apart):
    """A rank whose weights are its own after the steps in `apart`."""

    def weights(step):
        return 4 * step + (step in apart)

    points = [Point(0, step, weights(step - 1), weights(step)) for step in range(1, steps + 1)]
    network = Network("n", "Policy", "0", ["weight"], [0.0], [weights(steps)], steps=steps, points=points)
    return Trace(rank, size, "left", rank, groups={"0": range(size)}, networks=[network])


@quick
@given(st.integers(2, 4), st.integers(1, 40), st.data())
def test_a_planted_divergence_is_dated(size, steps, data):
    culprit, onset = data.draw(st.integers(0, size - 1)), data.draw(st.integers(1, steps))

    def traces(apart):
        return [replica(rank, size, steps, apart if rank == culprit else ()) for rank in range(size)]

    found = judge(traces(range(onset, steps + 1)), status=0)
    assert found.verdict == "diverged"
    assert f"Policy diverged at optimizer step {onset}." in found.findings[0].message
    assert judge(traces(()), status=0).findings == ()
    assert judge(traces(range(onset, steps)), status=0).findings == ()  # averaged again at the end


@quick
@given(st.lists(st.lists(st.integers(0, 5), min_size=3, max_size=3), min_size=1, max_size=3), st.data())
def test_with_uneven_steps_in_join_only_a_planted_divergence_is_found(segments, data):
    """Each segment gives the steps of three ranks. Join ends with the weights of a rank that took the most."""
    segment = data.draw(st.integers(0, len(segments) - 1))
    culprit = data.draw(st.integers(0, 2))
    steps = segments[segment]
    shared = min(steps[culprit], max(count for rank, count in enumerate(steps) if rank != culprit))
    # From a step, or from just before a step or the end of Join, the culprit's weights are its own.
    onset, before = data.draw(st.integers(0, shared)), data.draw(st.booleans())

    def network(rank, planted):
        points = []
        for index, counts in enumerate(segments):
            own = planted and (rank, index) == (culprit, segment)

            def weights(step, is_before, own=own, index=index):
                apart = own and (step > onset or (step == onset and (is_before or (step > 0 and not before))))
                return 100 * index + step + 50 * apart

            last = counts[rank]
            points += [Point(index, it, weights(it - 1, True), weights(it, False), 0.1) for it in range(1, last + 1)]
            points.append(Point(index, last + 1, weights(last, True), None, overwritten=own or last < max(counts)))
        steps = sum(counts[rank] for counts in segments)
        return Network("n", "Policy", "0", ["w"], [0.0], [1.0], steps=steps, joins=len(segments), points=points)

    def found(planted):
        groups = {"0": range(3)}
        return judge(
            [Trace(r, 3, "left", r, groups=groups, networks=[network(r, planted)]) for r in range(3)], status=0
        )

    assert found(False).findings == ()
    assert found(True).verdict == "diverged"
    assert found(True).findings[0].cause != "learning-rate"


@quick
@given(st.integers(2, 5), st.data())
def test_a_ring_of_receives_is_a_deadlock_only_if_no_thread_can_send(size, data):
    """A rank's own thread waits, or another does while it works, or it waits while another works."""
    states = data.draw(st.lists(st.sampled_from(["blocked", "aside", "held"]), min_size=size, max_size=size))
    world = {}
    for rank, state in enumerate(states):
        wait = Wait(f"to {rank}", 1, [(rank + 1) % size, rank], "recv", aside=state == "aside")
        stall = {"stalled": True, "held": state != "aside", "blocked": state == "blocked"}
        world[rank] = Trace(rank, size, pid=rank, waits=[wait], progress={wait.channel: 1}, **stall)
    assert (find_desync(world) is not None) == (set(states) == {"blocked"})
    left = find_desync(world | {1: Trace(1, size, "left")})
    assert (left is not None) == (states[0] != "aside")


@quick
@given(st.integers(2, 5), st.data(), st.integers(0, 1000))
def test_under_any_tree_of_launchers_the_rank_that_failed_first_is_named(size, data, seed):
    """Ranks are started by launchers or by each other. Peers complain or are stopped, and are heard in any order."""
    launchers = [LAUNCHER + depth for depth in range(data.draw(st.integers(1, 3)))]
    culprit, generator = data.draw(st.integers(0, size - 1)), random.Random(seed)
    echo = Error("RuntimeError", message="[gloo/transport/tcp/pair.cc:553] Connection closed by peer")
    events = []
    for rank in range(size):
        pid, when = 1 + rank, generator.uniform(1, 2)
        parent = data.draw(st.sampled_from([*launchers, *range(1, pid)]))
        events.append(Rank(pid, 0, rank, parent))
        if rank == culprit:
            own = Error("ConnectionResetError", message="Connection reset by peer")
            events.append(
                data.draw(st.sampled_from([Raised(pid, when, own), Exited(pid, when, -9), Exited(pid, when, 3)]))
            )
        elif data.draw(st.booleans()):
            events += [Raised(pid, when, echo), Exited(pid, when + 0.1, 1, noticed=True)]
        else:
            events += [Signalled(pid, when, 15, parent), Exited(pid, when + 0.1, -15, noticed=True)]
    for pid in launchers:
        relayed = [Raised(pid, generator.uniform(1, 3), Error("ChildFailedError")), Exited(pid, 4, 1)]
        events += data.draw(st.sampled_from([relayed, relayed[1:], [Exited(pid, 4, 0)]]))
    found = diagnose(Evidence(events, [], [LAUNCHER]))
    assert found.verdict == "crashed"
    assert [finding.message.split()[:2] for finding in found.findings] == [["Rank", str(culprit)]]


@quick
@given(programs())
def test_a_trace_is_read_as_it_was_written(program):
    trace = trace_of(0, *program, waiting=True, networks=replica(0, 2, 3, ()).networks)
    assert encode(decode(Trace, json.loads(encode(trace)))) == encode(trace)


def test_many_ranks_that_agree_share_a_lane():
    groups, first = {"0": list(range(12))}, Call("0", 1, "barrier")
    found = judge([trace_of(r, groups, [first, Call("0", 2, "gather" if r == 7 else "scatter")]) for r in range(12)])
    assert found.findings[0].message.endswith("Rank 7 is the odd one out.")
    lines = timeline_text(found.timeline).splitlines()
    assert lines[0].split() == ["ranks", "0", "to", "6", "and", "8", "to", "11", "|", "rank", "7"]
    assert len(timeline_figure(found.timeline).axes[0].get_yticklabels()) == 2
    each = judge([trace_of(r, groups, [first, Call("0", 2, "gather", size=r, dtype="Long")]) for r in range(12)])
    assert max(map(len, timeline_text(each.timeline).splitlines())) <= 120


def test_where_a_framework_owns_the_loop_the_first_frames_that_differ_are_named():
    shared = [Frame("train.py", 9, "<module>", False), Frame("/lib/trainer.py", 5, "fit", True)]
    traces = []
    for rank, (op, function) in enumerate([("barrier", "end_epoch"), ("broadcast", "advance")]):
        stack = [*shared, Frame("/lib/loop.py", 20 + rank, "run", True), Frame("/lib/loop.py", 70, function, True)]
        traces.append(trace_of(rank, {"0": [0, 1]}, [Call("0", 1, op, stack="s")], stacks={"s": stack}))
    expected = "rank 0 is in run (loop.py:20) > end_epoch; rank 1 is in run (loop.py:21) > advance."
    assert judge(traces).findings[0].message.endswith(expected)


def test_ok_says_what_was_not_seen():
    seen = [Trace(0, 3, "left", blind_spots={"gradients": "no hook"}), Trace(1, 3, "running", pid=1)]
    found = judge(seen, status=0)
    assert found.verdict == "ok"
    assert [finding.message.removeprefix("The probe did not see ") for finding in found.findings] == [
        "rank 2, from which there is no record.",
        "the end of rank 1.",
        "gradients (no hook).",
    ]


def test_groups_that_follow_each_other_or_run_side_by_side_are_kept_apart():
    starts = [("a", 0), ("b", 1), ("a", 1), ("a", 1), ("b", 0), ("a", 0)]
    traces = [Trace(rank, 2, pid=time, rendezvous=point, started=time) for time, (point, rank) in enumerate(starts)]
    assert [[trace.pid for trace in world.values()] for world in worlds(traces)] == [[0, 2], [4, 1], [5, 3]]


def test_the_figure_has_a_lane_for_each_rank_and_marks_the_disagreement():
    groups, first = {"0": [0, 1, 2]}, Call("0", 1, "barrier")
    traces = [trace_of(rank, groups, [first, Call("0", 2, "gather" if rank else "scatter")]) for rank in range(3)]
    (axes,) = timeline_figure(judge(traces).timeline).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["rank 0", "rank 1", "rank 2"]
    bold = [text.get_text() for text in axes.texts if text.get_weight() == "bold"]
    assert bold == ["scatter", "gather", "gather", "first disagreement ▼"]


@pytest.mark.parametrize("lines", [(8, 8), (8, 12)])
def test_an_extra_call_is_suggested_only_when_the_ranks_are_on_different_lines(lines):
    groups = {"0": [0, 1]}
    traces = []
    for rank, line in enumerate(lines):
        call = Call("0", 1, "all_gather", size=2 + rank, dtype="Float", done=False, site=[("train.py", line)])
        traces.append(dataclasses.replace(trace_of(rank, groups, [call], waiting=True), calls=[call]))
    [finding] = judge(traces).findings
    assert "add zeros to make the tensors equally long" in finding.fix
    assert ("extra call" in finding.fix) == (lines[0] != lines[1])
