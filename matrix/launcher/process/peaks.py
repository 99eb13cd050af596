"""The peak of each attempt's memory, by the measure that a limit is held to.

That is the sum over its processes, with shared pages counted once and mapped files left out. Only
samples can show it. They miss short tasks and spikes, for which there is the kernel's own peak of
the largest process.
"""

import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from matrix.launcher.loop import Loop, Timer, clock
from matrix.launcher.process import tree
from matrix.launcher.process.execution import Execution
from matrix.launcher.threads import Threads

_YOUNGEST_S = 0.1
"""A task that ends sooner is never looked at."""
_STEADY = (0.2, 50)
_RISING = (0.05, 10)
"""The least rest between two rounds, in seconds and as a multiple of the first one's work."""
_COUNTING_ERROR_BYTES = 1 << 20
"""The kernel counts resident pages in batches."""
_NEGLIGIBLE = 0.03


class _Sample(NamedTuple):
    used_bytes: int
    """0 if it is no new peak."""
    mapped_bytes: int
    """The most that any one process has resident of files."""


class PeakMemory:
    def __init__(
        self,
        loop: Loop,
        threads: Threads,
        executions: Mapping[int, Execution],
        roots: Callable[[list[Execution]], list[list[int]]],
    ) -> None:
        """`roots` lists for each execution the processes from which all its others descend."""
        self._timer = Timer(loop, self._poll)
        self._threads, self._executions, self._roots = threads, executions, roots
        self._is_polling = False
        self._floor_bytes = _floor_bytes()

    def watch(self) -> None:
        """Call this when there is a new execution."""
        if not self._is_polling:
            self._is_polling = True
            self._timer.fire_by(clock() + _YOUNGEST_S)

    def record(self, execution: Execution, ru_maxrss: int) -> None:
        """Take note of a reaped child.

        It shared the launcher's memory until it execed, and the kernel charges that to its peak.
        So a figure no higher than the launcher's own peak says nothing about the task.
        """
        peak = ru_maxrss * 1024
        # The floor only rises, so the last reading rules out most small tasks.
        if peak > self._floor_bytes:
            self._floor_bytes = _floor_bytes()
            if peak > self._floor_bytes:
                execution.largest_bytes = max(execution.largest_bytes, peak)

    def _poll(self) -> None:
        # A worker's memory is not that of any one call.
        commands = [each for each in self._executions.values() if each.spec.python is None]
        born_by = clock() - _YOUNGEST_S
        if old := [each for each in commands if each.created <= born_by]:
            known = [max(each.sampled_bytes, self._floor_bytes) for each in old]
            # On a thread, as the kernel may need seconds to count the pages of a large task.
            sample = partial(_sample_all, self._roots(old), known)
            self._threads.run(sample, partial(self._on_samples, old))
        elif commands:
            self._timer.fire_by(clock() + _YOUNGEST_S)
        else:
            self._is_polling = False

    def _on_samples(self, executions: list[Execution], taken: tuple[list[_Sample], float]) -> None:
        samples, work_s = taken
        least_s, per_work = _STEADY
        for execution, (used, mapped) in zip(executions, samples, strict=True):
            if used > execution.sampled_bytes * (1 + _NEGLIGIBLE):
                least_s, per_work = _RISING
            execution.note_memory(used)
            execution.mapped_bytes = max(execution.mapped_bytes, mapped)
        self._timer.fire_by(clock() + max(least_s, work_s * per_work))


def _floor_bytes() -> int:
    return tree.peak_bytes(os.getpid()) + _COUNTING_ERROR_BYTES


def _sample_all(roots: list[list[int]], known: list[int]) -> tuple[list[_Sample], float]:
    began = time.thread_time()
    return list(map(_sample, roots, known)), time.thread_time() - began


def _sample(roots: list[int], known_bytes: int) -> _Sample:
    pids = tree.trees(roots)
    sizes = list(map(tree.resident_parts, pids))
    mapped = max((size.mapped for size in sizes), default=0)
    # This counts a shared page once for each process. Doing better takes a walk over the pages.
    used = sum(size.own for size in sizes)
    if used > known_bytes and max(size.own for size in sizes) < used * (1 - _NEGLIGIBLE):
        used = sum(map(tree.proportional_bytes, pids))
        if used > known_bytes:
            # A process that forks or exits during a walk has its shared pages counted twice.
            used = min(used, sum(map(tree.proportional_bytes, pids)))
    return _Sample(used if used > known_bytes else 0, mapped)
