"""The core ledger: the one place where a node's resources are promised."""

import heapq
import itertools

from matrix.model.launching import Seat
from matrix.model.resources import CORES, GPUS, MEMORY, Amount
from matrix.model.settings import NodeSettings


class Ledger:
    def __init__(self, node: NodeSettings) -> None:
        self.capacity = node.capacity
        self.free = node.capacity
        self._cpu_ids = sorted(node.cpu_ids)
        self._gpu_ids = sorted(node.gpu_ids)
        self._ids = itertools.count(1)
        self._taken: dict[int, Amount] = {}

    def take(self, need: Amount) -> Seat:
        assert self.free // need, "resources would be promised twice"
        self.free -= need
        cpu_count = need[CORES] if self._cpu_ids else 0
        cpu_ids = tuple(heapq.heappop(self._cpu_ids) for _ in range(cpu_count))
        gpu_ids = tuple(heapq.heappop(self._gpu_ids) for _ in range(need[GPUS]))
        seat = Seat(next(self._ids), need[CORES], cpu_ids, gpu_ids, need[MEMORY])
        self._taken[seat.id] = need
        return seat

    def release(self, seat: Seat) -> None:
        self.free += self._taken.pop(seat.id)
        for cpu in seat.cpu_ids:
            heapq.heappush(self._cpu_ids, cpu)
        for gpu in seat.gpu_ids:
            heapq.heappush(self._gpu_ids, gpu)
