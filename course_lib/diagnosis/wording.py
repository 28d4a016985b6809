"""Puts ranks, networks, collectives and proofs into the user's terms."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence

from course_lib.diagnosis.desync import Desync, StuckRendezvous, World, awaited, incomplete, waits
from course_lib.diagnosis.findings import Finding, locate
from course_lib.trace import Call, Error, Frame, Trace, Wait

_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32", "Byte": "uint8"}
# For each of DDP's and Join's own collectives: in a sentence, and in a box of the timeline.
_PHRASES = {
    "constructor": ("DDP's constructor", "DDP constructor"),
    "buffers": ("DDP's buffer broadcast in the forward pass of {network}", "buffers of {network}"),
    "rebuild": ("DDP's bucket rebuild in the forward pass of {network}", "rebuild of {network}"),
    "bucket": ("gradient bucket{bucket} of {network}", "bucket{bucket} of {network}"),
    "unused": ("DDP's search for unused parameters of {network}", "unused in {network}"),
    "join": ("Join's count of the ranks that still train", "Join's count"),
    "stand-in": ("{op}, standing in for itself after it joined", "Join's {op}"),
    "backward": ("{op} inside backward", "{op} in backward"),
}
SAME_MODEL = (
    "Build the same model on every rank, with the same layers frozen. If a size comes from a rank's own data or "
    "environment, agree on it first, for example with an all_reduce (MAX)."
)
_SAME_CALLS = (
    "Every rank must call the same collectives in the same order. Look for an `if`, a `break` or a loop that makes "
    "only some ranks reach one of these lines. If it tests the rank, move the collective out of it. If it tests a "
    "rank's own data, all_reduce that value first, so that all ranks decide alike."
)


def listed(items: Sequence[object], most: int = 8) -> str:
    words = [str(item) for item in items[:most]] + ([f"{len(items) - most} more"] if len(items) > most else [])
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def ranks(numbers: Iterable[int], one: str = "", many: str = "") -> str:
    """Return "rank 1" or "ranks 0 and 2", followed by the verb that fits. Four or more in a row become "0 to 3"."""
    ordered, parts = sorted(numbers), list[object]()
    for _, pairs in itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > 3 else run
    return (f"rank {ordered[0]} {one}" if len(ordered) == 1 else f"ranks {listed(parts)} {many}").rstrip()


def by_rank(facts: Mapping[int, str], one: str = "", many: str = "") -> str:
    """Return a clause for each different fact, naming the ranks of which it is true."""
    distinct = dict.fromkeys(facts[rank] for rank in sorted(facts))
    return "; ".join(f"{ranks((r for r in facts if facts[r] == fact), one, many)} {fact}" for fact in distinct)


def odd_one_out(facts: Mapping[int, object]) -> str:
    """Return a sentence, with a space before it, if all but one of three or more ranks agree."""
    odd = [rank for rank, fact in facts.items() if list(facts.values()).count(fact) == 1]
    if len(odd) == 1 and len(set(facts.values())) == 2:
        return f" Rank {odd[0]} is the odd one out."
    return ""


def gist(error: Error) -> str:
    """Return the type and the start of the message, in one line. The whole is in the traceback."""
    text = " ".join(error.message.strip().split("\n\n")[0].split())
    return error.type + (text and f": {text if len(text) <= 300 else text[:300] + '…'}")


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def network_name(trace: Trace, key: str | None) -> str:
    """Return a network's class, numbered in the order of first use if several share it."""
    if part := next((network for network in trace.networks if network.key == key and network.joined), None):
        return f"{listed(part.parameters, most=4)} in {network_name(trace, part.joined)}"
    name = next((network.name for network in trace.networks if network.key == key), None)
    namesakes = [network.key for network in trace.networks if network.name == name and not network.joined]
    return f"{name} #{namesakes.index(key or '') + 1}" if len(namesakes) > 1 else name or "a model"


def differing_tensor(world: World) -> str:
    """Return a clause on the first tensor that differs between the models that ranks are wrapping, if one does."""
    keys = dict.fromkeys(key for trace in world.values() for key in trace.wrapped)
    models = ({rank: it.wrapped[key] for rank, it in world.items() if key in it.wrapped} for key in keys)
    return next(filter(None, map(_first_difference, models)), "")


