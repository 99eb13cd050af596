"""One attempt at one task, from when it leaves the queue."""

from collections.abc import Callable

from matrix.model.job import Estimate
from matrix.model.launcher_messages import Attempt, RankMap
from matrix.model.records import TaskRange
from matrix.node.queues.run_queue import Inputs, RunQueue


class Run:
    __slots__ = (
        "cpus",
        "estimate",
        "id",
        "index",
        "is_killed",
        "kill",
        "nodes",
        "offset",
        "share",
        "started",
        "task_range",
        "values",
        "widths",
    )

    def __init__(
        self, id: int, share: RunQueue, task_range: TaskRange, offset: int, inputs: Inputs
    ) -> None:
        self.id = id
        self.share = share
        self.task_range = task_range.part(offset, offset + 1)
        self.offset = offset
        self.index = inputs.indexes[offset]
        self.values = inputs.chunk.values(offset, self.index)
        self.estimate: Estimate | None = inputs.chunk.estimate(offset)
        self.nodes: tuple[str, ...] = ()
        self.cpus = 0
        self.widths: tuple[int, ...] = ()
        self.started: float | None = None
        self.is_killed = False
        self.kill: Callable[[Run], None] | None = None
        """Set by whoever launches it."""

    def attempt(self, rank_map: RankMap | None) -> Attempt:
        return Attempt(self.id, self.index, self.task_range.attempts + 1, self.values, rank_map)
