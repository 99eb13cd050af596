"""A node's side of its launchers: what each one has, and whom its news is for."""

import math
from collections import Counter
from typing import Protocol

from matrix.model.job import JobSpec
from matrix.model.launcher_messages import (
    SEATS_PER_LAUNCHER,
    Attempt,
    Define,
    Ended,
    Feed,
    Kill,
    Lease,
    Order,
    Relayed,
    Report,
    Seat,
    Undefine,
)
from zht.clock import Agenda

UNUSED_S = 1.0
"""What a launcher has worked out for a group is kept this long, as its next task may be near."""


class Lodger(Protocol):
    """Has seats and attempts of one group at one launcher."""

    launcher: int
    job: int
    group: int

    def on_started(self, attempt: int, started: float) -> None: ...

    def on_relay(self, attempt: int, piece: int, data: bytes) -> None: ...

    def on_ended(self, ended: Ended) -> None: ...

    def on_returned(self, attempt: int) -> None: ...

    def on_lost(self, attempt: int) -> None:
        """The launcher died. The attempt's processes are dead too."""

    def on_freed(self, seat: Seat) -> None: ...


def launcher_count(cores: int) -> int:
    return math.ceil(cores / SEATS_PER_LAUNCHER)


class Launchers:
    def __init__(self, agenda: Agenda, cores: int) -> None:
        self._tidier = agenda.alarm(self._undefine_unused)
        self.seat_counts = [0] * launcher_count(cores)
        self._orders: list[list[Order]] = [[] for _ in self.seat_counts]
        self._attempts: dict[int, Lodger] = {}
        self._seats: dict[int, tuple[Lodger, Seat]] = {}
        self._defined: Counter[tuple[int, int]] = Counter()
        """By launcher and group: how many seats and attempts are there."""
        self._lease = Lease(-math.inf)

    def __bool__(self) -> bool:
        return bool(self._attempts)

    def least_busy_first(self) -> list[int]:
        return sorted(range(len(self.seat_counts)), key=self.seat_counts.__getitem__)

    def feed(
        self, lodger: Lodger, spec: JobSpec, seats: list[Seat], attempts: list[Attempt]
    ) -> None:
        if not (seats or attempts):
            return
        orders, key = self._orders[lodger.launcher], (lodger.launcher, lodger.group)
        if key not in self._defined:
            orders.append(Define(lodger.group, lodger.job, spec))
        orders.append(Feed(lodger.group, seats, attempts))
        self._defined[key] += len(seats) + len(attempts)
        self.seat_counts[lodger.launcher] += len(seats)
        for seat in seats:
            self._seats[seat.id] = (lodger, seat)
        for attempt in attempts:
            self._attempts[attempt.id] = lodger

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
        for seat in report.freed:
            self._free(seat)

    def on_replaced(self, launcher: int) -> None:
        """A launcher died, what it had started is dead, and a new one stands in its place."""
        for attempt in [a for a, lodger in self._attempts.items() if lodger.launcher == launcher]:
            self._take_attempt(attempt).on_lost(attempt)
        for seat in [s for s, (lodger, _) in self._seats.items() if lodger.launcher == launcher]:
            self._free(seat)
        self._orders[launcher] = [self._lease]
        self._defined = Counter({key: n for key, n in self._defined.items() if key[0] != launcher})

    def _take_attempt(self, attempt: int) -> Lodger:
        lodger = self._attempts.pop(attempt)
        self._count_down(lodger)
        return lodger

    def _free(self, seat_id: int) -> None:
        lodger, seat = self._seats.pop(seat_id)
        self.seat_counts[lodger.launcher] -= 1
        self._count_down(lodger)
        lodger.on_freed(seat)

    def _count_down(self, lodger: Lodger) -> None:
        key = (lodger.launcher, lodger.group)
        self._defined[key] -= 1
        if not self._defined[key]:
            self._tidier.set_within(UNUSED_S)

    def _undefine_unused(self) -> None:
        for key in [key for key, count in self._defined.items() if not count]:
            del self._defined[key]
            self._orders[key[0]].append(Undefine(key[1]))
