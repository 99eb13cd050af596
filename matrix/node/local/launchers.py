"""A node's side of its launchers: what each one has, and whom its news is for."""

import math
from collections import Counter
from typing import Protocol

from matrix.model.job import JobSpec
from matrix.model.launcher_messages import (
    SLOTS_PER_LAUNCHER,
    Attempt,
    Define,
    Ended,
    Feed,
    Kill,
    Lease,
    Order,
    Relayed,
    Report,
    Slot,
    Undefine,
)
from zht.clock import Clock

UNUSED_S = 1.0
"""What a launcher has worked out for a group is kept this long, as its next task may be near."""


class SlotOwner(Protocol):
    """Has slots and attempts of one group at one launcher."""

    launcher: int
    job: int
    group: int

    def on_started(self, attempt: int, started: float) -> None: ...

    def on_relay(self, attempt: int, piece: int, data: bytes) -> None: ...

    def on_ended(self, ended: Ended) -> None: ...

    def on_returned(self, attempt: int) -> None: ...

    def on_lost(self, attempt: int) -> None:
        """The launcher died. The attempt's processes are dead too."""

    def on_freed(self, slot: Slot) -> None: ...


def launcher_count(cores: int) -> int:
    return math.ceil(cores / SLOTS_PER_LAUNCHER)


class Launchers:
    def __init__(self, clock: Clock, cores: int) -> None:
        self._tidier = clock.timer(self._undefine_unused)
        self.slot_counts = [0] * launcher_count(cores)
        self._orders: list[list[Order]] = [[] for _ in self.slot_counts]
        self._attempts: dict[int, SlotOwner] = {}
        self._slots: dict[int, tuple[SlotOwner, Slot]] = {}
        self._defined: Counter[tuple[int, int]] = Counter()
        """By launcher and group: how many slots and attempts are there."""
        self._lease = Lease(-math.inf)

    def __bool__(self) -> bool:
        return bool(self._attempts)

    def least_busy_first(self) -> list[int]:
        return sorted(range(len(self.slot_counts)), key=self.slot_counts.__getitem__)

    def feed(
        self, owner: SlotOwner, spec: JobSpec, slots: list[Slot], attempts: list[Attempt]
    ) -> None:
        if not (slots or attempts):
            return
        orders, key = self._orders[owner.launcher], (owner.launcher, owner.group)
        if key not in self._defined:
            orders.append(Define(owner.group, owner.job, spec))
        orders.append(Feed(owner.group, slots, attempts))
        self._defined[key] += len(slots) + len(attempts)
        self.slot_counts[owner.launcher] += len(slots)
        for slot in slots:
            self._slots[slot.id] = (owner, slot)
        for attempt in attempts:
            self._attempts[attempt.id] = owner

    def kill(self, attempt: int, *, at_once: bool = False) -> None:
        self._orders[self._attempts[attempt].launcher].append(Kill([attempt], at_once))

    def relay(self, attempt: int, piece: int, data: bytes) -> None:
        self._orders[self._attempts[attempt].launcher].append(Relayed(attempt, piece, data))

    def extend_lease(self, until: float) -> None:
        if until != self._lease.until:
            self._lease = Lease(until)
            for orders in self._orders:
                orders.insert(0, self._lease)

    def take_orders(self) -> list[tuple[int, list[Order]]]:
        taken = [(launcher, orders) for launcher, orders in enumerate(self._orders) if orders]
        for launcher, _ in taken:
            self._orders[launcher] = []
        return taken

    def on_report(self, report: Report) -> None:
        for attempt, started in report.started:
            self._attempts[attempt].on_started(attempt, started)
        for attempt, piece, data in report.relays:
            self._attempts[attempt].on_relay(attempt, piece, data)
        for ended in report.ended:
            self._take_attempt(ended.attempt).on_ended(ended)
        for attempt in report.returned:
            self._take_attempt(attempt).on_returned(attempt)
        for slot in report.freed:
            self._free(slot)

    def on_replaced(self, launcher: int) -> None:
        """A launcher died, what it had started is dead, and a new one stands in its place."""
        for attempt in [a for a, owner in self._attempts.items() if owner.launcher == launcher]:
            self._take_attempt(attempt).on_lost(attempt)
        for slot in [s for s, (owner, _) in self._slots.items() if owner.launcher == launcher]:
            self._free(slot)
        self._orders[launcher] = [self._lease]
        self._defined = Counter({key: n for key, n in self._defined.items() if key[0] != launcher})

    def _take_attempt(self, attempt: int) -> SlotOwner:
        owner = self._attempts.pop(attempt)
        self._count_down(owner)
        return owner

    def _free(self, slot_id: int) -> None:
        owner, slot = self._slots.pop(slot_id)
        self.slot_counts[owner.launcher] -= 1
        self._count_down(owner)
        owner.on_freed(slot)

    def _count_down(self, owner: SlotOwner) -> None:
        key = (owner.launcher, owner.group)
        self._defined[key] -= 1
        if not self._defined[key]:
            self._tidier.set_within(UNUSED_S)

    def _undefine_unused(self) -> None:
        for key in [key for key, count in self._defined.items() if not count]:
            del self._defined[key]
            self._orders[key[0]].append(Undefine(key[1]))
