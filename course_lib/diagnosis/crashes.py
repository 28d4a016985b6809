"""Works out which processes failed, which of them are causes, and why they failed."""

import math
import re
import signal
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from course_lib.diagnosis import wording
from course_lib.diagnosis.desync import World, worlds
from course_lib.diagnosis.findings import Finding, locate
from course_lib.trace import Error, Event, Exited, Frames, Helper, Leaving, Printed, Raised, Rank, Signalled, Trace

# What torch raises in a healthy rank once a peer has gone. It is often recorded before the peer's own error.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|\[\S*gloo\S*\] (Read error|writev?|Socket closed)"
    r"|remote process exited|Failed to recv, got 0 bytes|Broken pipe"
)
_TORCHS_MARK = re.compile(r"gloo/\S+:\d+\]|NCCL error")
_RELAYS = ("ProcessRaisedException", "ProcessExitedException", "ChildFailedError", "CalledProcessError")
_OBEDIENT = ("KeyboardInterrupt", "SystemExit", "SignalException")  # how a process ends when it is told to
ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGTERM)
_SECONDS_TO_EXIT = 10  # a process that ran on for longer had caught its own SystemExit
# Pattern in the message, kind, what happened (may use the pattern's groups), fix, lesson.
_KNOWN = (
    (
        r"bootstrapping phase",
        "missing-guard",
        "it tried to start ranks of its own, in its bootstrapping phase. Every child of mp.spawn runs the script again",
        'Put the call of mp.spawn, and whatever else should run once, under `if __name__ == "__main__":`.',
        "01_spawning",
    ),
    (
        r"Can't (?:pickle|get) (?:local object|attribute|<function) ?(?:<function )?'?([\w.<>]+)|cannot pickle '(.+?)'",
        "not-picklable",
        "`{0}` cannot be pickled and found again in a new process, and that is how mp.spawn hands things to a rank",
        "Define the worker at the top level of a file, outside the guard. Pass it plain values, and create locks, "
        "files, lambdas and environments inside it.",
        "01_spawning",
    ),
    (
        r"EADDRINUSE|[Aa]ddress already in use",
        "port-in-use",
        "the port for the rendezvous is already in use",
        "Stop the job that uses this port, choose another port, or keep the store in a file. This error also appears "
        "if two processes both call init_process_group with rank=0.",
        "01_spawning",
    ),
    (
        r"connectFullMesh failed.*Connection refused, remote=\[([^\]]+)\]",
        "peer-address",
        "gloo found no peer at the address that it was given, {0}",
        "If that is loopback and the peer is on another node, set GLOO_SOCKET_IFNAME to the interface that connects "
        "them. After a restart by torchrun it may be a dead rank's, left in the store: "
        "set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1.",
        "12_cluster",
    ),
    (
        r"No backend type associated with device type cpu",
        "cpu-tensor-on-nccl",
        "a collective was given a tensor on the CPU, and NCCL takes only tensors on the GPU",
        "Make the tensor on this rank's GPU, even a single counter, and move a model there before wrapping it. Or give "
        'the group a backend for each device: init_process_group("cpu:gloo,cuda:nccl", ...).',
        "02_backends",
    ),
    (
        r"Duplicate GPU detected|Multiple Ranks are using the same GPU",  # the second from NCCL 2.30 on
        "duplicate-gpu",
        "two ranks use the same GPU, which NCCL refuses",
        "Call torch.cuda.set_device(local_rank) before init_process_group, and put tensors on that GPU and not on "
        "cuda:0. With fewer GPUs than ranks, start fewer ranks or share the GPUs over gloo.",
        "02_backends",
    ),
    (
        r"Expected to have finished reduction",
        "unused-parameters",
        "the last backward gave no gradient to {unused}, so DDP never finished averaging",
        "Use every output in the loss, with zero weight if need be. Or freeze those parameters before wrapping, or "
        "pass find_unused_parameters=True.",
        "08_buckets_and_syncbn",
    ),
    (
        r"Expected to mark a variable ready only once",
        "ready-twice",
        "{latest} got a gradient twice after one forward through the wrapper, and DDP marked it as ready twice",
        "Call backward once for each forward, on the sum of the losses, and use parameters only inside the wrapper's "
        "forward. With activation checkpointing, pass use_reentrant=False.",
        "08_buckets_and_syncbn",
    ),
    (
        r"DDP expects same model across all ranks|appears not to match \w+ of the same param",
        "models-differ",
        "the ranks wrap models that differ{difference}",
        wording.SAME_MODEL,
        "03_ddp_from_scratch",
    ),
    (
        r"'DistributedDataParallel' object has no attribute '(\w+)'",
        "wrapper-attribute",
        "the DDP wrapper has no attribute `{0}`. It forwards calls, and not your model's attributes",
        "Read it from model.module. A method that computes a loss has to become part of forward, or its gradients "
        "will not be averaged.",
        "04_two_network_ppo",
    ),
    (
        r'(?s)Error\(s\) in loading state_dict.*(?:Unexpected|Missing) key\(s\) in state_dict: "module\.',
        "module-prefix",
        "the keys of the state dict do not fit, because a DDP wrapper puts `module.` before each",
        "Save model.module.state_dict(), and load it into model.module or before wrapping. For an existing file, use "
        "torch.nn.modules.utils.consume_prefix_in_state_dict_if_present.",
        "04_two_network_ppo",
    ),
)
_WAIT_FOR_FILE = (
    "Let one rank write the file, call dist.barrier() on all ranks, and only then read it. To protect readers outside "
    "the job too, write under another name and then call os.replace."
)
# The same messages come from saving a model or starting a web server, so these count only from the right place.
_THROUGH = {"not-picklable": "/multiprocessing/", "port-in-use": "/torch/distributed/"}


