"""Keeps a node from starting tasks that the end of its allocation would cut off."""

import math

from matrix.model.events import Deferred, spans_of
from matrix.model.job import Estimate, JobSpec
from matrix.model.records import TaskRange
from matrix.model.settings import FRESH
from matrix.node.events import EventLog
from matrix.node.queues.inputs import Inputs
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import RunQueues
from zht.clock import Clock

AT_ONCE_S, AT_ONCE = 5.0, 0.02
"""A task has had all of a node's time, if it began within either: seconds, or a part of that."""
DEFERRED_AT_ONCE = 4096


class WalltimeLimit:
    def __init__(self, clock: Clock, events: EventLog, queues: RunQueues) -> None:
        self._clock = clock
        self._events = events
        self._queues = queues
        self._end = self._whole_s = self._had_s = math.inf

    @property
    def is_set(self) -> bool:
        return self._end != math.inf

    @property
    def left_s(self) -> float:
        return self._end - self._clock.now

    def set(self, left_s: float, whole_s: float) -> None:
        self._end, self._whole_s, self._had_s = self._clock.now + left_s, whole_s, left_s

    def has_outlasted(self, queue: RunQueue, seconds: float) -> bool:
        """Whether the end has cut off an attempt that would fare no better in any allocation."""
        had_all = seconds >= self._had_s - max(AT_ONCE_S, AT_ONCE * self._had_s)
        is_longest = queue.placement.next_s <= self._whole_s + 1
        is_fair = self.left_s <= 0 and had_all and seconds > self._whole_s / 2
        return is_fair and is_longest and not queue.spec.restartable

    def defer_first(self, queue: RunQueue) -> None:
        """Defer the queue's first tasks, up to one that would finish in time."""
        deferred: list[TaskRange] = []
        shortest_s = math.inf
        while len(deferred) < DEFERRED_AT_ONCE and (tasks := next(queue.upcoming(), None)):
            inputs = self._queues.inputs(queue, tasks.chunk)
            if not (inputs and self._must_wait(queue, inputs.chunk.estimate(tasks.start))):
                break
            shortest_s = min(shortest_s, longest_s(queue.spec, inputs.chunk.estimate(tasks.start)))
            are_alike = len(inputs.chunk.estimates or ()) <= 1
            deferred.append(queue.tasks.take_from(tasks, len(tasks) if are_alike else 1))
        if deferred:
            self._queues.defer(queue, deferred, shortest_s)
            self._events.add(Deferred(self._events.now, queue.job, spans_of(deferred)))

    def count_in_time(self, queue: RunQueue, tasks: TaskRange, inputs: Inputs, count: int) -> int:
        """How many of a range's first `count` tasks come before any that would be cut off."""
        offsets = range(tasks.start, tasks.stop)[:count]
        late = (at for at in offsets if self._must_wait(queue, inputs.chunk.estimate(at)))
        return next(late, offsets.stop) - tasks.start

    def _must_wait(self, queue: RunQueue, estimate: Estimate | None) -> bool:
        """Whether a task should be left for a node with more time.

        A task that is predicted to outlast any allocation is tried anyway, as the prediction may be
        wrong. One whose timeout is that long is not.
        """
        spec, most_s = queue.spec, max(self._whole_s, queue.placement.elsewhere_s)
        seconds = longest_s(spec, estimate)
        is_tried_anyway = seconds >= FRESH * most_s and spec.timeout_s is None
        return self._clock.now + seconds > self._end and not (spec.restartable or is_tried_anyway)


def longest_s(spec: JobSpec, estimate: Estimate | None) -> float:
    """How long an attempt should take at most; infinity if nothing says."""
    return min(spec.timeout_s or math.inf, (estimate and estimate.upper_s) or math.inf)
