"""The function tasks that wait for other tasks, and have lent this node their cores meanwhile.

Each is a process, so their number must be bounded. But a task that is deeper than all of them may
always start. The deepest task that waits anywhere can therefore have its children run on any node.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from matrix.model.launcher_messages import Slot
from matrix.model.resources import CORES, GPUS, MEMORY, Amount
from matrix.node.local.slots import SlotAllocator
from matrix.node.queues.run_queue import RunQueue
from zht.clock import Clock

PER_CORE, AT_LEAST, BYTES_EACH = 8, 32, 128 << 20
"""So many may wait, if the node has this much memory for each, before only deeper ones start."""
SETTLE_S = 0.25
"""For this long after a task has begun to wait, or a child has ended, deeper tasks or a reclaim
are probably on their way. Meanwhile a depth has at most one task for each core."""
_UNLIMITED = sys.maxsize


class Waiter(NamedTuple):
    queue: RunQueue
    priority: int
    """When it began to wait."""
    slot: int
    cores: Amount
    kept: Amount
    """The rest of its slot."""
    resume: Callable[[Slot], None]


class WaitingTasks:
    def __init__(self, clock: Clock, slots: SlotAllocator) -> None:
        self._slots = slots
        self._most = max(AT_LEAST, PER_CORE * slots.capacity[CORES])
        if memory_bytes := slots.capacity[MEMORY]:
            self._most = min(self._most, memory_bytes // BYTES_EACH)
        self._all: dict[int, Waiter] = {}
        """By slot, as is `reclaiming`."""
        self.reclaiming: dict[int, Waiter] = {}
        """Those that want their cores back, in the order in which they asked."""
        self._cores: Counter[int] = Counter()
        """By depth. It has no zeros."""
        self._priorities: Counter[int] = Counter()
        self._deepest = self._top_priority = 0
        self._kept: Counter[str] = Counter()
        """By resource: how many of them keep some. It has no zeros."""
        self._settling = clock.timer(lambda: None)

    def __len__(self) -> int:
        return len(self._all)

    def __contains__(self, slot: object) -> bool:
        return slot in self._all

    def add(self, waiter: Waiter) -> None:
        self._all[waiter.slot] = waiter
        self._count(waiter, 1)
        self.expect_more()

    def on_reclaim(self, slot: int) -> None:
        self.reclaiming[slot] = self._all[slot]

    def remove(self, slot: int) -> bool:
        """Returns whether it was reclaiming."""
        self._count(self._all.pop(slot), -1)
        return self.reclaiming.pop(slot, None) is not None

    def _count(self, waiter: Waiter, sign: int) -> None:
        self._cores += Counter({waiter.queue.spec.depth: sign * waiter.cores[CORES]})
        self._priorities += Counter({waiter.priority: sign})
        self._deepest = max(self._cores, default=0)
        self._top_priority = max(self._priorities, default=0)
        self._kept += Counter(dict.fromkeys(waiter.kept.names(), sign))

    def expect_more(self) -> None:
        if self._all:
            self._settling.set(SETTLE_S)

    def room_for(self, queue: RunQueue) -> int:
        """How many of the queue's tasks may start, given that they too may come to wait."""
        spec, need = queue.spec, queue.need
        if not self._all or spec.python is None or spec.depth > self._deepest or need is None:
            return _UNLIMITED
        room = self._most - len(self._all)
        if self._settling.is_set and spec.priority <= self._top_priority:
            cores = self._slots.capacity[CORES] - self._cores.get(spec.depth, 0)
            room = min(room, cores // need[CORES] - queue.slots)
        # The last of what waiting tasks keep is left for their children.
        if room > 0 and (scarce := self._kept.keys() & need.names()):
            shares = need.gpu_shares if GPUS in scarce else ()
            wanted = Amount({name: need[name] for name in scarce}, shares)
            room = min(room, self._slots.free // wanted - 1)
        return max(0, room)

    def shut_out(self, queue: RunQueue) -> list[str]:
        """The resources that its tasks cannot get here before some task above them has ended."""
        if not (self._all and queue.spec.depth and queue.need):
            return []
        above = (one.kept for one in self._all.values() if one.queue.spec.depth < queue.spec.depth)
        return (self._slots.capacity - sum(above, Amount())).short_of(queue.need)

    def not_kept(self) -> Amount:
        """What the node has, without what they keep."""
        return self._slots.capacity - sum((one.kept for one in self._all.values()), Amount())

    def keep_from(self, needs: Iterable[Amount | None]) -> bool:
        """Whether any of these can be met only after some task that waits here has ended."""
        if not self._kept:
            return False
        rest = self.not_kept()
        return any(need and rest.short_of(need) for need in needs)

    def refused(self, queues: Iterable[RunQueue]) -> frozenset[int]:
        """The groups of these queues for whose tasks there is no room."""
        return frozenset(queue.group for queue in queues if not self.room_for(queue))
