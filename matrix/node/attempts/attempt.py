"""One attempt at one task, from when the task leaves its run queue."""

import itertools
from collections.abc import Iterator
from typing import Protocol

from matrix.model.events import KillReason
from matrix.model.job import CHUNK_TASKS, Estimate, Limits
from matrix.model.launcher_messages import IN_MEMORY, Attempt, RankMap
from matrix.model.outcome import Stamps
from matrix.model.overrides import over
from matrix.model.records import TaskRange
from matrix.node.queues.inputs import Inputs
from matrix.node.queues.run_queue import RunQueue

MAX_FUSED = 32


class Runner(Protocol):
    """Where an attempt runs: some slots of this node, or a gang."""

    nodes: tuple[str, ...]
    cpus: int
    widths: tuple[int, ...]
    """The cores on each of `nodes`, if there are several."""

    def kill(self, attempt: int) -> None: ...


class LiveAttempt:
    __slots__ = (
        "chunk",
        "estimate",
        "fused",
        "id",
        "index",
        "inputs",
        "kill_reason",
        "limits",
        "overridden",
        "parent_values",
        "queue",
        "runner",
        "started",
        "task",
        "values",
    )

    def __init__(
        self,
        id: int,
        queue: RunQueue,
        task: TaskRange,
        inputs: Inputs,
        runner: Runner,
        parent_values: dict[int, bytes] | None,
    ) -> None:
        self.id = id
        self.queue = queue
        self.task = task
        """A range of one."""
        self.chunk = inputs
        self.parent_values = parent_values
        self.index = inputs.indexes[task.start]
        self.values = inputs.chunk.values(task.start, self.index)
        self.estimate: Estimate | None = inputs.chunk.estimate(task.start)
        self.limits = inputs.chunk.limits.get(task.start)
        self.overridden: Limits | None = None
        if queue.definition != queue.group:
            self.overridden = queue.limits
            self.limits = self.limits and over(queue.limits, self.limits)
        self.fused: list[int] = []
        """The offsets of the calls that the worker may go on to."""
        self.runner = runner
        self.started: float | None = None
        """The Unix time, once a launcher has reported it."""
        self.inputs: Stamps | None = None
        self.kill_reason: KillReason | None = None

    @property
    def number(self) -> int:
        """Counts the task's attempts from 1."""
        return self.task.attempts + 1

    def for_launcher(self, rank_map: RankMap | None) -> Attempt:
        own = self.id, self.index, self.number, self.values, rank_map, self.limits
        return Attempt(*own, self.parent_values, tuple(self._fused_calls()) if self.fused else ())

    def fuse(self) -> None:
        """Only this node can make the next calls ready, so it may run them with no grant."""
        offset, following = self.task.start, self.chunk.chunk.fused
        while len(self.fused) < MAX_FUSED and offset in following:
            self.fused.append(offset := following[offset])

    def advance(self) -> None:
        """It has gone on to the first of its fused calls."""
        offset = self.fused.pop(0)
        self.task = TaskRange(self.task.chunk, offset, offset + 1, spec_id=self.task.spec_id)
        self.index = self.chunk.indexes[offset]

    def _fused_calls(self) -> Iterator[Attempt]:
        chunk, indexes = self.chunk.chunk, self.chunk.indexes
        for parent, offset in itertools.pairwise([self.task.start, *self.fused]):
            given = {self.task.chunk * CHUNK_TASKS + parent: IN_MEMORY}
            values = chunk.values(offset, indexes[offset])
            yield Attempt(self.id, indexes[offset], 1, values, parent_values=given)

    def on_started(self, started: float, inputs: Stamps | None) -> None:
        self.started, self.inputs = started, inputs

    def kill(self, reason: KillReason) -> None:
        if self.kill_reason is None:
            self.kill_reason = reason
            self.runner.kill(self.id)
