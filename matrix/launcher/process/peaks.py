"""The peak of each attempt's memory, by the measure that a limit is held to.

That is the sum over its processes, with shared pages counted once and mapped files left out. Only
samples can show it. They miss short tasks and spikes, for which there is the kernel's own peak of
the largest process.
"""

import os
import time
from functools import partial
from typing import NamedTuple

from matrix.launcher.loop import Loop, Timer, clock
from matrix.launcher.process import tree
from matrix.launcher.process.execution import Execution
from matrix.launcher.process.pace import Pace
from matrix.launcher.process.sampler import MemorySampler, walk

_YOUNGEST_S = 0.1
"""A task that ends sooner is never looked at."""
_COUNTING_ERROR_BYTES = 1 << 20
"""The kernel counts resident pages in batches."""
_NEGLIGIBLE = 0.03


class _Sample(NamedTuple):
    used_bytes: int
    """0 if it is no new peak."""
    mapped_bytes: int
    """The most that any one process has resident of files."""
    cost_s: float


class PeakMemory:
    def __init__(self, loop: Loop, sampler: MemorySampler) -> None:
        self._timer = Timer(loop, self._poll)
        self._sampler, self._executions = sampler, sampler.executions
        self.is_polling = False
        self._floor_bytes = _floor_bytes()

    def start_polling(self) -> None:
        """It goes on for as long as there are commands."""
        self.is_polling = True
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
        now = clock()
        old = (each for each in commands if each.created + _YOUNGEST_S <= now)
        if due := [each for each in old if each.next_sample <= now]:
            known = [max(each.sampled_bytes, self._floor_bytes) for each in due]
            self._sampler.run(due, _sample_all, known, partial(self._on_samples, due))
        elif commands:
            self._timer.fire_by(now + _YOUNGEST_S)
        else:
            self.is_polling = False

    def _on_samples(self, executions: list[Execution], samples: list[_Sample]) -> None:
        for execution, (used, mapped, cost_s) in zip(executions, samples, strict=True):
            execution.pace = Pace(cost_s, used > execution.sampled_bytes * (1 + _NEGLIGIBLE))
            execution.note_memory(used)
            execution.mapped_bytes = max(execution.mapped_bytes, mapped)
        paces, now = [each.pace for each in self._executions.values()], clock()
        for execution in executions:
            execution.next_sample = now + execution.pace.rest_s(paces)
        self._timer.fire_by(min(now + _YOUNGEST_S, *(each.next_sample for each in executions)))


def _floor_bytes() -> int:
    return tree.peak_bytes(os.getpid()) + _COUNTING_ERROR_BYTES


def _sample_all(roots: list[list[int]], known: list[int]) -> list[_Sample]:
    return list(map(_sample, roots, known))


def _sample(roots: list[int], known_bytes: int) -> _Sample:
    began = time.thread_time()
    pids = tree.trees(roots)
    sizes = list(map(tree.resident_parts, pids))
    mapped = max((size.mapped for size in sizes), default=0)
    # This counts a shared page once for each process. Doing better takes a walk over the pages.
    used = sum(size.own for size in sizes)
    if used > known_bytes and max(size.own for size in sizes) < used * (1 - _NEGLIGIBLE):
        used = walk(pids, known_bytes) if used > known_bytes * (1 + _NEGLIGIBLE) else 0
    return _Sample(used if used > known_bytes else 0, mapped, time.thread_time() - began)
