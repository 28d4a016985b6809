"""Looks at a running job: tells the user what is known, and ends ranks that can never go on."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

import psutil

from course_lib.diagnosis import wording
from course_lib.diagnosis.crashes import explain_failure, explain_helper, find_failures
from course_lib.diagnosis.desync import (
    Desync,
    StuckRendezvous,
    World,
    find_desync,
    hanging,
    stuck_rendezvous,
    waits,
    worlds,
)
from course_lib.diagnosis.divergence import find_divergence
from course_lib.diagnosis.findings import Finding, shorten_paths
from course_lib.diagnosis.outcome import first_desync, first_events
from course_lib.runner.job import Idleness, Job
from course_lib.trace import Call, Deadline, Event, Trace, Traced

_SETTLE_SECONDS = 0.7  # between a proof and the stop, for the other ranks to reach the same place and say so
_GRACE_SECONDS = 2.5  # for a rank that waits for a dead peer to find that out itself
_KILL_SECONDS = 1  # after SIGTERM, whose handler a rank cannot run while it waits in a collective
_SHORT_TIMEOUT_SECONDS = 30  # a script that sets no longer a one may well mean to catch it
IDLE_SECONDS = 10  # for a process that may be saving, without computing or writing anything
_NOTICE_SECONDS = 5
_NOTICE_STEPS = 200  # for which replicas have been apart

Processes = Mapping[int, psutil.Process]  # by pid


class Watch:
    """It looks only at ranks and groups that are not over, so a long sweep costs no more for each job than a short."""

    def __init__(self, job: Job, notice: Callable[[str], None], cwd: str) -> None:
        self.open: dict[str, Trace] = {}  # by file
        self.closed: list[Trace] = []
        self.proof: Desync | None = None  # the earliest
        self.hang: Desync | StuckRendezvous | None = None
        self.hung_at = math.inf
        self.hidden: dict[str, Finding] = {}  # by network
        self.aborted: set[int] = set()
        self.stops: list[str] = []
        self.errors: list[str] = []
        self._job, self._notice, self._cwd = job, notice, cwd
        self._idleness, self._failed_idleness, self._helper_idleness = Idleness(), Idleness(), Idleness()
        self._watchdogs: set[int] = set()
        self._ending: dict[int, float] = {}  # when each was sent SIGTERM
        self._events_seen = 0
        self._events: dict[int, list[Event]] = {}  # by pid, since the last time that no rank was alive
        self._files: dict[str, int] = {}  # that may still change, with their pids
        self._read_at: dict[int, float] = {}  # by pid
        self._groups: list[World] = []
        self._proofs: list[Desync] = []
        self._since: dict[object, float] = {}  # when each state of affairs began
        self._holding: set[object] = set()
        self._noticed: set[object] = set()
        self._last_waiting = ""

    def look(self, now: float, patient: bool) -> None:
        """With `patient`, end no rank while another of its group is not stuck."""
        try:
            if not self.errors:
                self._look(now, patient)
        except Exception as error:
            self.errors.append(f"the whole run (watching it failed: {error!r})")
            self._notice(f"Watching the job failed, so it runs on unwatched: {error!r}")

    def say_stop(self, text: str) -> None:
        self.stops.append(text)
        self._notice(text)

    def refresh(self, alive: Collection[int]) -> bool:
        """Read what is new, and return whether any trace has changed. `alive` has to be older than this call."""
        self._job.read_events()
        for event in self._job.events[self._events_seen :]:
            self._events.setdefault(event.pid, []).append(event)
            if isinstance(event, Traced):
                self._files[event.file] = event.pid
            elif isinstance(event, Deadline) and event.seconds <= _SHORT_TIMEOUT_SECONDS:
                self._watchdogs.add(event.pid)
        self._events_seen = len(self._job.events)
        changed, latest = False, {pid: name for name, pid in self._files.items()}
        for name, pid in list(self._files.items()):
            is_final = latest[pid] != name or (pid not in alive and pid not in self._job.live_ranks())
            if trace := self._job.files.changed_trace(name):
                self.open[name], self._read_at[pid], changed = trace, time.monotonic(), True
            elif name in self._job.files.damaged:  # what it last said may no longer be true
                changed |= self.open.pop(name, None) is not None
            if is_final:
                del self._files[name]
                changed = True
        return changed

    def _look(self, now: float, patient: bool) -> None:
        alive = self._job.live_ranks()
        if self.refresh(alive):
            self._review()
        if not alive:
            self._events = {pid: events for pid, events in self._events.items() if pid in self._job.live_ranks()}
        for pid in alive.keys() - self.aborted:  # it lingers to write its trace, so its parent does not know yet
            if (end := self._job.files.end_of(pid)) and end.code == -signal.SIGABRT:
                self.aborted.add(pid)
                self._job.events.append(end)
        self._since = {key: since for key, since in self._since.items() if key in self._holding}
        self._holding = set()
        stuck = {
            trace.pid: trace
            for trace in self.open.values()
            if trace.stuck and trace.pid in alive and now - self._read_at[trace.pid] >= _settling(trace)
        }
        self._look_at_failures(now, alive, stuck)
        self._look_at_helpers(now, alive, stuck, patient)
        self._notice_waiting(now)
        self._look_for_hangs(now, alive, stuck, patient)
        self._ending = {pid: since for pid, since in self._ending.items() if pid in alive}
        late = [alive[pid] for pid, since in self._ending.items() if now - since > _KILL_SECONDS]
        self._job.send_signal(late, signal.SIGKILL)

    def _review(self) -> None:
        """Search the traces for proofs, and set aside the groups whose traces are all final."""
        groups = worlds(self.open.values())
        self._proofs = list(filter(None, map(find_desync, groups)))
        self.proof = first_desync([proof.world for proof in self._proofs], self.proof)
        names = {id(trace): name for name, trace in self.open.items()}
        self._groups = []
        for world in groups:
            for finding in find_divergence(world, so_far=_NOTICE_STEPS):
                self._notice_once((finding.subject, finding.cause == "not-finite"), finding.message)
                if finding.hidden:
                    self.hidden.setdefault(finding.subject, finding)
            files = [names[id(trace)] for trace in world.values()]
            if self._files.keys().isdisjoint(files) and (len(world) >= _size(world) or not self._files):
                self.closed += map(self.open.pop, files)
            else:
                self._groups.append(world)

    def _lasted(self, key: object, now: float) -> float:
        """Return for how long every look has asked this about `key`."""
        self._holding.add(key)
        return now - self._since.setdefault(key, now)

    def _look_for_hangs(self, now: float, alive: Processes, stuck: Collection[int], patient: bool) -> None:
        """End the ranks and not the job, whose launcher may go on, as it would have after their timeouts."""
        started = first_events([event for events in self._events.values() for event in events]) if stuck else []
        hang: Desync | StuckRendezvous | None = stuck_rendezvous(self._groups, started, alive)
        hung = set(alive) if hang and self._lasted("rendezvous", now) > _SETTLE_SECONDS else set()
        for proof in self._proofs:
            members = {trace.pid for trace in proof.world.values()}
            if any(trace.pid in stuck for trace in hanging(proof)):
                hang, hung = hang or proof, hung | members
            if not members.isdisjoint(alive) and self._lasted(key := min(members), now) > _NOTICE_SECONDS:
                ending = "They cannot finish." if members & hung else "The job runs on."
                self._notice_once(key, f"{wording.explain_desync(proof).message} {ending}")
        if not hang or not hung.issuperset(alive):  # another group may finish, and has its results to save
            return
        working = [process for pid, process in alive.items() if pid not in stuck and pid not in self.aborted]
        if working and (patient or self._idleness.seconds(working, now) < IDLE_SECONDS):
            return
        if self._has_watchdog(alive) and self._lasted("watchdog", now) < _SHORT_TIMEOUT_SECONDS:
            return
        if self.hang is None:
            self.hang, self.hung_at = hang, time.time()
        cause = "ranks are desynced and can never finish" if isinstance(hang, Desync) else "group can never form"
        self._end(alive, now, f"because the {cause}")

    def _has_watchdog(self, ranks: Processes) -> bool:
        """Return whether a process above the ranks may be about to end them itself."""
        with contextlib.suppress(psutil.Error):
            return any(it.pid in self._watchdogs for rank in ranks.values() for it in rank.parents())
        return False

    def _look_at_failures(self, now: float, alive: Processes, stuck: Collection[int]) -> None:
        """What happens after a failure is up to the script. End only ranks that would wait for ever."""
        events = [event for pid, events in self._events.items() if pid in self._job.ranks for event in events]
        failures = [it for it in find_failures(events) if it.pid not in alive or it.error or it.pid in self.aborted]
        for failure in failures:
            lasted = self._lasted(("failed", failure.pid), now)
            if failure.role == "cause" and alive and lasted > _NOTICE_SECONDS:
                finding = explain_failure(failure, f"Rank {failure.rank}")
                place = "".join(f" ({it.file}:{it.line})" for it in finding.locations[:1])
                self._notice_once(("failed", failure.pid), f"{finding.message.rstrip('.')}{place}. The job runs on.")
        failed = {failure.pid for failure in failures}
        lingering = [process for pid, process in alive.items() if pid in failed]
        if lingering and self._failed_idleness.seconds(lingering, now) > IDLE_SECONDS:
            self._end(failed, now, "which failed and did not exit")
        for world in self._groups:
            gone = {it.rank for it in world.values() if it.pid in failed or (it.is_open and it.pid not in alive)}
            stranded = [it.pid for it in world.values() if it.pid in stuck and _waits_for(it, gone)]
            if stranded := [pid for pid in stranded if self._lasted(("stranded", pid), now) > _GRACE_SECONDS]:
                self._end(stranded, now, f"which would have waited in vain for {wording.ranks(gone)}")

    def _look_at_helpers(self, now: float, alive: Processes, stuck: Collection[int], patient: bool) -> None:
        """A rank may wait for a child that has failed. End the job only if nothing is left that could answer."""
        missing = [trace for trace in self.open.values() if trace.helper and trace.is_open and trace.pid in alive]
        for trace in missing:
            if trace.helper:
                self._notice_once(("helper", trace.helper.pid), explain_helper(trace, trace.helper).message)
        waiting = {trace.pid for trace in missing if trace.awaits_process}
        if not waiting or patient or not waiting.union(stuck).issuperset(alive) or self._has_watchdog(alive):
            return
        with contextlib.suppress(psutil.Error):
            known = {it.pid for process in alive.values() for it in (process, *process.parents())}
            for pid in alive.keys() - waiting:  # these serve a rank that is stuck
                known |= {child.pid for child in alive[pid].children(recursive=True)}
            processes = self._job.processes()
            could_answer = [it for it in processes if it.pid not in known and not _only_listens(it)]
            if not could_answer and self._helper_idleness.seconds(processes, now) > IDLE_SECONDS:
                self.hung_at = min(self.hung_at, time.time())
                self._end(alive, now, "because a rank would have waited for ever for its failed child process")

    def _end(self, pids: Iterable[int], now: float, why: str) -> None:
        alive = self._job.live_ranks()
        if fresh := [pid for pid in pids if pid in alive and pid not in self._ending]:
            self.say_stop(f"Stopped {wording.ranks(self._job.ranks[pid] for pid in fresh)}, {why}.")
            self._job.send_signal([alive[pid] for pid in fresh], signal.SIGTERM)
            self._ending |= dict.fromkeys(fresh, now)

    def _notice_waiting(self, now: float) -> None:
        traces = [trace for world in self._groups for trace in world.values()]
        long = any(trace.stuck and now - self._read_at[trace.pid] >= _NOTICE_SECONDS for trace in traces)
        waiting = wording.who_waits(self._groups) if long and not self._proofs else ""
        if waiting and waiting != self._last_waiting:
            busy = [trace for trace in traces if trace.state == "running" and not trace.stuck and trace.site]
            places = "".join(f" Rank {it.rank} was last seen at {it.site[0][0]}:{it.site[0][1]}." for it in busy[:4])
            self._notice(shorten_paths(waiting + places, self._cwd))
        self._last_waiting = waiting

    def _notice_once(self, key: object, text: str) -> None:
        if key not in self._noticed:
            self._noticed.add(key)
            self._notice(shorten_paths(text, self._cwd))


def _only_listens(process: psutil.Process) -> bool:
    """Return whether it keeps house, or sleeps in a read with no timeout, as an environment does between two steps."""
    if any("resource_tracker" in word or "torch_shm_manager" in word for word in process.cmdline()):
        return True
    with contextlib.suppress(OSError):
        sleeps_in = Path(f"/proc/{process.pid}/wchan").read_text()
        return sleeps_in.endswith("pipe_read") or sleeps_in.startswith("unix_stream_")
    return False


def _size(world: World) -> int:
    return max(trace.world_size for trace in world.values())


def _settling(trace: Trace) -> float:
    """Return for how long a rank has to be stuck before that counts."""
    runs_out = trace.timeout is not None and trace.timeout <= _SHORT_TIMEOUT_SECONDS
    return _SETTLE_SECONDS + ((trace.timeout or 0) if runs_out else 0)


def _waits_for(trace: Trace, gone: Collection[int]) -> bool:
    if trace.state == "joining":
        return bool(gone) and trace.rank not in gone
    peers = (trace.groups.get(call.group, ()) if isinstance(call, Call) else call.members for call in waits(trace))
    return any(rank in gone for members in peers for rank in members if rank != trace.rank)
