"""Keeping a group's slots filled from its backlog, whether with commands or with function calls."""

import time
from collections.abc import Callable, Container

from matrix.launcher.backlog import Backlog
from matrix.launcher.errors import LaunchError, Starved
from matrix.launcher.loop import Timer, clock
from matrix.launcher.reports import News
from matrix.model.launcher_messages import Attempt, Define, Ended, Feed, Slot
from matrix.model.outcome import Outcome

Start = Callable[["Group", Slot, Attempt], None]
"""Occupies the slot, or raises LaunchError or Starved."""


class Group:
    """Between events every slot is occupied, and without a slot the backlog is empty."""

    def __init__(
        self,
        definition: Define,
        start: Start,
        news: News,
        timer: Timer,
        has_lease: Callable[[], bool],
    ) -> None:
        """The handler of `timer` must call `return_overdue`."""
        self.definition = definition
        self.backlog = Backlog()
        self.slots = 0
        self._start = start
        self._news = news
        self._timer = timer
        self._has_lease = has_lease

    def feed(self, feed: Feed) -> None:
        self.backlog.extend(feed.attempts, clock())
        self.slots += len(feed.slots)
        for slot in feed.slots:
            self.fill(slot)
        if not self.slots or not self._has_lease():
            self.return_all()
        self.backlog.mark_full()
        self._timer.ring_by(self.backlog.deadline())

    def fill(self, slot: Slot) -> None:
        """Start the next attempt in an empty slot, or else free the slot."""
        while self._has_lease() and (attempt := self.backlog.take()):
            try:
                self._start(self, slot, attempt)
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
        self.free(slot)

    def free(self, slot: Slot) -> None:
        self._news.freed(slot.id)
        self.slots -= 1
        if not self.slots:
            self.return_all()

    def return_some(self, attempts: Container[int]) -> None:
        self._news.returned(self.backlog.remove(attempts))

    def return_overdue(self) -> None:
        self._news.returned(self.backlog.remove_overdue(clock()))
        self._timer.ring_by(self.backlog.deadline())

    def return_all(self) -> None:
        self._news.returned(self.backlog.remove_all())
