"""Allocates slots. It is the one place where a node's resources are promised."""

import itertools

from msgspec.structs import replace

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
        self._taken: dict[int, tuple[Amount, Slot]] = {}
        """By slot: what it has now."""

    def take(self, need: Amount) -> Slot:
        assert self.free // need, "resources would be promised twice"
        self.free -= need
        cpu_ids, gpu_ids = self._pinning.take(need[CORES], need[GPUS])
        slot = Slot(next(self._ids), need[CORES], cpu_ids, gpu_ids, need[MEMORY])
        self._taken[slot.id] = need, slot
        return slot

    def lend(self, slot_id: int) -> None:
        """Free the slot's cores, and keep the rest."""
        need, slot = self._taken[slot_id]
        cores = Amount({CORES: slot.cores})
        self.free += cores
        self._pinning.release(slot.cpu_ids, ())
        self._taken[slot_id] = need - cores, replace(slot, cpu_ids=())

    def resume(self, slot_id: int) -> Slot:
        kept, slot = self._taken[slot_id]
        cores = Amount({CORES: slot.cores})
        assert self.free // cores, "cores would be promised twice"
        self.free -= cores
        slot = replace(slot, cpu_ids=self._pinning.take_cpus(slot.cores, slot.gpu_ids))
        self._taken[slot_id] = kept + cores, slot
        return slot

    def release(self, slot: Slot) -> None:
        need, slot = self._taken.pop(slot.id)
        self.free += need
        self._pinning.release(slot.cpu_ids, slot.gpu_ids)
