"""One attempt at one task, from when the task leaves its run queue."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

from matrix.model.estimate import Estimate
from matrix.model.events import KillReason
from matrix.model.job import CHUNK_TASKS, Limits
from matrix.model.launcher_messages import Attempt, RankMap
from matrix.model.outcome import Stamps
from matrix.model.overrides import over
from matrix.model.records import TaskRange
from matrix.node.attempts.fusion import FusedCall
from matrix.node.queues.inputs import Inputs
from matrix.node.queues.run_queue import RunQueue


class Runner(Protocol):
    """Where an attempt runs: some slots of this node, or a gang."""

    nodes: tuple[str, ...]
    cpus: int
    widths: tuple[int, ...]
    """The cores on each of `nodes`, if there are several."""
    auto_bytes: int
    """What `--mem auto` has reserved for the attempt, or else 0."""

    def kill(self, attempt: int) -> None: ...


class LiveAttempt:
    """The attempt at the task `offset` of `tasks`, which all left the run queue together."""

    # Most attempts never change these, so they cost nothing to begin.
    parent_values: dict[int, bytes] | None = None
    overridden: Limits | None = None
    fused: Sequence[FusedCall] = ()
    """The calls that the worker may go on to."""
    started: float | None = None
    """The Unix time, once a launcher has reported it."""
    input_stamps: Stamps | None = None
    kill_reason: KillReason | None = None
    is_waiting = False
    """It has lent its cores."""
    latest_end = math.inf
    """By the node's clock, once a slot group has fed it."""

    def __init__(
        self,
        id: int,
        queue: RunQueue,
        tasks: TaskRange,
        offset: int,
        inputs: Inputs,
        runner: Runner,
    ) -> None:
        self.id = id
        self.queue = queue
        self.tasks = tasks
        self.offset = offset
        self.inputs = inputs
        self.runner = runner
        if queue.definition != queue.group:
            self.overridden = queue.limits

    @property
    def task(self) -> TaskRange:
        """A range of one."""
        return self.tasks.part(self.offset, self.offset + 1)

    @property
    def index(self) -> int:
        return self.inputs.indexes[self.offset]

    @property
    def values(self) -> list[bytes]:
        return self.inputs.chunk.values(self.offset, self.index)

    @property
    def estimate(self) -> Estimate | None:
        return self.inputs.chunk.estimate(self.offset)

    @property
    def limits(self) -> Limits | None:
        own = self.inputs.chunk.limits.get(self.offset)
        return over(self.overridden, own) if own and self.overridden else own

    @property
    def number(self) -> int:
        """Counts the task's attempts from 1."""
        return self.tasks.attempts + 1

    def for_launcher(self, rank_map: RankMap | None) -> Attempt:
        tasks, offset, chunk = self.tasks, self.offset, self.inputs.chunk
        index = self.inputs.indexes[offset]
        return Attempt(
            self.id,
            index,
            tasks.attempts + 1,
            chunk.values(offset, index),
            rank_map,
            self.limits if chunk.limits else None,
            self.parent_values,
            tuple(map(self._fused_attempt, self.fused)) if self.fused else (),
            tasks.chunk * CHUNK_TASKS + offset,
        )

    def set_parent_values(self, parent_values: dict[int, bytes] | None) -> None:
        self.parent_values = parent_values

    def on_fed(self, latest_end: float) -> None:
        self.latest_end = latest_end

    def fuse(self, calls: list[FusedCall]) -> None:
        self.fused = calls

    def advance(self) -> None:
        """It has gone on to the first of its fused calls."""
        self.tasks, self.fused = self.fused[0].task, self.fused[1:]
        self.offset = self.tasks.start

    def borrowed(self) -> list[TaskRange]:
        """The tasks that it has taken from the run queue, and has yet to go on to."""
        return [call.task for call in self.fused if call.is_borrowed]

    def _fused_attempt(self, call: FusedCall) -> Attempt:
        index = self.inputs.indexes[call.task.start]
        values = self.inputs.chunk.values(call.task.start, index)
        return Attempt(self.id, index, 1, values, parent_values=call.parent_values)

    def on_started(self, started: float, input_stamps: Stamps | None) -> None:
        self.started, self.input_stamps = started, input_stamps

    def set_waiting(self, is_waiting: bool) -> None:
        self.is_waiting = is_waiting

    def kill(self, reason: KillReason) -> None:
        if self.kill_reason is None:
            self.kill_reason = reason
            self.runner.kill(self.id)


def as_ranges(attempts: list[LiveAttempt]) -> Iterator[TaskRange]:
    """Their tasks. Neighbours that began together are joined again."""
    first = last = attempts[0]
    for attempt in attempts[1:]:
        if attempt.tasks is not last.tasks or attempt.offset != last.offset + 1:
            yield first.tasks.part(first.offset, last.offset + 1)
            first = attempt
        last = attempt
    yield first.tasks.part(first.offset, last.offset + 1)
