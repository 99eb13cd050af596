"""The node's side of its launchers: gathers orders for them, and routes what they report."""

import itertools
import math
from collections import Counter
from collections.abc import Container
from typing import Protocol, cast

from matrix.model.job import JobSpec
from matrix.model.launcher_messages import (
    SLOTS_PER_LAUNCHER,
    Attempt,
    Define,
    Ended,
    Feed,
    FromPiece,
    Gauge,
    Kill,
    LauncherOrder,
    Lease,
    ReadExcerpts,
    Report,
    Retire,
    Shed,
    Slot,
    Stamp,
    Undefine,
)
from matrix.model.outcome import Stamps
from matrix.model.resources import Amount
from zht.clock import Clock

UNUSED_S = 1.0
"""A launcher keeps a group's definition for this long, as the group's next task may be near."""
STARVED_S = 0.5


class SlotOwner(Protocol):
    """Has slots and attempts of one group at one launcher."""

    launcher: int
    job: int
    group: int

    def on_started(self, attempt: int, started: float, inputs: Stamps | None) -> None: ...

    def on_forwarded(self, attempt: int, piece: int, data: bytes) -> None: ...

    def on_ended(self, ends: list[Ended]) -> None: ...

    def on_returned(self, attempts: list[int]) -> None: ...

    def on_lost(self, attempt: int) -> None:
        """The launcher died. The attempt's processes are dead too."""

    def on_freed(self, slot: Slot) -> None: ...

    def on_eviction(self, attempt: int) -> None:
        """The node was evicted, so the launcher is about to be ended, and will report no more."""


class CallOwner(Protocol):
    """A `SlotOwner` whose attempts may be function calls."""

    def on_lent(self, slot: int, attempt: int) -> None: ...

    def on_reclaimed(self, slot: int) -> None: ...


