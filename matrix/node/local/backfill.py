"""What is left of a node for each of those who wait for it, as they are served in order."""

import math
from collections.abc import Callable, Iterable

from matrix.model.launcher_messages import Slot
from matrix.model.resources import CORES, Amount
from matrix.node.local.slots import SlotAllocator
from matrix.planning.backfill import Shadow, Usage, shadow


class BackfillWindow:
    """Lasts for one pass down the line. Whoever is served later cannot delay whoever waits."""

    def __init__(
        self, ledger: SlotAllocator, now: float, holds: Callable[[], Iterable[Usage]]
    ) -> None:
        self._ledger = ledger
        self._now = now
        self._holds = holds
        self._kept = Amount()
        self._unreckoned: list[tuple[Amount, float]] = []
        self._shadows: list[Shadow] = []
        self.is_contested = False
        """Somebody who was served earlier is waiting."""

    def available(self, longest_s: float = math.inf) -> Amount:
        """What a task may take that ends within this time."""
        free = self._ledger.free
        if self.is_contested and free[CORES]:
            self._reckon()
            for at, extra in self._shadows:
                if self._now + longest_s > at:
                    free &= extra
        return free

    def take(self, need: Amount, longest_s: float = math.inf) -> Slot:
        self._shadows = [
            Shadow(at, extra - need if self._now + longest_s > at else extra)
            for at, extra in self._shadows
        ]
        return self._ledger.take(need)

    def keep(self, need: Amount, not_before: float = 0.0) -> None:
        """Protect a task that has to wait."""
        self.is_contested = True
        self._unreckoned.append((need, not_before))

    def wait_s(self, need: Amount) -> float:
        return shadow(self._now, self._ledger.free, self._holds(), need).at - self._now

    def _reckon(self) -> None:
        """Shadows cost a sort, and a full node never needs them."""
        for need, not_before in self._unreckoned:
            if self._ledger.capacity // (self._kept + need):
                self._kept += need
                at, extra = shadow(self._now, self._ledger.free, self._holds(), self._kept)
                self._shadows.append(Shadow(max(at, not_before), extra))
        self._unreckoned.clear()
