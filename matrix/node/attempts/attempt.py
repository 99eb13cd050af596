"""One attempt at one task, from when it leaves the queue."""

from collections.abc import Callable

from matrix.model.job import Estimate
from matrix.model.launcher_messages import Attempt, Team
from matrix.model.records import Lot
from matrix.node.queues.run_queue import Inputs, Share


class Run:
    __slots__ = (
        "cpus",
        "estimate",
        "id",
        "index",
        "is_killed",
        "kill",
        "lot",
        "nodes",
        "offset",
        "share",
        "started",
        "values",
        "widths",
    )

    def __init__(self, id: int, share: Share, lot: Lot, offset: int, inputs: Inputs) -> None:
        self.id = id
        self.share = share
        self.lot = lot.part(offset, offset + 1)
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

    def attempt(self, team: Team | None) -> Attempt:
        return Attempt(self.id, self.index, self.lot.attempts + 1, self.values, team)
