"""The core ledger: the one place where a node's resources are promised."""

import itertools

from matrix.model.launcher_messages import Seat
from matrix.model.resources import CORES, GPUS, MEMORY, Amount
from matrix.model.settings import NodeSettings
from matrix.node.local.pinning import Pinning


class Ledger:
    def __init__(self, node: NodeSettings) -> None:
        self.capacity = node.capacity
        self.free = node.capacity
        self._pinning = Pinning(node)
        self._ids = itertools.count(1)
        self._taken: dict[int, Amount] = {}

    def take(self, need: Amount) -> Seat:
        assert self.free // need, "resources would be promised twice"
        self.free -= need
        cpu_ids, gpu_ids = self._pinning.take(need[CORES], need[GPUS])
        seat = Seat(next(self._ids), need[CORES], cpu_ids, gpu_ids, need[MEMORY])
        self._taken[seat.id] = need
        return seat

    def release(self, seat: Seat) -> None:
        self.free += self._taken.pop(seat.id)
        self._pinning.release(seat.cpu_ids, seat.gpu_ids)