def _first_difference(models: Mapping[int, Mapping[str, str]]) -> str:
    for name in dict.fromkeys(name for model in models.values() for name in model):
        forms = {rank: model.get(name, "missing") for rank, model in models.items()}
        if len(set(forms.values())) > 1:
            where = {form: [rank for rank in forms if forms[rank] == form] for form in forms.values()}
            return f"`{name}` is " + ", but ".join(f"{form} on {ranks(some)}" for form, some in where.items())
    for names in zip(*models.values(), strict=True):
        if len(set(names)) > 1:
            order = {rank: f"`{name}`" for rank, name in zip(models, names, strict=True)}
            return f"their parameters come in another order, in which {by_rank(order, 'has', 'have')} next"
    return ""


def describe(trace: Trace, call: Call | Wait, short: bool = False) -> str:
    if isinstance(call, Wait):
        number = f", its group number {call.group_number}" if call.group_number and not short else ""
        return {
            "new_group": f"new_group({list(call.members)}){number}",
            "send": f"send to rank {call.members[-1]}",
            "recv": f"recv from rank {call.members[0]}",
            "constructor": "DDP's constructor",
            "connect": call.name,
        }.get(call.op, call.op)
    template = _PHRASES.get(call.origin, ("{op}", "{op}"))[short]
    bucket = f" {call.bucket}" if call.bucket else ""
    return template.format(op=call.name or call.op, network=network_name(trace, call.network), bucket=bucket)


def payload(call: Call) -> str:
    dtype = _DTYPES.get(call.dtype or "", (call.dtype or "").lower())
    return "" if call.size is None else f"{call.size:,} × {dtype}"


def group_suffix(trace: Trace, call: Call | Wait) -> str:
    """Return nothing for the default group, and otherwise which group is meant."""
    if isinstance(call, Wait) or call.group.partition("/")[0] == next(iter(trace.groups), call.group):
        return ""
    return f" on group {call.group[:8]} ({ranks(trace.groups.get(call.group, [trace.rank]))})"


def explain_desync(desync: Desync) -> Finding:
    world, calls = desync.world, desync.calls
    if desync.kind == "collective-mismatch":
        message = _mismatch_message(desync)
    elif desync.kind == "group-mismatch":
        asked = {rank: describe(world[rank], call, short=True) for rank, call in calls.items()}
        number = next(call.group_number for call in calls.values() if isinstance(call, Wait))
        message = f"Group {number} differs: {by_rank(asked, 'calls', 'call')}.{odd_one_out(asked)}"
    elif desync.kind == "left-early":
        waiting = {rank: _where(desync, rank) for rank in calls}
        left = ranks(desync.absent, "has left", "have left")
        message = sentence(f"{left}, but {by_rank(waiting, 'waits in', 'wait in')}")
    else:
        waiting = {
            rank: f"for {ranks(awaited(world, world[rank], call))} in {_where(desync, rank)}"
            for rank, call in calls.items()
        }
        message = f"The ranks wait for each other: {by_rank(waiting, 'waits', 'wait')}."
    sites = {rank: call.site for rank, call in calls.items()}
    for rank in desync.absent:  # its last collective, and its way out
        last = world[rank].calls[-1].site[:1] if world[rank].calls else ()
        sites[rank] = [*last, *world[rank].left_at[:1]]
    message += _where_frameworks_part(desync)
    in_constructor = any(getattr(call, "origin", "") == "constructor" for call in calls.values())
    if in_constructor and (difference := differing_tensor(world)):
        message = f"The ranks wrap models that differ: {difference}. {message}"
    if errors := _handled(desync):  # they are the cause, so they come first
        facts = {rank: f"out of step while handling {gist(error).rstrip('.')}" for rank, error in errors.items()}
        message = f"{sentence(by_rank(facts, 'fell', 'fell'))} {message}"
        sites |= {rank: [*error.frames[:1], *sites[rank][:1]] for rank, error in errors.items()}
    locations = tuple(place for rank, site in sites.items() for place in locate(rank, site))
    origins = frozenset(call.origin for call in calls.values() if isinstance(call, Call))
    return Finding(desync.kind, message, locations, *_fix_and_lesson(desync), origins=origins)


