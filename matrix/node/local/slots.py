"""Allocates slots. It is the one place where a node's resources are promised."""

import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from matrix.model.gpu_shares import GpuShare, best_fit
from matrix.model.launcher_messages import Slot
from matrix.model.resources import CORES, GPUS, MEMORY, Amount
from matrix.model.settings import NodeSettings
from matrix.node.local.pinning import Pinning


class SlotAllocator:
    def __init__(self, node: NodeSettings) -> None:
        self.capacity = node.capacity
        self.cpu_model = node.cpu_model
        self.free = node.capacity
        self._pinning = Pinning(node)
        self._ids = itertools.count(1)
        self._taken: dict[int, tuple[Amount, Slot]] = {}
        """By slot: what it has now."""

    def take(self, need: Amount, room: Amount | None = None) -> Slot:
        """`room` is the part of what is free that a share of a GPU must keep to."""
        assert self.free // need, "resources would be promised twice"
        if need.gpu_shares:
            return self._take_with_share(need, room or self.free)
        self.free -= need
        cpu_ids, gpu_ids = self._pinning.take(need[CORES], need[GPUS])
        slot = Slot(next(self._ids), need[CORES], cpu_ids, gpu_ids, need[MEMORY])
        self._taken[slot.id] = need, slot
        return slot

    def _take_with_share(self, need: Amount, room: Amount) -> Slot:
        """On the fullest shared GPU that has room. Only if none has is an idle one opened."""
        [share], cores = need.gpu_shares, need[CORES]
        allowed = {left.gpu for left in room.gpu_shares if left.parts >= share.parts}
        if left := best_fit(share.parts, (s for s in self.free.gpu_shares if s.gpu in allowed)):
            gpu_ids: tuple[str, ...] = (left.gpu,)
            cpu_ids = self._pinning.take_cpus(cores, gpu_ids)
        else:
            cpu_ids, gpu_ids = self._pinning.take(cores, 1)
        placed = Amount(need.counts, (GpuShare(share.parts, gpu_ids[0]),))
        self.free -= placed
        slot = Slot(next(self._ids), cores, cpu_ids, gpu_ids, need[MEMORY], share.parts)
        self._taken[slot.id] = placed, slot
        return slot

    def shrink(self, slot: Slot, need: Amount) -> Slot:
        """Exchange the slot for one that is no larger. A share stays on its GPU."""
        had = self.amount_of(slot.id)
        self.release(slot)
        return self.take(need, had)

    def taken(self) -> Iterator[Slot]:
        return (slot for _, slot in self._taken.values())

    def amount_of(self, slot_id: int) -> Amount:
        """What the slot has now. A share names its GPU."""
        return self._taken[slot_id][0]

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
        is_shared = slot.gpu_share and any(s.gpu in slot.gpu_ids for s in self.free.gpu_shares)
        self._pinning.release(slot.cpu_ids, () if is_shared else slot.gpu_ids)
