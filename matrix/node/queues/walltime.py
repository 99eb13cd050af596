"""A node's term: the time for which a batch system lets it run."""

import math

from msgspec.structs import replace

from matrix.model.job import Estimate, JobSpec
from matrix.model.records import PARKED, Lot
from matrix.node.queues.run_queue import Inputs, Share
from matrix.node.queues.run_queues import Shares
from zht.clock import Agenda

FRESH = 0.9
"""So much of a term is still left when a new allocation starts its first tasks."""
PARKED_AT_ONCE = 4096


class Term:
    def __init__(self, agenda: Agenda, left_s: float, whole_s: float) -> None:
        self._agenda = agenda
        self._end = agenda.now + left_s
        self._whole_s = whole_s

    def park(self, shares: Shares, share: Share) -> None:
        """Move the first tasks aside, for as long as the term's end would cut them off."""
        for _ in range(PARKED_AT_ONCE):
            if (lot := next(share.upcoming(), None)) is None:
                return
            inputs = shares.inputs(share, lot.chunk)
            if inputs is None or not self._dooms(share.spec, inputs.chunk.estimate(lot.start)):
                return
            are_alike = len(inputs.chunk.estimates or ()) <= 1
            lot = share.queue.take_from(lot, len(lot) if are_alike else 1)
            share.queue.add([replace(lot, worker=PARKED)])

    def in_time(self, share: Share, lot: Lot, inputs: Inputs, count: int) -> int:
        """How many of a lot's first `count` tasks come before any that would be cut off."""
        offsets = range(lot.start, lot.stop)[:count]
        doomed = (at for at in offsets if self._dooms(share.spec, inputs.chunk.estimate(at)))
        return next(doomed, offsets.stop) - lot.start

    def _dooms(self, spec: JobSpec, estimate: Estimate | None) -> bool:
        """Whether a task should be left for the next term.

        One that is predicted to outlast any term is tried anyway, unless its timeout says the
        same: the prediction may be wrong.
        """
        seconds = longest_s(spec, estimate)
        is_tried_anyway = seconds > FRESH * self._whole_s and spec.timeout_s is None
        return self._agenda.now + seconds > self._end and not (spec.restartable or is_tried_anyway)


def longest_s(spec: JobSpec, estimate: Estimate | None) -> float:
    """How long an attempt should take at most; infinity if nothing says."""
    return min(spec.timeout_s or math.inf, (estimate and estimate.upper_s) or math.inf)