@dataclass(frozen=True)
class Failure:
    """A process that did not end well."""

    pid: int
    rank: int | None
    time: float
    # An echo is a complaint about another process. What was stopped had been sent a signal from inside the job.
    role: Literal["cause", "echo", "stopped"]
    code: int | None = None  # None if nobody saw it end
    error: Error | None = None
    how: Literal["raised", "handled", "printed"] = "raised"  # it exited from the error's handler, or just after
    frames: Frames = ()  # of the exit or of the kill
    sent: Signalled | None = None
    noticed: bool = False


def lost_peer(kind: str, module: str, message: str) -> bool:
    """The same words from a socket of the user's own come in an OSError, or without torch's marks."""
    by_torch = module.startswith("torch.distributed") or (kind == "RuntimeError" and _TORCHS_MARK.search(message))
    return bool(by_torch and _LOST_PEER.search(message))


def find_failures(events: Iterable[Event], vanished: Collection[int] = ()) -> list[Failure]:
    """Return them in the order of their first signs. `vanished` are processes that are known to have gone."""
    by_pid: defaultdict[int, list[Event]] = defaultdict(list)
    for event in events:
        by_pid[event.pid].append(event)
    failures = (_failure(pid, own, pid in vanished) for pid, own in by_pid.items())
    return sorted(filter(None, failures), key=lambda failure: failure.time)