def _handled(desync: Desync) -> dict[int, Error]:
    """Return the exceptions that the ranks were handling as they fell out of step, and not as a result of it."""
    errors = {}
    for rank in (*desync.calls, *desync.absent):
        trace = desync.world[rank]
        in_it_now = desync.calls.get(rank) in waits(trace)
        if trace.handling and (in_it_now or rank in desync.absent):
            errors[rank] = trace.handling
    return errors


def _where_frameworks_part(desync: Desync) -> str:
    """Where a framework owns the loop, name the first frames in which the ranks differ, and those that end them."""
    stacks = {
        rank: desync.world[rank].stacks.get(call.stack, ())
        for rank, call in desync.calls.items()
        if isinstance(call, Call)
    }
    if len({tuple(stack) for stack in stacks.values()}) > 1:
        shared = sum(1 for _ in itertools.takewhile(lambda same: len(set(same)) == 1, zip(*stacks.values())))  # noqa: B905
    elif desync.kind == "collective-mismatch":
        return ""
    else:  # the ranks that wait are in one place: all that is below the user's line
        frames = next(iter(stacks.values()), ())
        shared = max((index + 1 for index, frame in enumerate(frames) if not frame.in_framework), default=0)
    rests = {rank: stack[shared:] for rank, stack in stacks.items() if stack[shared:]}
    if not any(rest[0].in_framework for rest in rests.values()):
        return ""
    return f" Inside the framework, {by_rank({rank: _path(rest) for rank, rest in rests.items()}, 'is in', 'are in')}."


def _path(frames: Sequence[Frame]) -> str:
    names = [name for name, _ in itertools.groupby(frame.function for frame in frames)][1:]
    names = [name for name in names if not name.startswith(("wrap", "<"))]
    names = names if len(names) <= 7 else [*names[:5], "…", *names[-2:]]
    return " > ".join([f"{frames[0].function} ({os.path.basename(frames[0].file)}:{frames[0].line})", *names])


def _where(desync: Desync, rank: int) -> str:
    trace, call = desync.world[rank], desync.calls[rank]
    return describe(trace, call) + group_suffix(trace, call)


def _mismatch_message(desync: Desync) -> str:
    calls = {rank: call for rank, call in desync.calls.items() if isinstance(call, Call)}
    facts = {rank: describe(desync.world[rank], call) for rank, call in calls.items()}
    if len({call.op for call in calls.values()}) == 1:  # then the difference may lie in the details
        for detail in (payload, lambda call: call.options or ""):
            if len(set(map(detail, calls.values())) - {""}) > 1:
                facts = {rank: f"{facts[rank]} ({detail(call)})" for rank, call in calls.items()}
    rank, first = next(iter(calls.items()))
    group = group_suffix(desync.world[rank], first)
    return f"Collective {first.number}{group} differs: {by_rank(facts, 'is in', 'are in')}.{odd_one_out(facts)}"


