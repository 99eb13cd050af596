"""What this node holds of one group: the tasks of one job and kind."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from matrix.model.job import MAX_SPECS, Chunk, JobSpec
from matrix.model.records import Cancels, TaskRange
from matrix.model.resources import Amount
from matrix.model.states import NoLane
from matrix.node.queues.ranges import RangeQueue

CHUNKS_KEPT = 8
CHUNKS_KEPT_IN_ORDER = 128
"""Tasks that start in their turns come from all of the job's chunks at once."""


class Inputs(NamedTuple):
    chunk: Chunk
    indexes: list[int]


class RunQueue:
    spec: JobSpec
    """Set once the share is fetched, as is the next."""
    need: Amount | None
    """What a task takes of this node, if it can run here by itself."""

    def __init__(self, job: int, spec_id: int) -> None:
        self.job = job
        self.spec_id = spec_id
        self.group = job * MAX_SPECS + spec_id
        self.is_fetched = False
        self.is_wide = False
        """No single node can run a task."""
        self.unplaceable_since: float | None = None
        self.empty_since: float | None = None
        self.queue = RangeQueue()
        self.cancels = Cancels()
        self.inputs: dict[int, Inputs | None] = {}
        """None while a chunk is being fetched."""
        self.awaited: Amount | None = None
        """What its next task waits for, which may be more than `need`."""
        self.runs = 0
        """Tasks that have left the queue to run."""
        self.slots = 0
        """How many of them may be running at once: slots, or gangs."""
        self.mean_s: float | None = None
        self.failed = 0
        self.busy: set[int] = set()
        """The workers that have a task running."""
        self.streak = 0
        """Attempts in a row that failed at once."""
        self.acquitted_by: list[str] = []
        self.is_held = False
        """The node is on trial for it, or set aside, and starts only samples."""
        self.is_on_trial = False
        self.steals = self.backoffs = 0
        """Since its last result."""

    @property
    def precedence(self) -> tuple[int, int]:
        return -self.spec.priority, self.job

    @property
    def startable(self) -> int:
        """How many of its queued tasks could start now, given room."""
        return self.queue.count(NoLane.SAMPLE) if self.is_held else self.queue.startable(self.busy)

    @property
    def stealable(self) -> int:
        """Any node but the accused can run a peer's sample, which must not wait for a busy one."""
        return self.queue.count(NoLane.ANY_SLOT) + (
            0 if self.is_on_trial else self.queue.count(NoLane.SAMPLE)
        )

    @property
    def unparked(self) -> int:
        return len(self.queue) - self.queue.count(NoLane.DEFERRED)

    def upcoming(self) -> Iterator[TaskRange]:
        ranges = self.queue.upcoming(self.busy)
        return (
            itertools.takewhile(lambda task_range: task_range.lane == NoLane.SAMPLE, ranges)
            if self.is_held
            else ranges
        )

    def keep(self, chunk: int, inputs: Inputs | None) -> None:
        """In place of the oldest inputs that are not about to be used."""
        if len(self.inputs) >= CHUNKS_KEPT:
            soon = {
                task_range.chunk: task_range.start_order
                for task_range in itertools.islice(self.upcoming(), 2)
            }
            if len(self.inputs) >= CHUNKS_KEPT_IN_ORDER or not any(soon.values()):
                idle = (n for n, kept in self.inputs.items() if kept and n not in soon)
                self.inputs.pop(next(idle, chunk), None)
        self.inputs[chunk] = inputs
