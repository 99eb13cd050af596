"""Keeping a group's seats filled from its backlog, whether with commands or with function calls."""

import time
from collections.abc import Callable, Container

from matrix.launcher.backlog import Backlog
from matrix.launcher.errors import LaunchError, Starved
from matrix.launcher.loop import Alarm, clock
from matrix.launcher.reports import News
from matrix.model.launcher_messages import Attempt, Define, Ended, Feed, Seat
from matrix.model.outcome import Outcome

Start = Callable[["Group", Seat, Attempt], None]
"""Occupies the seat, or raises LaunchError or Starved."""


class Group:
    """Between events every seat is occupied, and without a seat the backlog is empty."""

    def __init__(
        self,
        definition: Define,
        start: Start,
        news: News,
        alarm: Alarm,
        has_lease: Callable[[], bool],
    ) -> None:
        """The handler of `alarm` must call `return_overdue`."""
        self.definition = definition
        self.backlog = Backlog()
        self.seats = 0
        self._start = start
        self._news = news
        self._alarm = alarm
        self._has_lease = has_lease

    def feed(self, feed: Feed) -> None:
        self.backlog.extend(feed.attempts, clock())
        self.seats += len(feed.seats)
        for seat in feed.seats:
            self.fill(seat)
        if not self.seats or not self._has_lease():
            self.return_all()
        self.backlog.mark_full()
        self._alarm.ring_by(self.backlog.deadline())

    def fill(self, seat: Seat) -> None:
        """Start the next attempt in an empty seat, or else free the seat."""
        while self._has_lease() and (attempt := self.backlog.take()):
            try:
                self._start(self, seat, attempt)
                return
            except LaunchError as error:
                now = time.time()
                outcome = Outcome("launch", error.exit_code, now, now, stderr=error.line)
                self._news.ended(Ended(attempt.id, outcome))
            except Starved:
                self._news.returned([attempt.id])
                self._news.starved()
                break
            finally:
                self._news.urgent |= self.backlog.ran_low()
        self.free(seat)

    def free(self, seat: Seat) -> None:
        self._news.freed(seat.id)
        self.seats -= 1
        if not self.seats:
            self.return_all()

    def return_some(self, attempts: Container[int]) -> None:
        self._news.returned(self.backlog.remove(attempts))

    def return_overdue(self) -> None:
        self._news.returned(self.backlog.remove_overdue(clock()))
        self._alarm.ring_by(self.backlog.deadline())

    def return_all(self) -> None:
        self._news.returned(self.backlog.remove_all())
