"""Readings of every task's memory, for a node that has tasks of `--mem auto`."""

import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from matrix.launcher.errors import stderr_line
from matrix.launcher.loop import Loop, Timer, clock
from matrix.launcher.process import tree
from matrix.launcher.process.execution import Execution, ExecutionState
from matrix.launcher.process.memory import POLL_S, host_memory
from matrix.launcher.process.sampler import MemorySampler, walk
from matrix.model.launcher_messages import Gauged, MemoryReading

_SHORTEST_S = 0.01
_REACTION_S = 0.03
"""From a reading until the task that the node sheds for it has stopped."""
_BYTES_PER_S = (4 << 30) * min(os.cpu_count() or 1, 16)
"""More than the tasks of this machine can take together."""
_RESTS_PER_WORK = 5, 30
"""The least rest between two readings, as a multiple of their cost: with no room, and with much."""
_SMALL_BYTES = 8 << 20
"""What a process of this size shares is not worth a walk over its pages."""
_RESTS_PER_WALK = 20


class _Measure(NamedTuple):
    at: float
    used_bytes: int = 0
    large: frozenset[int] = frozenset()
    """Its processes that are not small."""
    repeated_bytes: int = 0
    """What those share, and the sum of their sizes therefore counts again."""
    walk_at: float = 0.0
    """Until then `repeated_bytes` is taken to hold, as long as `large` does."""


class _Round(NamedTuple):
    measures: list[_Measure]
    host_bytes: int
    cost_s: float


def rest_s(spare_bytes: int, cost_s: float) -> float:
    """Too short for tasks to take all that is spare, unless that would cost too much CPU time."""
    near, far = _RESTS_PER_WORK
    wanted_s = min(spare_bytes / _BYTES_PER_S, max(POLL_S, far * cost_s))
    return max(wanted_s, _SHORTEST_S, near * cost_s)


class MemoryGauge:
    """It costs nothing until the node gives it a room, nor while there is no task."""

    def __init__(
        self,
        loop: Loop,
        sampler: MemorySampler,
        on_gauged: Callable[[Gauged], None],
        kill: Callable[[Execution, bytes], None],
    ) -> None:
        """`kill` is given an explanation."""
        self._timer = Timer(loop, self._poll)
        self._sampler, self._executions = sampler, sampler.executions
        self._on_gauged, self._kill = on_gauged, kill
        self._room_bytes: int | None = None
        self._last: dict[Execution, _Measure] = {}
        self._polled_at = self._cost_s = 0.0
        self._is_measuring = False
        self.is_asleep = False
        """It has a room, and must be woken when there is a task."""

    def set_room(self, room_bytes: int | None) -> None:
        self._room_bytes = room_bytes
        if room_bytes is None:
            self._last, self.is_asleep = {}, False
        else:
            used = sum(one.used_bytes for one in self._last.values())
            self._timer.fire_by(self._polled_at + rest_s(room_bytes - used, self._cost_s))

    def wake(self) -> None:
        self.is_asleep = False
        self._timer.fire_by(clock() + _SHORTEST_S)

    def shed(self, attempt: int) -> None:
        execution = self._executions.get(attempt)
        if execution and execution.state is not ExecutionState.KILLED:
            self._kill(execution, _explanation(execution))

    def _poll(self) -> None:
        if self._room_bytes is None or self._is_measuring:
            return
        self._is_measuring, self.is_asleep = True, False
        alive = list(filter(self._is_alive, self._executions.values()))
        last = [self._last.get(one) or _Measure(one.created) for one in alive]
        self._sampler.run(alive, _measure_all, last, partial(self._on_round, alive, last))

    def _on_round(self, executions: list[Execution], last: list[_Measure], found: _Round) -> None:
        self._is_measuring, self._polled_at, self._cost_s = False, clock(), found.cost_s
        if self._room_bytes is None:
            return
        triples = zip(executions, last, found.measures, strict=True)
        alive = [triple for triple in triples if self._is_alive(triple[0])]
        self._last = {execution: new for execution, _, new in alive}
        spare = self._room_bytes - sum(new.used_bytes for _, _, new in alive)
        next_s = rest_s(min(spare, found.host_bytes), found.cost_s)
        # With much room the next reading is far off, and will still be in time.
        ahead_s = rest_s(0, found.cost_s) + _REACTION_S
        readings = [_reading(*triple, ahead_s) for triple in alive]
        for execution, _, new in alive:
            if execution.spec.python is None:
                execution.note_memory(new.used_bytes)
        victim = None
        if spare < 0 and (auto := [one for one in readings if one.is_auto]):
            self.shed(victim := max(auto, key=lambda one: one.excess_bytes).attempt)
        self._on_gauged(Gauged(readings, found.host_bytes, victim))
        if self._executions or readings:
            self._timer.fire_by(self._polled_at + next_s)
        else:
            self.is_asleep = True

    def _is_alive(self, execution: Execution) -> bool:
        is_killed = execution.state is ExecutionState.KILLED
        return execution.attempt.id in self._executions and not is_killed


def _reading(execution: Execution, old: _Measure, new: _Measure, ahead_s: float) -> MemoryReading:
    reserved = 0 if execution.idle else execution.slot.memory_bytes
    per_s = max(0, new.used_bytes - old.used_bytes) / max(new.at - old.at, _SHORTEST_S)
    return MemoryReading(
        execution.attempt.id,
        execution.slot.id,
        new.used_bytes,
        reserved,
        # A piece of a task on several nodes has reserved none, and could not run again with more.
        is_auto=execution.spec.demand.is_memory_auto and reserved > 0,
        core_s=execution.slot.cores * (new.at - execution.created),
        rise_bytes=int(per_s * ahead_s),
    )


def _measure_all(roots: list[list[int]], last: list[_Measure]) -> _Round:
    began = time.thread_time()
    measures = [_measure(*pair, len(roots)) for pair in zip(roots, last, strict=True)]
    return _Round(measures, host_memory()[1], time.thread_time() - began)


def _measure(roots: list[int], last: _Measure, tasks: int) -> _Measure:
    parts = {pid: tree.resident_parts(pid) for pid in tree.trees(roots)}
    sizes = {pid: one.own for pid, one in parts.items() if not _is_vforked(pid, parts)}
    total, now = sum(sizes.values()), clock()
    large = frozenset(pid for pid, size in sizes.items() if size > _SMALL_BYTES)
    if len(large) < 2:
        return _Measure(now, total)
    if large == last.large and now < last.walk_at:
        used = max(total - last.repeated_bytes, *sizes.values())
        return last._replace(at=now, used_bytes=used)
    began = time.thread_time()
    repeated = max(0, sum(sizes[pid] for pid in large) - walk(list(large), last.used_bytes))
    walk_at = clock() + _RESTS_PER_WALK * tasks * (time.thread_time() - began)
    return _Measure(now, total - repeated, large, repeated, walk_at)


def _is_vforked(pid: int, parts: Mapping[int, tree.Resident]) -> bool:
    """Until it execs, such a child has its parent's very pages, and even a walk counts both."""
    if len(parts) < 2 or parts[pid].own <= _SMALL_BYTES or not tree.is_before_exec(pid):
        return False
    parent = tree.parent(pid)
    return parent is not None and parts.get(parent.pid) == parts[pid]


def _explanation(execution: Execution) -> bytes:
    return stderr_line(
        f"killed as its node was running out of memory; it used {execution.sampled_bytes >> 20} "
        f"MiB, and --mem auto had reserved {execution.slot.memory_bytes >> 20} MiB"
    )
