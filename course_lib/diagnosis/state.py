"""Finds faults that leave the trained weights equal on all ranks. Each may be deliberate, so each is a warning."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from course_lib.diagnosis import wording
from course_lib.diagnosis.desync import World
from course_lib.diagnosis.divergence import Replicas, replicas_in
from course_lib.diagnosis.findings import Finding, Location, locate
from course_lib.trace import Look, Network, State

States = Mapping[int, State]  # one state, by rank

# The numbers cannot tell a reference model from an opponent. The name that the script gave it can.
_SHARED = re.compile(r"(?i)targ|tgt|teacher|anchor|reference|(^|[._])ref($|[._])")
_RIVAL = re.compile(r"(?i)oppon|enem|rival|advers|league|partner|player|(^|[._])(opp|bot)")
_OWN = re.compile(
    r"(?i)loss|perturb|nois|explor|eval|valid|best"
    r"|(^|[._])(test|log|logs|logger|logging|meter|metrics?|timer|episodes?)($|[._\[])"
)
_AVERAGE = re.compile(r"(?i)(^|[._])(ema|swa|avg|averaged?)($|[._])")
_ROUNDING = 1e-5


def states_in(world: World) -> list[States]:
    found: defaultdict[object, dict[int, State]] = defaultdict(dict)
    for rank, trace in world.items():
        for state in trace.states:
            found[state.replica, state.path, state.kind, tuple(state.names)][rank] = state
    return list(found.values())


def is_compared(states: States) -> bool:
    state = next(iter(states.values()))
    is_shared = _SHARED.search(state.path) and state.kind == "weights"
    if not _moments(states) or _RIVAL.search(state.path) or (_OWN.search(state.path) and not is_shared):
        return False
    changing = _changing(states)
    if state.kind == "weights":
        if _AVERAGE.search(state.path) and changing == 1:  # kept for the checkpoints that one rank writes
            return False
        return bool(is_shared or (state.is_copy and _is_tied(states)) or not _differing(states, _moments(states)[-1]))
    return state.kind == "statistics" or bool(changing) or not _differing(states, _moments(states)[-1])


def _changing(states: States) -> int:
    """Return on how many ranks it changes."""
    return sum(len({repr(look.values) for look in it.looks}) > 1 for it in states.values())


def _is_tied(states: States) -> bool:
    """Return whether a network follows a replica or came from one, unlike a frozen one that only has its shape."""
    return bool(_changing(states)) or any(it.from_before_wrap for it in states.values())


def _when(moments: Sequence[Mapping[int, Look]]) -> str:
    steps = [next(iter(moment.values())).step for moment in moments]
    if len(steps) == 1:
        return f"when it was checked, at optimizer step {steps[0]}"
    return f"at optimizer step {steps[0]}, and still at step {steps[-1]}"


def find_state_faults(world: World) -> list[Finding]:
    replicas = replicas_in(world, fewest=1)
    overwritten = {name for some in replicas for network in some.values() for name in network.overwritten}
    compared = [states for states in states_in(world) if is_compared(states)]
    drifts = [it for states in compared if (it := _drift(world, states, overwritten))]
    once = {re.sub(r"\[\d+\]", "", it.subject): it for it in reversed(drifts)}  # for a normaliser in each environment
    return [
        *(finding for states in compared if (finding := _copy_differs(world, states))),
        *(finding for finding in drifts if finding in once.values()),
        *(finding for some in replicas for finding in _of_wrapper(world, some)),
        *_repeated_order(world),
    ]


def _moments(states: States) -> list[dict[int, Look]]:
    """Return the looks that ranks took at the same step, and with equal replicas."""
    moments: defaultdict[tuple[int, int], dict[int, Look]] = defaultdict(dict)
    for rank, state in states.items():
        for look in state.looks:
            moments[look.step, look.replica][rank] = look
    return [moment for _, moment in sorted(moments.items()) if len(moment) > 1]


def _differing(states: States, moment: Mapping[int, Look]) -> list[int]:
    """Return the places of the values that differ. Statistics may have been added up in another order."""
    looks = [look for state in states.values() for look in state.looks]
    is_exact, places = next(iter(states.values())).kind == "weights", []
    for place, values in enumerate(zip(*(look.values for look in moment.values()), strict=True)):
        largest = max((abs(it.values[place]) for it in looks if math.isfinite(it.values[place])), default=0.0)
        tolerance = 0.0 if is_exact else _ROUNDING * largest
        if len(set(map(repr, values))) > 1 and not max(values) - min(values) <= tolerance:
            places.append(place)
    return places


def _locations(world: World, states: States) -> tuple[Location, ...]:
    """Return where it is made, and where its replica learns."""
    places: list[Location] = []
    for rank, state in states.items():
        learns = [it.backward_site or it.site for it in world[rank].networks if it.key == state.replica]
        places += locate(rank, [*state.site, *(frame for site in learns for frame in site)])
    return tuple(places)


def _copy_differs(world: World, states: States) -> Finding | None:
    state, moments = next(iter(states.values())), _moments(states)
    apart = [moment for moment in moments if _differing(states, moment)]
    # Another copy may simply not have been filled yet. A target is used from the start.
    if state.kind != "weights" or not apart or not (moments[-1] in apart or _SHARED.search(state.path)):
        return None
    what = "copy of a trained network" if state.is_copy and _is_tied(states) else "network that no optimizer trains"
    message = f"`{state.path}`, a {what}, differed between the ranks {_when(apart)}."
    message += wording.odd_one_out({rank: repr(look.values) for rank, look in apart[-1].items()})
    fix = (
        "If the network that it follows has diverged, repair that first. Otherwise update the copy on every rank, at "
        "the same optimizer steps. Count those steps, and not a rank's own episodes."
    )
    if apart[0] is moments[0]:
        fix = "Copy or load this network only after DDP has wrapped the one that learns. Or broadcast it from rank 0."
        if any(it.from_before_wrap for it in states.values()):
            message += " It was copied before DDP's constructor had given rank 0's weights to the other ranks."
    fix += " If each rank should have its own, nothing is wrong."
    return Finding("copy-differs", message, _locations(world, states), fix, "03_ddp_from_scratch", subject=state.path)


def _drift(world: World, states: States, overwritten: set[str]) -> Finding | None:
    state, last = next(iter(states.values())), _moments(states)[-1]
    if state.kind == "weights" or not (places := _differing(states, last)):
        return None
    names = [state.names[place] for place in places]
    if any(name.rpartition(".")[2] in names for name in overwritten) or _is_pooled_at_times(world, states, places):
        return None
    return Finding(
        "state-drifts",
        f"{wording.listed([f'`{name}`' for name in names])} of `{state.path}` differed between the ranks "
        f"{_when([it for it in _moments(states) if _differing(states, it)])}. So the ranks may act differently, "
        "and a checkpoint holds the numbers of only one.",
        _locations(world, states),
        "If this is a normaliser, all_reduce the sums and the counts of the new samples before you update it. If each "
        "rank should have its own, nothing is wrong.",
        "05_beyond_gradients",
        subject=state.path,
    )


def _is_pooled_at_times(world: World, states: States, places: Sequence[int]) -> bool:
    """Return whether the script sends tensors of these sizes, as it does if it pools them between two checks."""
    rank, state = next(iter(states.items()))
    trace, sizes = world[rank], [state.sizes[place] for place in places]
    by_hand = {size for it in trace.networks if it.group is None for size in (*it.sizes, sum(it.sizes))}  # gradients
    own = [call.size for call in trace.calls if call.origin == "call" and call.time > state.looks[0].time]
    fitting = {*sizes, sum(sizes), sum(sizes) + 1, sum(sizes) + max(sizes)} - {1}  # perhaps with a count
    return len(places) == len(state.names) and not (fitting - by_hand).isdisjoint(own)


def _of_wrapper(world: World, replicas: Replicas) -> Iterator[Finding]:
    rank, network = next(iter(replicas.items()))
    name = wording.network_name(world[rank], network.key)
    if losers := {rank: it for rank, it in replicas.items() if it.overwritten}:
        buffers = wording.listed([f"`{it}`" for it in next(iter(losers.values())).overwritten], most=4)
        yield Finding(
            "buffer-overwritten",
            f"DDP replaced what {wording.ranks(losers)} had written to {buffers} of {name} with the values of rank 0.",
            sum((locate(rank, [*it.overwritten_at, *it.backward_site]) for rank, it in losers.items()), ()),
            "DDP broadcasts buffers, and does not combine them. For a statistic, all_reduce what each rank adds to it. "
            "Keep a rank's own data outside the wrapped model, or in a plain attribute. "
            "If all ranks should use rank 0's values, nothing is wrong.",
            "03_ddp_from_scratch",
            subject=name,
        )
    followed = {name for it in world[rank].networks if it.joined == network.key for name in it.parameters}
    if late := [it for it in network.late if it not in followed]:
        yield Finding(
            "added-late",
            f"A part of {name} was added, or unfrozen, after wrapping: {wording.listed(late, most=4)}. DDP does not "
            "know of it, and no optimizer steps it.",
            sum((locate(rank, [*it.site, *it.backward_site]) for rank, it in replicas.items()), ()),
            "Finish the model first. Then wrap it, and make the optimizer.",
            "03_ddp_from_scratch",
            subject=name,
        )
    if network.group is not None and all(_never_learns(it) for it in replicas.values()):
        trace = world[rank]
        gathers = [call for call in trace.calls if call.origin == "call" and call.op.startswith("all_gather")]
        learns = [it.backward_site[0] for it in trace.networks if it.backward_site]
        steps = [point.site[0] for point in network.points if point.site]
        yield Finding(
            "no-gradient",
            f"{name} is wrapped in DDP and an optimizer steps it, but it never got a gradient, so it did not learn.",
            locate(rank, [*(gathers[-1].site[:1] if gathers else network.site[:1]), *(learns or steps)[:1]]),
            "Between its output and the loss, look for detach(), no_grad or a collective. Autograd does not follow "
            "dist.all_gather: put the rank's own tensor back into the gathered list, or use "
            "torch.distributed.nn.functional.all_gather.",
            "04_two_network_ppo",
            subject=name,
        )


def _never_learns(network: Network) -> bool:
    is_unchanged = network.final is None or repr(tuple(network.final)) == repr(tuple(network.initial))
    return network.idle_steps == network.steps > 1 and not network.passes and is_unchanged


def _repeated_order(world: World) -> Iterator[Finding]:
    if sites := {rank: trace.repeated_order for rank, trace in world.items() if trace.repeated_order is not None}:
        yield Finding(
            "repeated-order",
            "A shuffling DistributedSampler gave the same order in two epochs, so the batches were the same.",
            sum((locate(rank, site) for rank, site in sites.items()), ()),
            "Call sampler.set_epoch(epoch) before each pass over the data.",
            "06_validation",
        )
