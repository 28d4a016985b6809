"""Names ranks, networks and collectives in the user's terms."""

from collections.abc import Iterable, Mapping, Sequence

from course_lib.diagnosis.trace import Call, Trace, Wait

_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32", "Byte": "uint8"}
# For each of DDP's and Join's own collectives: in a sentence, and in a box of the timeline.
_PHRASES = {
    "constructor": ("DDP's constructor", "DDP constructor"),
    "buffers": ("DDP's buffer broadcast in the forward of {network}", "buffers of {network}"),
    "rebuild": ("DDP's bucket rebuild in the forward of {network}", "rebuild of {network}"),
    "bucket": ("gradient bucket{bucket} of {network}", "bucket{bucket} of {network}"),
    "unused": ("DDP's search for unused parameters of {network}", "unused in {network}"),
    "join": ("Join's count of the ranks that still train", "Join's count"),
    "stand-in": ("{op}, standing in for itself after it joined", "Join's {op}"),
    "backward": ("{op} inside backward", "{op} in backward"),
}


def listed(items: Sequence[object], most: int = 8) -> str:
    words = [str(item) for item in items[:most]] + ([f"{len(items) - most} more"] if len(items) > most else [])
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def ranks(numbers: Iterable[int], one: str = "", many: str = "") -> str:
    """Return "rank 1" or "ranks 0 and 2", followed by the verb that fits."""
    ordered = sorted(numbers)
    return (f"rank {ordered[0]} {one}" if len(ordered) == 1 else f"ranks {listed(ordered)} {many}").rstrip()


def by_rank(facts: Mapping[int, str], one: str = "", many: str = "") -> str:
    """Return a clause for each different fact, naming the ranks of which it is true."""
    distinct = dict.fromkeys(facts[rank] for rank in sorted(facts))
    return "; ".join(f"{ranks((r for r in facts if facts[r] == fact), one, many)} {fact}" for fact in distinct)


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def network_name(trace: Trace, key: str | None) -> str:
    """Return a network's class, numbered in the order of first use if several share it."""
    name = next((network.name for network in trace.networks if network.key == key), None)
    namesakes = [network.key for network in trace.networks if network.name == name]
    return f"{name} #{namesakes.index(key or '') + 1}" if len(namesakes) > 1 else name or "a model"


def describe(trace: Trace, call: Call | Wait, short: bool = False) -> str:
    if isinstance(call, Wait):
        return call.what.partition(", its")[0] if short else call.what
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