def _failure(pid: int, events: Sequence[Event], vanished: bool) -> Failure | None:
    rank = next((event.rank for event in reversed(events) if isinstance(event, Rank)), None)
    raised = next((event for event in events if isinstance(event, Raised)), None)
    exits = sorted((event for event in events if isinstance(event, Exited)), key=lambda event: event.guessed)
    code = exits[0].code if exits else None
    if not (raised or code or (vanished and code is None)):
        return None
    ended = exits[0].time if exits else math.inf
    fatal = (None, -code) if code is not None and code < 0 else (None, *ENDING_SIGNALS)
    signals = [it for it in events if isinstance(it, Signalled) and it.time <= ended + 1]
    # It may have outlived a first signal. But if none was the one that it died of, something else got there first.
    sent = next((it for it in signals if it.number in (*fatal, *ENDING_SIGNALS)), None)
    sent = sent if any(it.number in fatal for it in signals) else None
    leaving = _true_leaving([event for event in events if isinstance(event, Leaving)], code, sent)
    if leaving and leaving.code and (code is None or code < 0):
        code = leaving.code
    when = min([ended, *(event.time for event in (raised, leaving) if event)])
    error = raised.error if raised else None
    by_itself = sent is not None and sent.sender == pid and bool(sent.frames)
    obeyed = sent is not None and sent.time <= when and (error is None or error.type in _OBEDIENT)
    when = sent.time if sent and obeyed else when

    how: Literal["raised", "handled", "printed"] = "raised"
    printed = next((it for it in events if isinstance(it, Printed) and 0 <= when - it.time < _SECONDS_TO_EXIT), None)
    is_bare = error is None or (error.type == "SystemExit" and error.message.isdecimal())
    if leaving and leaving.error and (error is None or error.type == "SystemExit"):
        error, how = leaving.error, "raised" if leaving.error.type == "SystemExit" else "handled"
    elif printed and is_bare and (obeyed or code == -signal.SIGABRT or (code or 0) > 0):
        error, how = printed.error, "printed"
    role: Literal["cause", "echo", "stopped"] = "cause"
    if obeyed and not by_itself and (how != "handled" or (error and error.type in _OBEDIENT)):
        role = "stopped"
    elif error and (is_echo(error) or (rank is None and error.type in _RELAYS)):
        role = "echo"
    frames = leaving.frames if leaving else sent.frames if sent and by_itself else ()
    return Failure(pid, rank, when, role, code, error, how, frames, sent, any(it.noticed for it in exits))


def _true_leaving(claims: Sequence[Leaving], code: int | None, sent: Signalled | None) -> Leaving | None:
    """Return the last exit that the process asked for, if that is how it ended or it was stopped on its way out."""
    if not claims:
        return None
    last = next((claim for claim in reversed(claims) if claim.error and claims[-1].time - claim.time < 1), claims[-1])
    if code is None or code < 0:
        return last if sent and 0 <= sent.time - last.time < _SECONDS_TO_EXIT else None
    return last if code and claims[-1].code in (None, code) else None


def is_echo(error: Error) -> bool:
    return any(lost_peer(*link) for link in [(error.type, error.module, error.message), *error.earlier])


def explain_failure(failure: Failure, who: str, stack: Frames = (), traces: Sequence[Trace] = ()) -> Finding:
    if not (error := failure.error):
        return _explain_exit(failure, who, failure.frames or stack)
    where, traceback = locate(failure.rank, error.frames), error.traceback
    if (error.module, error.type) == ("course_lib.errors", "UsageError"):
        return Finding("wrong-call", error.message, where)
    for pattern, kind, cause, fix, lesson in _KNOWN:
        if (match := re.search(pattern, error.message)) and _THROUGH.get(kind, "") in traceback:
            difference = wording.differing_tensor(_world_of(failure.pid, traces))
            facts = {"unused": _unused(failure.pid, traces), "difference": difference and f": {difference}"}
            cause = cause.format(*filter(None, match.groups()), latest=_latest(failure.pid, traces), **facts)
            if kind == "ready-twice" and "/torch/utils/checkpoint.py" in traceback:
                fix = "Pass use_reentrant=False to checkpoint. The reentrant form runs a backward for each call."
            return Finding(kind, f"{who} raised {error.type}: {cause}.", where, fix, lesson, traceback, error.type)
    has_peers = len(_world_of(failure.pid, traces)) > 1
    if error.fresh_file and has_peers:
        message = f"{who} raised {error.type} as it read {error.fresh_file}, which had just been written to."
        message += " Likely cause: another rank had not finished writing it."
        return Finding("file-being-written", message, where, _WAIT_FOR_FILE, "02_backends", traceback, error.type)
    message = f"{who} raised {wording.gist(error)}"
    code = failure.code or 0
    end = f"exited with status {code}" if code > 0 else f"was killed by {signal_name(-code)}" if code else "ended"
    if failure.how == "handled":
        message = f"{message.rstrip('.')}. The script caught that, and {end}."
    elif failure.how == "printed":  # which is no proof that one led to the other
        message = f"{who} {end}, just after it had printed {wording.gist(error)}"
    fix = "The process at the other end left first. If that is a rank, check that all call the same collectives."
    fix = fix if is_echo(error) else ""
    if error.type == "FileNotFoundError" and has_peers:
        fix = f"If another rank writes this file, it may not have got that far. {_WAIT_FOR_FILE}"
    return Finding("exception", message, where, fix, "", traceback, error.type)