def _fix_and_lesson(desync: Desync) -> tuple[str, str]:
    calls = [call for call in desync.calls.values() if isinstance(call, Call)]
    others = {call.op for call in desync.calls.values() if isinstance(call, Wait)}
    origins = {call.origin for call in calls}
    networks = {call.network for call in calls} - {None}

    if _handled(desync):
        return (
            "The exception is the cause: fix that. Call no collective in an except or finally block, since the other "
            "ranks are not there. To stop together, catch the error and put it to a vote.",
            "09_many_models",
        )
    if "new_group" in others:
        return (
            "Every rank must call new_group for every group, members or not, and in the same order.",
            "07_debugging_desyncs",
        )
    if others & {"send", "recv"}:
        return (
            "A send waits for its recv, and a recv for its send. Order them so that they meet, or start both with "
            "isend and irecv before waiting for either.",
            "07_debugging_desyncs",
        )
    if "constructor" in origins and differing_tensor(desync.world):
        return SAME_MODEL, "03_ddp_from_scratch"
    if "constructor" in origins | others:
        return "Every rank must wrap the same models in DDP, in the same order.", "03_ddp_from_scratch"
    if "backward" in origins and origins & {"bucket", "unused"}:
        return (
            "A layer's collective and DDP's buckets come in another order on some rank. Run the same heads in the same "
            "order on every rank, with zero weight if need be. On gloo, a process group for the layer alone also "
            "works. A larger bucket only hides this.",
            "08_buckets_and_syncbn",
        )
    if len(networks) > 1 or origins & {"join", "stand-in"} or (desync.kind == "deadlock" and networks):
        return (
            "The ranks are not updating the same model at the same time. Agree on what is ready with one all_reduce "
            "(MIN), and update in a fixed order. Join covers only one loop, with no collective of your own in it.",
            "09_many_models",
        )
    for rank, trace in desync.world.items():
        for network in trace.networks:
            in_backward = getattr(desync.calls.get(rank), "origin", "") in ("bucket", "backward", "unused")
            if network.key in networks and network.without_gradient and "bucket" in origins and not in_backward:
                return (
                    f"On rank {rank} the last backward gave no gradient to {listed(network.without_gradient)}. "
                    f"If DDP has find_unused_parameters=False, that rank never sent their bucket. "
                    f"Otherwise: {_SAME_CALLS}",
                    "08_buckets_and_syncbn",
                )
    forwards = [call for call in calls if call.origin in ("buffers", "rebuild")]
    own = {rank: it for rank, it in desync.calls.items() if isinstance(it, Call) and it.origin == "call"}
    # A barrier is where ranks wait for one that validates, which may have left its model in training mode.
    if forwards and all(call.training for call in forwards) and any(call.op != "barrier" for call in own.values()):
        name = next(call.name or call.op for call in own.values() if call.op != "barrier")
        return (
            f"Only {ranks(own, 'calls', 'call')} this {name}, while the others go on training. Every rank must call "
            "it: move it out of any `if` that depends on the rank, and leave only the printing or logging there. If "
            "it comes after the loop, make every rank take the same number of steps.",
            "02_backends",
        )
    if forwards:
        return (
            "A forward pass through the wrapper can call a collective, even under no_grad. Use model.module to "
            "validate or to choose actions. In training, make every rank call the wrapper equally often.",
            "06_validation",
        )
    if desync.kind == "collective-mismatch" and len({(call.op, call.origin) for call in calls}) == 1:
        fix = (
            "Pass the same shape, dtype, `src` and `op` on every rank. If the ranks have data of different lengths, "
            "add zeros to make the tensors equally long."
        )
        if any(call.site != calls[0].site for call in calls):
            fix += " The ranks stopped at different lines, so one rank may also have made an extra call."
        return fix, "02_backends"
    return _SAME_CALLS, "07_debugging_desyncs"


def explain_rendezvous(proof: StuckRendezvous) -> Finding:
    waiting, numbers = proof.waiting, [trace.rank for trace in proof.waiting]
    if proof.cause == "world-sizes":
        given = by_rank({trace.rank: str(trace.world_size) for trace in waiting}, "says", "say")
        cause, fix = f"they disagree on the world size: {given}", "Pass the same world_size on every rank."
    elif proof.cause == "meeting-points":
        cause = "each waits at another meeting point"
        fix = "Choose the port or the file once, before spawning, and pass it to every rank."
    elif proof.cause == "same-rank":
        cause = f"they claim the ranks {listed(numbers)}"
        fix = "Give each process a rank of its own, from 0 to world_size - 1."
    else:
        missing = set(range(waiting[0].world_size)) - set(numbers)
        cause = f"{ranks(missing)} ended without calling it, or called it under another number"
        fix = "Every rank from 0 to world_size - 1 must call init_process_group, even one that has no work."
    locations = {trace.rank: locate(trace.rank, trace.site) for trace in waiting}
    message = f"The ranks are stuck in init_process_group, because {cause}."
    return Finding("rendezvous", message, sum(locations.values(), ()), fix, "01_spawning")


def who_waits(groups: Sequence[World]) -> str:
    """Return a sentence, or nothing if no rank is known to wait. To wait is no fault: a peer may only be slow."""
    facts = {}
    for trace in incomplete(groups):
        arrived = sum(other.rendezvous == trace.rendezvous for other in incomplete(groups))
        facts[trace.rank] = f"in init_process_group, where {arrived} of {trace.world_size} ranks have arrived"
    for world in groups:
        for rank, trace in world.items():
            if trace.stuck and (calls := waits(trace)) and (missing := awaited(world, trace, calls[0])):
                facts[rank] = f"for {ranks(missing)} in {describe(trace, calls[0])}"
    return sentence(by_rank(facts, "waits", "wait")) if facts else ""
