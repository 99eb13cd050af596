"""A launcher that keeps the contract of matrix.model.launcher_messages with simulated processes."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from matrix.model import launcher_messages as contract
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import Attempt, Ended, Gauged, MemoryReading, Report, Slot
from matrix.model.outcome import Outcome, Reason
from matrix.model.values import ValueFile
from matrix.simulation.fabric.world import Violation, World

MEMORY_STEPS = 4


class Returned(NamedTuple):
    """What a worker tells its launcher of a call."""

    exit_code: int
    value: bytes | None = None
    value_file: ValueFile | None = None
    read: tuple[ValueFile, ...] = ()
    store: "Callable[[], tuple[ValueFile | None, float]] | None" = None
    """Set if the value is kept in memory. It writes that, and tells the seconds that it takes."""


class Behaviour(NamedTuple):
    seconds: float
    exit_code: int = 0
    lingers_s: float = 0.0
    """How long it takes to die of SIGTERM, if the grace allows."""
    reason: Reason = "exit"
    """If it fails."""
    call: Callable[[Callable[[Returned], None]], None] | None = None
    """Takes the place of `seconds` and `exit_code`: it is begun, and calls back when it is over."""
    memory_bytes: int = 0
    """Its peak, to which it rises in MEMORY_STEPS steps over the first half of its time."""


@dataclass(eq=False)
class Process:
    node: str
    job: int
    spec: JobSpec
    attempt: Attempt
    slot: Slot
    started: float
    loans: "Loans" = field(repr=False)
    is_lent: bool = False
    """Its slot then has no CPUs."""
    is_interrupted: bool = False
    is_signalled: bool = False
    """By somebody other than its launcher."""
    has_ended: bool = False
    used_bytes: int = 0
    is_shed: bool = False
    earlier: list["_Made"] = field(default_factory=list, repr=False)
    """The calls that its attempt has made before this fused one."""

    @property
    def is_fused(self) -> bool:
        return bool(self.earlier or self.attempt.fused)


class _Made(NamedTuple):
    attempt: Attempt
    outcome: Outcome
    returned: Returned
    """With no `store` once a later call has taken the value."""


class Loans(Protocol):
    def lend(self, process: Process) -> None: ...

    def reclaim(self, process: Process, on_resumed: Callable[[Process], None]) -> None: ...


class Observer(Protocol):
    def on_start(self, process: Process) -> Behaviour: ...

    def on_end(self, process: Process, *, succeeded: bool) -> None: ...


@dataclass
class _Group:
    job: int
    spec: JobSpec
    slots: int = 0
    low: int = -1
    """The daemon hears at once when the backlog is down to this."""
    backlog: deque[tuple[Attempt, float]] = field(default_factory=deque)


class SimulatedLauncher:
    """`to_world` turns a reading of its host's clock into the world's time.

    `close_s` says how long it now takes to close a task's files, or 0 if that is not noticeable.
    """

    def __init__(
        self,
        world: World,
        node: str,
        observer: Observer,
        to_world: Callable[[float], float],
        on_report: Callable[[Report], None],
        close_s: Callable[[], float],
    ) -> None:
        self._world = world
        self._node = node
        self._observer = observer
        self._to_world = to_world
        self._on_report = on_report
        self._close_s = close_s
        self._groups: dict[int, _Group] = {}
        self._running: dict[int, tuple[Process, Behaviour]] = {}
        self._group_of_slot: dict[int, _Group] = {}
        self._lent: dict[int, tuple[Process, Callable[[Process], None]]] = {}
        """By slot, with what to call when it is resumed."""
        self._lease_until = -math.inf
        self._room_bytes: int | None = None
        self._report: Report | None = None
        self._report_due = math.inf
        self._is_dead = False

    def die(self) -> None:
        self._is_dead = True
        for process, _ in self._running.values():
            process.has_ended = True
            self._observer.on_end(process, succeeded=False)
        self._running.clear()

    def freeze(self) -> None:
        """It stops answering. Only an idle one is frozen, as its tasks would escape the lease."""
        self._is_dead |= not self._running

    def signal_all(self, exit_0_after_s: float) -> None:
        """Every process is ended from outside. One that has run for this long exits with 0."""
        for process, _ in list(self._running.values()):
            process.is_signalled = True
            if self._world.now - process.started > exit_0_after_s:
                self._end(process, None, 0)
            else:
                self._end(process, "signal", 143)

    def lend(self, process: Process) -> None:
        if not (process.has_ended or process.is_interrupted or process.is_lent):
            process.is_lent, process.slot = True, replace(process.slot, cpu_ids=())
            self._lent[process.slot.id] = process, _refuse_resumption
            self._next_report().lent.append((process.slot.id, process.attempt.id))
            self._count_down(self._group_of_slot[process.slot.id])

    def reclaim(self, process: Process, on_resumed: Callable[[Process], None]) -> None:
        if process.is_lent and not process.has_ended:
            self._lent[process.slot.id] = process, on_resumed
            self._next_report().reclaimed.append(process.slot.id)

    def obey(self, orders: list[contract.LauncherOrder]) -> None:
        for order in () if self._is_dead else orders:
            match order:
                case contract.Lease():
                    self._lease_until = self._to_world(order.until)
                    self._next_report()
                    if self._has_lease:
                        self._world.after(self._lease_until - self._world.now + 1e-9, self._expire)
                case contract.Define():
                    self._groups[order.group] = _Group(order.job, order.spec)
                case contract.Undefine():
                    assert not self._groups.pop(order.group).slots
                case contract.Feed():
                    self._feed(order)
                case contract.Kill():
                    for attempt in order.attempts:
                        self._kill(attempt, at_once=order.at_once)
                case contract.Gauge():
                    was_off, self._room_bytes = self._room_bytes is None, order.room_bytes
                    if was_off:
                        self._gauge()
                case contract.Shed():
                    self._shed(order.attempt)

    @property
    def _has_lease(self) -> bool:
        return self._world.now < self._lease_until

    def _feed(self, feed: contract.Feed) -> None:
        group = self._groups[feed.group]
        group.backlog += ((attempt, self._world.now) for attempt in feed.attempts)
        group.slots += len(feed.slots)
        for slot in feed.resumed:
            if slot.id in self._lent:
                process, on_resumed = self._lent.pop(slot.id)
                group.slots += 1
                process.is_lent, process.slot = False, slot
                on_resumed(process)
        for slot in feed.slots:
            self._fill(group, slot)
        if group.backlog:
            group.low = len(group.backlog) // 2
            self._world.after(
                contract.BACKLOG_S if group.slots else 0, partial(self._age, group, self._world.now)
            )

    def _age(self, group: _Group, fed_by: float) -> None:
        while group.backlog and group.backlog[0][1] <= fed_by:
            self._next_report().returned.append(group.backlog.popleft()[0].id)

    def _count_down(self, group: _Group) -> None:
        group.slots -= 1
        if not group.slots:
            self._age(group, math.inf)

    def _fill(self, group: _Group, slot: Slot) -> None:
        world = self._world
        if self._lent.pop(slot.id, None):
            self._next_report().freed.append(slot.id)
            return
        if not (group.backlog and self._has_lease):
            self._next_report().freed.append(slot.id)
            self._count_down(group)
            return
        process = Process(
            self._node, group.job, group.spec, group.backlog.popleft()[0], slot, world.now, self
        )
        if is_low := len(group.backlog) <= group.low:
            group.low = -1
        self._next_report(is_urgent=is_low).started.append((process.attempt.id, world.now))
        self._group_of_slot[slot.id] = group
        self._run(process)

    def _run(self, process: Process) -> None:
        world = self._world
        behaviour = self._observer.on_start(process)
        self._running[process.attempt.id] = (process, behaviour)
        if behaviour.call:
            begin = partial(behaviour.call, partial(self._on_returned, process))
            world.after(world.about(world.costs.call_s), begin)
            return
        seconds = behaviour.seconds + world.about(world.costs.spawn_s)
        for step in range(1, MEMORY_STEPS + 1) if behaviour.memory_bytes else ():
            grow = partial(self._grow, process, behaviour.memory_bytes * step // MEMORY_STEPS)
            world.after(seconds / 2 * step / MEMORY_STEPS, grow)
        timeout_s = process.spec.timeout_s or math.inf
        if seconds > timeout_s:
            world.after(timeout_s, partial(self._end, process, "timeout", 143))
        else:
            reason = behaviour.reason if behaviour.exit_code else None
            world.after(seconds, partial(self._end, process, reason, behaviour.exit_code))

    def _grow(self, process: Process, used_bytes: int) -> None:
        if not process.has_ended:
            process.used_bytes = used_bytes
            self._gauge()

    def _gauge(self) -> None:
        """Only after a change, so that tasks which hold no memory cost no events."""
        if self._room_bytes is None:
            return
        now = self._world.now
        readings = [_reading(one, now) for one, _ in self._running.values() if one.used_bytes]
        if not readings:
            return
        if self._report and self._report.gauged:
            self._send_report(self._report)
        victim, auto = None, [one for one in readings if one.is_auto]
        if auto and sum(one.used_bytes for one in readings) > self._room_bytes:
            victim = max(auto, key=lambda one: one.excess_bytes).attempt
        self._next_report().gauged = Gauged(readings, shed=victim)
        if victim is not None:
            self._shed(victim)

    def _shed(self, attempt: int) -> None:
        if attempt in self._running:
            process, _ = self._running[attempt]
            process.is_shed = True
            self._end(process, "memory", 137)

    def _on_returned(self, process: Process, returned: Returned) -> None:
        if not process.is_fused:
            self._end(process, "exit" if returned.exit_code else None, returned.exit_code, returned)
            return
        now, code = self._world.now, returned.exit_code
        outcome = Outcome("exit" if code else None, code, process.started, now)
        given = set((process.attempt.parent_values or {}).values())
        made = [
            one._replace(returned=Returned(0, read=one.returned.read))
            if one.returned.store and one.returned.value in given
            else one
            for one in process.earlier
        ]
        made.append(_Made(process.attempt, outcome, returned))
        is_quick = now - made[0].outcome.started <= contract.FUSE_S
        if not (process.attempt.fused and is_quick and not code):
            self._store(process, made)
        elif not process.is_interrupted:
            self._go_on(process, made)

    def _go_on(self, process: Process, made: list[_Made]) -> None:
        process.has_ended = True
        self._observer.on_end(process, succeeded=True)
        first, *rest = process.attempt.fused
        kept = {contract.in_memory(one.attempt.index): one.returned.value or b"" for one in made}
        given = {at: kept.get(value, value) for at, value in (first.parent_values or {}).items()}
        attempt = replace(first, parent_values=given, fused=tuple(rest))
        self._run(
            Process(
                self._node,
                process.job,
                process.spec,
                attempt,
                process.slot,
                self._world.now,
                self,
                earlier=made,
            )
        )

    def _store(self, process: Process, made: list[_Made]) -> None:
        """Write the values that no fused call has taken, and end the attempt."""
        outcomes, writing_s = [], 0.0
        for _, outcome, returned in made:
            file, seconds = returned.store() if returned.store else (returned.value_file, 0.0)
            outcomes.append(replace(outcome, value=returned.value, value_file=file))
            writing_s += seconds
        read = tuple(file for one in made for file in one.returned.read)
        ended = Ended(process.attempt.id, outcomes[0], False, read, tuple(outcomes[1:]))
        last = outcomes[-1]
        self._world.after(writing_s, partial(self._end, process, last.reason, 0, fused=ended))

    def _kill(self, attempt: int, *, at_once: bool) -> None:
        for group in self._groups.values():
            for waiting in [waiting for waiting in group.backlog if waiting[0].id == attempt]:
                group.backlog.remove(waiting)
                self._next_report().returned.append(attempt)
        if attempt in self._running:
            process, behaviour = self._running[attempt]
            process.is_interrupted = True
            if at_once:
                self._end(process, "signal", 137)
            else:
                delay_s = min(behaviour.lingers_s, process.spec.grace_s)
                self._world.after(delay_s, partial(self._end, process, "signal", 143))

    def _expire(self) -> None:
        if not self._has_lease:
            for attempt in list(self._running):
                self._kill(attempt, at_once=True)

    def _end(
        self,
        process: Process,
        reason: Reason | None,
        exit_code: int,
        call: Returned | None = None,
        fused: Ended | None = None,
    ) -> None:
        if self._running.pop(process.attempt.id, None) is None:
            return
        process.has_ended = True
        is_cut_short = process.is_interrupted or process.is_signalled
        self._observer.on_end(process, succeeded=reason is None and not is_cut_short)
        _, value, file, read, _ = call or Returned(exit_code)
        # A worker that dies has told nothing of its fused calls.
        started = process.earlier[0].outcome.started if process.earlier else process.started
        now, peak = self._world.now, process.used_bytes // (process.spec.demand.ranks or 1) or None
        outcome = Outcome(reason, exit_code, started, now, peak, value=value, value_file=file)
        ended = Ended(process.attempt.id, outcome, process.is_interrupted, read)
        if fused and not process.is_interrupted:
            ended = fused
        # Only a success without ranks gives up its slot before it is reported.
        if (close_s := self._close_s()) and not (
            reason or is_cut_short or process.attempt.rank_map
        ):
            self._world.after(close_s, lambda: self._next_report().ended.append(ended))
        else:
            self._next_report(is_urgent=False).ended.append(ended)
        self._fill(self._group_of_slot.pop(process.slot.id), process.slot)

    def _next_report(self, *, is_urgent: bool = True) -> Report:
        delay_s = self._world.costs.turn_s if is_urgent else contract.REPORT_S
        report = self._report = self._report or Report()
        if self._world.now + delay_s < self._report_due:
            self._report_due = self._world.now + delay_s
            self._world.after(delay_s, partial(self._send_report, report))
        return report

    def _send_report(self, report: Report) -> None:
        if report is self._report and not self._is_dead:
            self._report, self._report_due = None, math.inf
            report.started = [start for start in report.started if start[0] in self._running]
            self._on_report(report)


def _reading(process: Process, now: float) -> MemoryReading:
    slot = process.slot
    is_auto = process.spec.demand.is_memory_auto and slot.memory_bytes > 0
    core_s = slot.cores * (now - process.started)
    return MemoryReading(
        process.attempt.id, slot.id, process.used_bytes, slot.memory_bytes, is_auto, core_s
    )


def _refuse_resumption(process: Process) -> None:
    raise Violation(f"{process.node} gives cores to a task that has not reclaimed them")