def explain_helper(trace: Trace, helper: Helper) -> Finding:
    code = helper.code or 0
    end = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with status {code}"
    end = f"died of {wording.gist(helper.error).rstrip('.')}" if helper.error else end
    then = f", and rank {trace.rank} waits" + "".join(f" at {file}:{line}" for file, line in trace.site[:1])
    frames = [*(helper.error.frames[:1] if helper.error else ()), *(trace.site[:1] if trace.is_open else ())]
    return Finding(
        "child-failed",
        f"A child process of rank {trace.rank} {end}{then * trace.is_open}.",
        locate(trace.rank, frames),
        "Fix the child's failure. So that the next one ends the job, wait for the child with a timeout, as in "
        "`queue.get(timeout=1)`, and check `is_alive()` between the tries.",
        "10_actors_and_learners",
        helper.error.traceback if helper.error else "",
    )


def signal_name(number: int) -> str:
    return {int(known): known.name for known in signal.Signals}.get(number, f"signal {number}")


def _world_of(pid: int, traces: Sequence[Trace]) -> World:
    return next((world for world in reversed(worlds(traces)) if any(it.pid == pid for it in world.values())), {})


def _latest(pid: int, traces: Sequence[Trace]) -> str:
    """torch gives only a parameter's number. The probe knows which one got a gradient last, and in which model."""
    for trace in reversed(traces):
        if trace.pid == pid and trace.last_gradient:
            return f"`{trace.last_gradient[1]}` of {wording.network_name(trace, trace.last_gradient[0])}"
    return "a parameter"


def _unused(pid: int, traces: Sequence[Trace]) -> str:
    return (
        ", nor to ".join(
            f"{wording.listed(network.without_gradient)} of {wording.network_name(trace, network.key)}"
            for trace in traces
            for network in trace.networks
            if trace.pid == pid and network.group is not None and network.without_gradient
        )
        or "some parameters"
    )


def _explain_exit(failure: Failure, who: str, frames: Frames) -> Finding:
    where, sent = locate(failure.rank, frames), failure.sent
    code = -sent.number if failure.code is None and sent and sent.number else failure.code
    if code is None:
        fix = "Look in the system's or the scheduler's log for a memory limit, a time limit or a failed node."
        message = f"{who} was killed, or its node was lost: its records end with neither an error nor an exit."
        return Finding("killed", message, where, fix, "12_cluster")
    if code > 0:
        return Finding("exit-status", f"{who} exited with status {code}.", where)
    name = signal_name(-code)
    fixes = {
        "SIGKILL": "If nobody killed it on purpose, the system probably ran out of memory.",
        "SIGABRT": "See its stderr. gloo aborts when ranks pass tensors of different sizes to one collective.",
        "SIGTERM": "A scheduler sends that at a job's time limit, and when the job is cancelled.",
    }
    if sent and sent.sender not in (None, failure.pid):
        where += locate(None, sent.frames)
        return Finding("killed", f"{who} was killed by {name}, which another process of the job sent.", where)
    return Finding("killed", f"{who} was killed by {name}.", where, "" if sent else fixes.get(name, ""), subject=name)
