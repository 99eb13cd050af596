"""One attempt at one task, from when the task leaves its run queue."""

from collections.abc import Sequence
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
    __slots__ = (
        "chunk",
        "estimate",
        "fused",
        "id",
        "index",
        "inputs",
        "is_waiting",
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
        self.fused: Sequence[FusedCall] = ()
        """The calls that the worker may go on to."""
        self.runner = runner
        self.started: float | None = None
        """The Unix time, once a launcher has reported it."""
        self.inputs: Stamps | None = None
        self.kill_reason: KillReason | None = None
        self.is_waiting = False
        """It has lent its cores."""

    @property
    def number(self) -> int:
        """Counts the task's attempts from 1."""
        return self.task.attempts + 1

    def for_launcher(self, rank_map: RankMap | None) -> Attempt:
        fused = tuple(map(self._fused_attempt, self.fused)) if self.fused else ()
        return Attempt(
            self.id,
            self.index,
            self.number,
            self.values,
            rank_map,
            self.limits,
            self.parent_values,
            fused,
            self.task.chunk * CHUNK_TASKS + self.task.start,
        )

    def fuse(self, calls: list[FusedCall]) -> None:
        self.fused = calls

    def advance(self) -> None:
        """It has gone on to the first of its fused calls."""
        self.task, self.fused = self.fused[0].task, self.fused[1:]
        self.index = self.chunk.indexes[self.task.start]
        self.values = self.chunk.chunk.values(self.task.start, self.index)

    def borrowed(self) -> list[TaskRange]:
        """The tasks that it has taken from the run queue, and has yet to go on to."""
        return [call.task for call in self.fused if call.is_borrowed]

    def _fused_attempt(self, call: FusedCall) -> Attempt:
        index = self.chunk.indexes[call.task.start]
        values = self.chunk.chunk.values(call.task.start, index)
        return Attempt(self.id, index, 1, values, parent_values=call.parent_values)

    def on_started(self, started: float, inputs: Stamps | None) -> None:
        self.started, self.inputs = started, inputs

    def set_waiting(self, is_waiting: bool) -> None:
        self.is_waiting = is_waiting

    def kill(self, reason: KillReason) -> None:
        if self.kill_reason is None:
            self.kill_reason = reason
            self.runner.kill(self.id)
