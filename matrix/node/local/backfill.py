"""Backfill: within one scheduling pass, what a later task may take without delaying an earlier."""

import math
from collections.abc import Callable, Iterable

from matrix.model.launcher_messages import Slot
from matrix.model.resources import CORES, Amount
from matrix.node.local.slots import SlotAllocator
from matrix.planning.backfill import Shadow, Usage, shadow


class BackfillWindow:
    """`usage` gives the resources that are in use, each with the latest time of its release."""

    def __init__(
        self, slots: SlotAllocator, now: float, usage: Callable[[], Iterable[Usage]]
    ) -> None:
        self._slots = slots
        self._now = now
        self._usage = usage
        self._protected = Amount()
        self._without_shadow: list[tuple[Amount, float]] = []
        """The arguments of calls to `protect` whose shadows have not been computed yet."""
        self._shadows: list[Shadow] = []
        self.is_contested = False
        """Something that was served earlier in this pass has to wait."""

    def available(self, longest_s: float = math.inf) -> Amount:
        """What a task may take if it ends within this time."""
        free = self._slots.free
        if self.is_contested and free[CORES]:
            self._compute_shadows()
            for at, extra in self._shadows:
                if self._now + longest_s > at:
                    free &= extra
        return free

    def take(self, need: Amount, longest_s: float = math.inf) -> Slot:
        slot = self._slots.take(need, self.available(longest_s) if need.gpu_shares else None)
        self._charge(self._slots.amount_of(slot.id), longest_s)
        return slot

    def resume(self, slot: int, cores: Amount) -> Slot:
        self._charge(cores, math.inf)
        return self._slots.resume(slot)

    def _charge(self, need: Amount, longest_s: float) -> None:
        self._shadows = [
            Shadow(at, extra - need if self._now + longest_s > at else extra)
            for at, extra in self._shadows
        ]

    def protect(self, need: Amount, not_before: float = 0.0) -> None:
        """A task has to wait for `need`, and nothing that is served after it may delay it."""
        self.is_contested = True
        self._without_shadow.append((need, not_before))

    def wait_s(self, need: Amount) -> float:
        return shadow(self._now, self._slots.free, self._usage(), need).at - self._now

    def _compute_shadows(self) -> None:
        """Only when asked: a shadow costs a sort, and a full node never needs one."""
        for need, not_before in self._without_shadow:
            if self._slots.capacity // (self._protected + need):
                self._protected += need
                at, extra = shadow(self._now, self._slots.free, self._usage(), self._protected)
                self._shadows.append(Shadow(max(at, not_before), extra))
        self._without_shadow.clear()