class Launchers:
    def __init__(self, clock: Clock, cores: int, memory_bytes: int = 0) -> None:
        self.count = math.ceil(cores / SLOTS_PER_LAUNCHER)
        self._bytes_each = memory_bytes // max(self.count, 1)
        self._slot_counts = [0] * self.count
        self._orders: dict[int, list[LauncherOrder]] = {}
        self._attempts: dict[int, SlotOwner] = {}
        self._slots: dict[int, tuple[SlotOwner, Slot]] = {}
        self._defined: Counter[tuple[int, int]] = Counter()
        """By launcher and group: how many slots and attempts are there."""
        self._lease = Lease(-math.inf)
        self._has_old_lease: set[int] = set()
        """The launchers that are to be sent the lease."""
        self._tidier = clock.timer(self._undefine_unused)
        self._starvation = clock.timer(lambda: None)

    def __bool__(self) -> bool:
        return bool(self._attempts)

    @property
    def is_starved(self) -> bool:
        """The system has lately refused a launcher a process, a descriptor or memory."""
        return self._starvation.is_set

    def choose(self, need: Amount) -> int:
        """The least busy. But one has all slots with GPUs, as it must end idle workers on them."""
        if need.gpu_parts:
            return self.count - 1
        return min(range(self.count), key=self._slot_counts.__getitem__)

    def feed(
        self, owner: SlotOwner, spec: JobSpec, slots: list[Slot], attempts: list[Attempt]
    ) -> None:
        if not (slots or attempts):
            return
        if (key := (owner.launcher, owner.group)) not in self._defined:
            self._order(owner.launcher, Define(owner.group, owner.job, spec, self._bytes_each))
        self._order(owner.launcher, Feed(owner.group, slots, attempts))
        self._defined[key] += len(slots) + len(attempts)
        self._slot_counts[owner.launcher] += len(slots)
        for slot in slots:
            self._slots[slot.id] = (owner, slot)
        for attempt in attempts:
            self._attempts[attempt.id] = owner

    def resume(self, owner: SlotOwner, slot: Slot) -> None:
        self._order(owner.launcher, Feed(owner.group, [], [], (slot,)))

    def kill(self, attempt: int, *, at_once: bool = False) -> None:
        self._order(self._attempts[attempt].launcher, Kill([attempt], at_once))

    def forward(self, attempt: int, piece: int, data: bytes) -> None:
        self._order(self._attempts[attempt].launcher, FromPiece(attempt, piece, data))

    def running(self, jobs: Container[int]) -> set[int]:
        """The launchers that have attempts of these jobs."""
        return {owner.launcher for owner in self._attempts.values() if owner.job in jobs}

    def ask(self, launcher: int, order: Stamp | ReadExcerpts | Retire | Gauge | Shed) -> None:
        self._order(launcher, order)

    def extend_lease(self, until: float) -> None:
        if until != self._lease.until:
            self._lease = Lease(until)
            self._has_old_lease.update(range(self.count))

    def repeat_lease(self, launcher: int) -> None:
        self._has_old_lease.add(launcher)

    def take_leases(self) -> dict[int, list[LauncherOrder]]:
        """The part of `take_orders` that a blocked turn may take."""
        due, self._has_old_lease = self._has_old_lease, set()
        return {launcher: [self._lease] for launcher in sorted(due)}

    def take_orders(self) -> dict[int, list[LauncherOrder]]:
        orders, self._orders = self._orders, {}
        if self._has_old_lease:
            for launcher, lease in self.take_leases().items():
                orders[launcher] = lease + orders.get(launcher, [])
        return orders

    def on_report(self, report: Report) -> None:
        for attempt, started in report.started:
            self._attempts[attempt].on_started(attempt, started, report.inputs.get(attempt))
        for attempt, piece, data in report.to_forward:
            self._attempts[attempt].on_forwarded(attempt, piece, data)
        for slot, attempt in report.lent:
            self._call_owner(slot).on_lent(slot, attempt)
        for slot in report.reclaimed:
            self._call_owner(slot).on_reclaimed(slot)
        for owner, some in itertools.groupby(report.ended, lambda end: self._attempts[end.attempt]):
            ends = list(some)
            self._take_attempts(owner, [end.attempt for end in ends])
            owner.on_ended(ends)
        for owner, ids in itertools.groupby(report.returned, self._attempts.__getitem__):
            self._take_attempts(owner, returned := list(ids))
            owner.on_returned(returned)
        for slot in report.freed:
            self._free(slot)
        if report.starved:
            self._starvation.set(STARVED_S)

    def on_replaced(self, launcher: int) -> None:
        for attempt, owner in list(self._attempts.items()):
            if owner.launcher == launcher:
                self._take_attempts(owner, [attempt])
                owner.on_lost(attempt)
        for slot in [s for s, (owner, _) in self._slots.items() if owner.launcher == launcher]:
            self._free(slot)
        self._orders.pop(launcher, None)
        self.repeat_lease(launcher)
        self._defined = Counter({key: n for key, n in self._defined.items() if key[0] != launcher})

    def on_eviction(self) -> None:
        for attempt, owner in self._attempts.items():
            owner.on_eviction(attempt)

    def _order(self, launcher: int, order: LauncherOrder) -> None:
        self._orders.setdefault(launcher, []).append(order)

    def _call_owner(self, slot: int) -> CallOwner:
        owner, _ = self._slots[slot]
        return cast(CallOwner, owner)  # Only calls lend, and a gang runs none.

    def _take_attempts(self, owner: SlotOwner, attempts: list[int]) -> None:
        for attempt in attempts:
            del self._attempts[attempt]
        self._count_down(owner, len(attempts))

    def _free(self, slot_id: int) -> None:
        owner, slot = self._slots.pop(slot_id)
        self._slot_counts[owner.launcher] -= 1
        self._count_down(owner, 1)
        owner.on_freed(slot)

    def _count_down(self, owner: SlotOwner, count: int) -> None:
        key = (owner.launcher, owner.group)
        self._defined[key] -= count
        if not self._defined[key]:
            self._tidier.set_within(UNUSED_S)

    def _undefine_unused(self) -> None:
        for launcher, group in [key for key, count in self._defined.items() if not count]:
            del self._defined[launcher, group]
            self._order(launcher, Undefine(group))
