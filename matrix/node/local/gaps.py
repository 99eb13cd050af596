"""Fills the memory that the next task of `--mem auto` is too large for, with a later task."""

import itertools
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from matrix.model.records import TaskRange
from matrix.model.resources import CORES, MEMORY, Amount
from matrix.model.states import NoLane
from matrix.node.local.backfill import BackfillWindow
from matrix.node.local.memory import predicted_bytes
from matrix.node.local.memory_guard import MemoryGuard
from matrix.node.queues.ranges import position
from matrix.node.queues.run_queue import RunQueue

LOOK_AHEAD = 32
MOST_PASSES = 4
"""Once so many tasks have passed it, the node's memory is left to come free for the first."""


class _Passed(NamedTuple):
    position: int
    times: int = 0
    tried_bytes: int = 0
    """No later task fitted into this much."""


class MemoryGaps:
    def __init__(self, guard: MemoryGuard) -> None:
        self._guard = guard
        self._passed: WeakKeyDictionary[RunQueue, _Passed] = WeakKeyDictionary()

    def fill(
        self, queue: RunQueue, need: Amount, window: BackfillWindow, start: Callable[[], object]
    ) -> None:
        """The queue's first task does not fit. `start` starts the one at the queue's front."""
        first, room = next(queue.upcoming(), None), window.available()
        if first is None or room[CORES] < need[CORES] or not _may_be_passed(queue, first):
            return
        passed = self._passed.get(queue)
        if passed is None or passed.position != position(first):
            passed = _Passed(position(first))
        if room[MEMORY] <= passed.tried_bytes:
            return
        while passed.times < MOST_PASSES and (place := self._best_fit(queue, need, window)):
            ahead, before = queue.tasks.take_first(slice(place)), queue.attempts
            start()
            queue.tasks.add(ahead)
            if queue.attempts == before:
                break
            passed = passed._replace(times=passed.times + queue.attempts - before)
        self._passed[queue] = passed._replace(tried_bytes=window.available()[MEMORY])

    def _best_fit(self, queue: RunQueue, need: Amount, window: BackfillWindow) -> int:
        """The place in the queue of the largest task that fits, or 0."""
        room = window.available()
        places = (
            (tasks, at) for tasks in queue.upcoming() for at in range(tasks.start, tasks.stop)
        )
        small = []
        for place, (tasks, at) in enumerate(itertools.islice(places, LOOK_AHEAD)):
            inputs = queue.inputs.get(tasks.chunk)
            estimate = inputs.chunk.estimate(at) if inputs else None
            if 0 < (predicted := predicted_bytes(estimate)) <= room[MEMORY]:
                small.append((-predicted, place, tasks, estimate))
        for _, place, tasks, estimate in sorted(small):
            if room // self._guard.sized(queue, need, tasks, estimate):
                return place
        return 0


def _may_be_passed(queue: RunQueue, first: TaskRange) -> bool:
    """Not if the job has chosen an order or a plan, nor a task that has lost an attempt."""
    is_plain = (
        queue.tasks.count(NoLane.ANY_SLOT) == queue.startable and first.lane == NoLane.ANY_SLOT
    )
    is_ordered = first.start_order or queue.fill or queue.spec.demand.max_cpus
    return is_plain and not (is_ordered or first.attempts)
