"""Allocates slots. It is the one place where a node's resources are promised."""

import itertools

from matrix.model.launcher_messages import Slot
from matrix.model.resources import CORES, GPUS, MEMORY, Amount
from matrix.model.settings import NodeSettings
from matrix.node.local.pinning import Pinning


class SlotAllocator:
    def __init__(self, node: NodeSettings) -> None:
        self.capacity = node.capacity
        self.free = node.capacity
        self._pinning = Pinning(node)
        self._ids = itertools.count(1)
        self._taken: dict[int, Amount] = {}

    def take(self, need: Amount) -> Slot:
        assert self.free // need, "resources would be promised twice"
        self.free -= need
        cpu_ids, gpu_ids = self._pinning.take(need[CORES], need[GPUS])
        slot = Slot(next(self._ids), need[CORES], cpu_ids, gpu_ids, need[MEMORY])
        self._taken[slot.id] = need
        return slot

    def release(self, slot: Slot) -> None:
        self.free += self._taken.pop(slot.id)
        self._pinning.release(slot.cpu_ids, slot.gpu_ids)
