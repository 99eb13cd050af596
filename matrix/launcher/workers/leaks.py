"""Tells a worker whose calls leak memory from one that holds a lot, and when it must be replaced.

Whatever the first call leaves is taken for needed: imports, and the initializer's data. So is the
largest rise after that, which may be a cache. Only a worker that goes on growing is leaking.
"""

import math
from collections.abc import Collection

from matrix.launcher.loop import clock
from matrix.launcher.process import tree
from matrix.launcher.process.execution import Execution
from matrix.launcher.process.memory import host_memory

SAMPLE_S = 0.05
"""A worker with no memory limit is measured between batches, but no more often than this."""
FULL = 0.85
"""The part of a node's memory that leaks may fill."""
_WORTH = 0.125
_RISE_BYTES = 1 << 20
_STEPS_AHEAD = 2


class MemoryTrend:
    """Of one worker's process, between its batches."""

    def __init__(self, execution: Execution) -> None:
        self.used_bytes = 0
        self.step_bytes = 0
        """The smaller of its last two rises."""
        self._execution = execution
        self._first = self._high = self._last_rise = self._largest_rise = 0
        self._due = -math.inf

    @property
    def leaked_bytes(self) -> int:
        return self.used_bytes - self._first - self._largest_rise

    @property
    def limit_bytes(self) -> int:
        """0 for none."""
        return self._execution.slot.memory_bytes or self._execution.spec.demand.memory_bytes

    def sample(self) -> bool:
        """Returns whether it uses more than ever."""
        if not self.limit_bytes:
            if (now := clock()) < self._due:
                return False
            self._due = now + SAMPLE_S
        return self.add(sum(tree.resident_parts(pid).own for pid in self._execution.leaders))

    def add(self, used_bytes: int) -> bool:
        self.used_bytes, rise = used_bytes, used_bytes - self._high
        if rise < _RISE_BYTES:
            return False
        if self._high:
            self.step_bytes, self._last_rise = min(rise, self._last_rise), rise
            self._largest_rise = max(self._largest_rise, rise)
        else:
            self._first = used_bytes
        self._high = used_bytes
        return True

    def nears_limit(self) -> bool:
        return self.used_bytes + _STEPS_AHEAD * self.step_bytes > self.limit_bytes

    def is_leaking(self, workers: Collection["MemoryTrend"], node_bytes: int) -> bool:
        """Whether it has leaked enough to be worth replacing, as one of these workers."""
        return self.leaked_bytes > _WORTH * (node_bytes or host_memory()[0]) / len(workers)


def is_node_full(workers: Collection[MemoryTrend], node_bytes: int) -> bool:
    """Whether it soon will be. `node_bytes` is for all these workers, or 0 if that is unknown."""
    if not (steps := sum(one.step_bytes for one in workers)):
        return False
    total, available = host_memory()
    unused = FULL * (node_bytes or total) - sum(one.used_bytes for one in workers)
    return min(unused, available - (1 - FULL) * total) < _STEPS_AHEAD * steps
