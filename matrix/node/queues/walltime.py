"""A node's walltime: the time for which a batch system lets it run."""

import math

from msgspec.structs import replace

from matrix.model.job import Estimate, JobSpec
from matrix.model.records import TaskRange
from matrix.model.states import NoLane
from matrix.node.queues.run_queue import Inputs, RunQueue
from matrix.node.queues.run_queues import RunQueues
from zht.clock import Clock

FRESH = 0.9
"""So much of a walltime is still left when a new allocation starts its first tasks."""
PARKED_AT_ONCE = 4096


class WalltimeLimit:
    def __init__(self, clock: Clock, left_s: float, whole_s: float) -> None:
        self._clock = clock
        self._end = clock.now + left_s
        self._whole_s = whole_s

    def park(self, shares: RunQueues, share: RunQueue) -> None:
        """Move the first tasks aside, for as long as the walltime's end would cut them off."""
        for _ in range(PARKED_AT_ONCE):
            if (task_range := next(share.upcoming(), None)) is None:
                return
            inputs = shares.inputs(share, task_range.chunk)
            if inputs is None or not self._dooms(
                share.spec, inputs.chunk.estimate(task_range.start)
            ):
                return
            are_alike = len(inputs.chunk.estimates or ()) <= 1
            task_range = share.queue.take_from(task_range, len(task_range) if are_alike else 1)
            share.queue.add([replace(task_range, lane=NoLane.DEFERRED)])

    def in_time(self, share: RunQueue, task_range: TaskRange, inputs: Inputs, count: int) -> int:
        """How many of a range's first `count` tasks come before any that would be cut off."""
        offsets = range(task_range.start, task_range.stop)[:count]
        doomed = (at for at in offsets if self._dooms(share.spec, inputs.chunk.estimate(at)))
        return next(doomed, offsets.stop) - task_range.start

    def _dooms(self, spec: JobSpec, estimate: Estimate | None) -> bool:
        """Whether a task should be left for the next walltime.

        One that is predicted to outlast any walltime is tried anyway, unless its timeout says the
        same: the prediction may be wrong.
        """
        seconds = longest_s(spec, estimate)
        is_tried_anyway = seconds > FRESH * self._whole_s and spec.timeout_s is None
        return self._clock.now + seconds > self._end and not (spec.restartable or is_tried_anyway)


def longest_s(spec: JobSpec, estimate: Estimate | None) -> float:
    """How long an attempt should take at most; infinity if nothing says."""
    return min(spec.timeout_s or math.inf, (estimate and estimate.upper_s) or math.inf)
