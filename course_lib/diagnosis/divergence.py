"""Finds replicas that came apart or stopped being finite, and ranks that all learn from the same data."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from course_lib.diagnosis import wording
from course_lib.diagnosis.desync import World
from course_lib.diagnosis.findings import Cause, Finding, locate
from course_lib.trace import Network, Point

Replicas = Mapping[int, Network]  # one network, by rank
Moment = Mapping[int, Point]  # one step, by rank

_ROUNDING = 1e-4  # a gap below this share of the distance trained is rounding, as from adding in another order
_HIDDEN = " Loading or copying weights later made them equal again, which hid it."
_CAUSES: dict[Cause, tuple[str, str, str]] = {  # what happened, the fix and the lesson
    "": (
        "",
        "The records do not show why. Compare the ranks' weights, gradients and optimizer states after each step.",
        "07_debugging_desyncs",
    ),
    "bypass": (
        "the loss did not come from a call to the DDP wrapper, so the gradients were not averaged",
        "Find the forward pass that computes this loss. It must call the DDP wrapper, and not the plain model.",
        "04_two_network_ppo",
    ),
    "unprepared": (
        "backward ran twice after one forward through the DDP wrapper, and the second was not averaged",
        "DDP averages only the first backward after a forward through the wrapper. Call backward on each loss before "
        "you compute the next, or add the losses up and call backward once. The loss that trains a network "
        "must come from its wrapper.",
        "04_two_network_ppo",
    ),
    "incomplete": (
        "the backward before the step did not reach every parameter of the wrapper, so a bucket was not yet averaged",
        "Use every output in one loss, give each network its own wrapper, or pass find_unused_parameters=True.",
        "04_two_network_ppo",
    ),
    "no_sync": (
        "the last forward before the step ran under no_sync, so the gradients were not averaged",
        "Run the last forward and backward before each optimizer step outside no_sync().",
        "03_ddp_from_scratch",
    ),
    "detached": (
        "the gradients were not averaged, because converting the model after wrapping it has detached DDP's hooks",
        "Do not convert a wrapped model to another dtype or device, even if you convert it back. Convert it before "
        "wrapping, or convert a copy, or use torch.autocast.",
        "03_ddp_from_scratch",
    ),
    "no-backward": (
        "the step used gradients that no backward had given to the parameters, so they were not averaged",
        "DDP averages only in backward(). If you use torch.autograd.grad or set `.grad` yourself, all_reduce it.",
        "03_ddp_from_scratch",
    ),
    "comm-hook": (
        "",
        "A communication hook has replaced DDP's averaging. Check that it returns the same on every rank.",
        "03_ddp_from_scratch",
    ),
    "unwrapped": (
        "the model is not wrapped in DDP, and nothing else averages its gradients",
        "Wrap this model in DDP, or put it inside a model that is wrapped. Then compute the loss through the wrapper.",
        "03_ddp_from_scratch",
    ),
    "added-late": (
        "that part was put into the model, or unfrozen, after wrapping, so DDP neither broadcast it nor averages it",
        "Finish the model before you wrap it, or wrap it again after the change.",
        "03_ddp_from_scratch",
    ),
    "unequal-start": (
        "the ranks average their gradients, but their first weights were not equal",
        "Broadcast rank 0's weights before the first step, as DDP's constructor does.",
        "03_ddp_from_scratch",
    ),
    "changed-outside": (
        "its weights were changed outside the optimizer, and differently on each rank",
        "Load checkpoints, add noise and copy weights in the same way on every rank, or broadcast afterwards.",
        "03_ddp_from_scratch",
    ),
    "learning-rate": (
        "the ranks have different learning rates",
        "Set the learning rate on every rank, and compute it only from values that all ranks share.",
        "05_beyond_gradients",
    ),
    "join": (
        "Join copies the weights when it ends, but not the optimizer's state",
        "Broadcast the optimizer's state too, or give every rank the same number of steps.",
        "09_many_models",
    ),
    "skipped-step": (
        "the ranks did not skip the same optimizer steps ({steps})",
        "Decide whether to step from the averaged gradient or by an all_reduce, never from one rank's own loss.",
        "07_debugging_desyncs",
    ),
    "after-averaging": (
        "the gradients were averaged, but then changed by something that only one rank knows, or the optimizers differ",
        "Between backward and step, use only values that all ranks share. Build and load the optimizer alike on all.",
        "07_debugging_desyncs",
    ),
}


@dataclass(frozen=True)
class _Stretch:
    """Steps over which replicas are apart."""

    first: Moment
    last_equal: int | None  # the step at which they were last seen equal
    length: int
    habitual: bool  # no longer than an earlier one that was mended, as in local SGD
    trained_apart: bool  # a step began with different weights
    mended_to: int | None = None  # the fingerprint that all had afterwards; None if it lasts to its segment's end

    @property
    def point(self) -> Point:
        return next(iter(self.first.values()))


def find_divergence(world: World, so_far: int | None = None) -> list[Finding]:
    """Return a finding for each network that ended apart; with `so_far`, that has been apart for so many steps."""
    findings: list[Finding] = []
    for replicas in replicas_in(world, fewest=1):
        network = next(iter(replicas.values()))
        name = wording.network_name(world[next(iter(replicas))], network.key)
        not_finite = _not_finite(replicas, name)
        if len(replicas) == 1 or (not_finite and not _apart_while_finite(replicas)):
            findings += filter(None, [not_finite])
        elif are_meant_to_agree(replicas):
            findings += filter(None, [_came_apart(world, replicas, name, so_far), not_finite])
        elif not_finite:
            findings.append(not_finite)
        elif so_far is None and _differing(world, replicas):
            findings.append(
                Finding(
                    "not-a-replica",
                    f"{name[0].upper()}{name[1:]} is trained on {wording.ranks(replicas)}, but is in no DDP wrapper "
                    "and was different on each from the start.",
                    sum((locate(rank, it.site) for rank, it in replicas.items()), ()),
                    "If the ranks should share it, wrap it in DDP. If each should have its own, nothing is wrong.",
                    "04_two_network_ppo",
                )
            )
    return findings


def find_identical_data(world: World) -> list[Finding]:
    trained = replicas_in(world)
    # A single number, such as SAC's temperature, rightly has the same gradient everywhere if its loss is all-reduced.
    larger = [replicas for replicas in trained if sum(next(iter(replicas.values())).sizes) > 1]
    for replicas in larger or trained:
        gradients = [dict(network.gradients) for network in replicas.values()]
        passes = sorted(set(gradients[0]).intersection(*gradients))
        samples = [[mine[number] for number in passes] for mine in gradients]
        same_gradients = sum(sample != 0 and math.isfinite(sample) for sample in samples[0]) > 1 and _all_equal(samples)
        inputs = [network.inputs for network in replicas.values()]
        if same_gradients or (len(set(inputs[0])) > 2 and _all_equal(inputs)):
            name = wording.network_name(world[next(iter(replicas))], next(iter(replicas.values())).key)
            return [
                Finding(
                    "identical-data",
                    f"{wording.ranks(replicas).capitalize()} train {name} on identical data, "
                    "so the extra ranks add nothing.",
                    sum((locate(rank, it.backward_site or it.site) for rank, it in replicas.items()), ()),
                    "Give each rank its own seeds, for the environments and for the actions. "
                    "If you train on a data set, give each rank its own part of it.",
                    "04_two_network_ppo",
                )
            ]
    return []


def replicas_in(world: World, fewest: int = 2) -> list[Replicas]:
    found: defaultdict[object, dict[int, Network]] = defaultdict(dict)
    for rank, trace in world.items():
        for network in trace.networks:
            found[network.key, tuple(trace.groups.get(network.group or "", ()))][rank] = network
    return [replicas for replicas in found.values() if len(replicas) >= fewest]


def are_meant_to_agree(replicas: Replicas) -> bool:
    network = next(iter(replicas.values()))
    is_wrapped = network.group is not None or network.joined is not None
    return is_wrapped or _all_equal(it.initial for it in replicas.values()) or _share_gradients(replicas)


def _share_gradients(replicas: Replicas) -> bool:
    steps = [values for values in zip(*(it.stepped_gradients for it in replicas.values())) if any(values)]  # noqa: B905
    return bool(steps) and all(math.isclose(min(values), max(values), rel_tol=_ROUNDING) for values in steps)


def _not_finite(replicas: Replicas, name: str) -> Finding | None:
    onsets = {rank: network.not_finite for rank, network in replicas.items() if network.not_finite}
    if not onsets:
        return None
    step = min((it.step for it in onsets.values() if it.step), default=None)
    first = {rank: it for rank, it in onsets.items() if it.step == step}
    earliest = min((it.gradient for it in first.values() if it.gradient is not None), default=None)
    sources = [rank for rank, it in first.items() if it.gradient == earliest]
    message = f"The weights of {name} became NaN or infinite" + f" at optimizer step {step}" * bool(step)
    message += "." if len(onsets) == len(replicas) else f", on {wording.ranks(onsets)}."
    fix = "Look for what changes the gradients between backward and step, and at the learning rate and Adam's `eps`."
    if earliest is not None:
        whose = f"Rank {sources[0]}'s own gradient was" if len(sources) == 1 else ""
        whose = whose or f"The gradients of {wording.ranks(sources)} were"
        message += (
            f" {whose} the first to be NaN or infinite, in {'that step' if step else f'backward pass {earliest + 1}'}."
        )
        fix = (
            "Look at that step's data and loss: a division by a standard deviation of 0, the mean of an empty "
            "selection, log(0), or a NaN from the environment. Averaging spreads one rank's NaN to all. To stop at it, "
            "pass error_if_nonfinite=True to clip_grad_norm_."
        )
    elif all(it.saw_backward for it in first.values()):
        message += " The gradients that backward had given were finite."
    else:
        fix = "Check the weights with torch.isfinite after each line that loads or changes them."
    message += f" Affected parameters: {wording.listed(first[sources[0]].parameters, most=4)}."
    sites = {
        rank: [*replicas[rank].backward_site[:1], *first[rank].site[:1]] or replicas[rank].site for rank in sources
    }
    locations = sum((locate(rank, site) for rank, site in sites.items()), ())
    return Finding("diverged", message, locations, fix, "07_debugging_desyncs", subject=name, cause="not-finite")


def _apart_while_finite(replicas: Replicas) -> bool:
    first = min((it.not_finite.step or math.inf for it in replicas.values() if it.not_finite), default=math.inf)
    return any(it.point.segment or it.point.step < first for it in _stretches(replicas))


def _all_equal(values: Iterable[object]) -> bool:
    return len(set(map(repr, values))) <= 1  # by repr, so that NaN on every rank counts as equal


def _came_apart(world: World, replicas: Replicas, name: str, so_far: int | None) -> Finding | None:
    stretches = _stretches(replicas)
    joins = min(network.joins for network in replicas.values())
    lasting = {stretch.point.segment: stretch for stretch in stretches if stretch.mended_to is None}
    latest = lasting.get(joins)
    if hidden := [stretch for segment, stretch in lasting.items() if segment < joins and not stretch.habitual]:
        return _explain(world, replicas, name, hidden[0], " Leaving join() then overwrote the weights, which hid it.")
    if lost := _lost_in_join(replicas, name):
        return lost
    differing = _differing(world, replicas)
    for stretch in stretches:
        if (stretch is not latest or (so_far is None and not differing)) and _was_overwritten(world, replicas, stretch):
            return replace(_explain(world, replicas, name, stretch, _HIDDEN), hidden=True)
    if so_far is None and not (stretches or differing) and _hidden_by_last_load(world, replicas):
        return _explain(world, replicas, name, None, _HIDDEN)
    if latest and latest.habitual:
        return None
    if so_far is not None:
        return _explain(world, replicas, name, latest, "") if latest and latest.length >= so_far else None
    if not differing or not any(it.passes or it.steps for it in replicas.values()):
        return None
    in_step = _all_equal(network.steps for network in replicas.values()) and next(iter(replicas.values())).steps
    if latest is None and in_step and any(network.changed_after_last_step for network in replicas.values()):
        return None  # equal to the end of training, and then one rank loaded its best checkpoint, say
    odd = wording.odd_one_out({rank: repr(network.final) for rank, network in replicas.items()})
    if len(next(iter(replicas.values())).parameters) > 1:
        odd += f" Parameters that differ: {wording.listed(differing, most=4)}."
    return _explain(world, replicas, name, latest, odd)


def _was_overwritten(world: World, replicas: Replicas, stretch: _Stretch) -> bool:
    """Return whether replicas trained apart by mistake, and were made equal again. Local SGD does so on purpose."""
    finals = {network.final_fingerprint for network in replicas.values()}
    mended_to = stretch.mended_to if stretch.mended_to is not None or len(finals) > 1 else finals.pop()
    end = stretch.point.segment, (stretch.last_equal or 0) + stretch.length
    loads = {
        rank: load.weights
        for rank, network in replicas.items()
        for load in reversed(network.loads)
        if load.segment == end[0] and stretch.point.step <= load.step <= end[1]
    }
    if (
        not stretch.trained_apart
        or mended_to is None
        or (len(loads) > 1 and not _beyond_rounding(world, replicas, loads))
    ):
        return False
    cause = _cause(world, replicas, stretch)
    wrapped = next(iter(replicas.values())).group is not None
    averaged = wrapped and all(it.unaveraged in ("", "detached", "incomplete") for it in stretch.first.values())
    if (averaged and loads) or (wrapped and cause in ("learning-rate", "skipped-step", "detached")):
        return True
    # Otherwise only if all took one rank's weights. An average, or weights from before, may be part of the method.
    had_them = [any(it.after == mended_to and it[:2] <= end for it in mine.points) for mine in replicas.values()]
    return (wrapped or bool(cause)) and any(had_them) and not all(had_them)


def _hidden_by_last_load(world: World, replicas: Replicas) -> bool:
    """For what fingerprints miss: weights beyond their reach, and steps that no optimizer takes."""
    loads = {rank: network.loads[-1] for rank, network in replicas.items() if network.loads}
    if len(loads) < 2 or not _all_equal((load.segment, load.step) for load in loads.values()):
        return False
    weights = {rank: load.weights for rank, load in loads.items()}
    took_ones = any(replicas[rank].final == mine for rank, mine in weights.items())
    return (
        took_ones
        and _all_equal(it.steps for it in replicas.values())
        and bool(_beyond_rounding(world, replicas, weights))
    )


def _lost_in_join(replicas: Replicas, name: str) -> Finding | None:
    """Join should end with the weights of a rank that took the most steps."""
    exits: defaultdict[int, dict[int, Point]] = defaultdict(dict)
    for rank, network in replicas.items():
        for point in network.points:
            if point.after is None:
                exits[point.segment][rank] = point
    for _, points in sorted(exits.items()):
        most = max(point.step for point in points.values())
        furthest = {rank: point for rank, point in points.items() if point.step == most}
        if len(points) == len(replicas) and all(point.overwritten for point in furthest.values()):
            return Finding(
                "diverged",
                f"Leaving join() threw away training of {name}: it overwrote the weights of "
                f"{wording.ranks(furthest)} with those of a rank that had taken fewer steps.",
                sum((locate(rank, point.site) for rank, point in furthest.items()), ()),
                "Put one Join([...]) around all models, not a join() around each, or stop all ranks on the same step.",
                "09_many_models",
                subject=name,
            )
    return None


def _differing(world: World, replicas: Replicas) -> list[str]:
    """Return the names of the parameters whose final values differ between ranks by more than rounding."""
    finals = {rank: network.final for rank, network in replicas.items() if network.final is not None}
    return _beyond_rounding(world, replicas, finals) if len(finals) > 1 else []


def _beyond_rounding(world: World, replicas: Replicas, finals: Mapping[int, Sequence[float]]) -> list[str]:
    network = next(iter(replicas.values()))
    if network.group is None:  # averaging by hand within subgroups leaves one model in each
        camps = [sorted(rank for rank in finals if finals[rank] == final) for final in finals.values()]
        if all(len(camp) > 1 and camp in map(sorted, world[camp[0]].groups.values()) for camp in camps):
            return []
    moved = [math.dist(final, replicas[rank].initial) for rank, final in finals.items()]
    tolerance = _ROUNDING * max(filter(math.isfinite, moved), default=0.0)
    return [
        name
        for name, values in zip(network.parameters, zip(*finals.values(), strict=True), strict=True)
        if not _all_equal(values) and not (all(map(math.isfinite, values)) and max(values) - min(values) <= tolerance)
    ]


def _stretches(replicas: Replicas) -> list[_Stretch]:
    moments: defaultdict[tuple[int, int], dict[int, Point]] = defaultdict(dict)
    for rank, network in replicas.items():
        for point in network.points:
            moments[point.segment, point.step][rank] = point
    shared = [(key, moment) for key, moment in sorted(moments.items()) if len(moment) > 1]
    stretches = []
    for _, items in itertools.groupby(shared, key=lambda item: item[0][0]):
        first, last_equal, period, step, trained_apart = None, None, 0, 0, False
        for (_, step), moment in items:
            # Each step is two looks at the weights: before it, which is the state after step - 1, and after it.
            befores = [point.before for point in moment.values()]
            afters = [point.after for point in moment.values() if point.after is not None]
            for number, values in ((step - 1, befores), (step, afters)):
                if len(values) < 2:
                    continue
                if not _all_equal(values):
                    first, trained_apart = first or moment, trained_apart or values is befores
                    continue
                if first and len(moment) < len(first):
                    continue  # the rank that differed may be the one that took fewer steps
                if first:
                    stretches.append(
                        _Stretch(first, last_equal, number - (last_equal or 0), False, trained_apart, values[0])
                    )
                    period = max(period, step - (last_equal or 0))
                first, last_equal, trained_apart = None, number, False
        if first:
            length = step - (last_equal or 0)
            stretches.append(_Stretch(first, last_equal, length, length <= period, trained_apart))
    return stretches


def _explain(world: World, replicas: Replicas, name: str, stretch: _Stretch | None, ending: str) -> Finding:
    when, sites = "", {rank: network.backward_site or network.site for rank, network in replicas.items()}
    if stretch:
        sites |= {rank: point.site for rank, point in stretch.first.items()}
        step = stretch.point.step
        when = {
            "at": f" at optimizer step {step}",
            "just-before": f" just before optimizer step {step}",
            "earlier": f" between optimizer steps {stretch.last_equal or 0} and {step}",
        }[_onset(stretch)] + " after leaving join()" * bool(stretch.point.segment)
    cause = _cause(world, replicas, stretch)
    what, fix, lesson = _CAUSES[cause]
    if cause == "unequal-start" or (cause == "added-late" and stretch and _onset(stretch) != "at"):
        when = " from the start" if cause == "unequal-start" else " from their first step"
    what = what.format(steps=wording.by_rank({rank: str(it.steps) for rank, it in replicas.items()}, "took", "took"))
    message = f"The replicas of {name} diverged{when}." + (what and f" Likely cause: {what}.") + ending
    locations = sum((locate(rank, site) for rank, site in sites.items()), ())
    return Finding("diverged", message, locations, fix, lesson, subject=name, cause=cause)


def _onset(stretch: _Stretch) -> Literal["at", "just-before", "earlier"]:
    """Say when the replicas came apart, relative to the first step at which they were seen so."""
    if _all_equal(point.before for point in stretch.first.values()):
        return "at"
    return "just-before" if (stretch.last_equal or 0) == stretch.point.step - 1 else "earlier"


def _cause(world: World, replicas: Replicas, stretch: _Stretch | None) -> Cause:
    """Name only what the records show."""
    wrapped, by_hand = next(iter(replicas.values())).group is not None, _averages_by_hand(world, replicas)
    points = [point for point in stretch.first.values() if point.after is not None] if stretch else []
    hows = [it.unaveraged for it in points] if stretch else [it.unaveraged for it in replicas.values() if it.passes]
    unaveraged = [how for how in hows if how not in ("", "comm-hook") and wrapped and not by_hand]
    if next(iter(replicas.values())).joined and not _share_gradients(replicas):
        return "added-late"
    if not wrapped and not _all_equal(it.initial for it in replicas.values()) and _share_gradients(replicas):
        return "unequal-start"
    if not wrapped and not by_hand and _never_trained_alike(replicas, stretch):
        return "unwrapped"
    if stretch and _onset(stretch) == "just-before":
        return "changed-outside"
    if unaveraged:
        return unaveraged[0]
    steps_differ = not _all_equal(network.steps for network in replicas.values())
    if stretch is None:  # equal at every step that all took
        return "skipped-step" if steps_differ and all(network.steps for network in replicas.values()) else ""
    # After a skipped step, steps with the same number belong to different iterations, and so may their rates.
    misaligned = not _all_equal((point.averaged, point.optimizer) for point in points)
    if misaligned and not stretch.point.segment and not any(hows):
        return "skipped-step"
    if not _all_equal(point.lr for point in points) and (wrapped or not steps_differ):
        return "learning-rate"
    if stretch.point.segment:
        return "join"
    if "comm-hook" in hows:
        return "comm-hook"
    return "after-averaging" if wrapped and not any(hows) and _onset(stretch) == "at" else ""


def _never_trained_alike(replicas: Replicas, stretch: _Stretch | None) -> bool:
    if not (stretch and stretch.last_equal):
        return True
    # Adam's first step depends only on a gradient's sign, so it can be the same although nothing was averaged.
    first = [gradient for it in replicas.values() for gradient in it.stepped_gradients[:1]]
    return stretch.last_equal == 1 and bool(first) and not math.isclose(min(first), max(first), rel_tol=_ROUNDING)


def _averages_by_hand(world: World, replicas: Replicas) -> bool:
    """Return whether the script itself sums tensors of the size of the network, or of each of its parameters."""
    rank, network = next(iter(replicas.items()))
    own = [call for call in world[rank].calls if call.origin in ("call", "backward") and call.op != "broadcast"]
    sent = Counter(call.size for call in own if call.options not in ("MIN", "MAX"))
    sizes = [sent[sum(network.sizes)], min((sent[size] for size in network.sizes), default=0)]
    steps = min(network.steps, 16, len(world[rank].calls) // (len(network.sizes) + 8))  # that the trace still shows
    return max(sizes) >= max(1, steps, min(network.steps, 2))  # about once a step, unlike a check at the end
