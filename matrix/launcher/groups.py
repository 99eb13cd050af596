"""Keeping a group's slots filled from its backlog, whether with commands or with function calls."""

from collections import deque
from collections.abc import Callable, Container, Iterable

from matrix.launcher.errors import LaunchError, Starved
from matrix.launcher.loop import NEVER, Timer, clock
from matrix.launcher.reports import Reporter
from matrix.model.launcher_messages import BACKLOG_S, Attempt, Define, Ended, Feed, Slot
from matrix.model.outcome import Outcome

StartAttempt = Callable[["Group", Slot, Attempt], None]
"""Begins to start the attempt in the slot, or raises LaunchError or Starved."""


class Backlog:
    """The attempts of one group that wait for a slot, first in, first out.

    The `remove` methods return the ids of the attempts that they removed.
    """

    def __init__(self) -> None:
        self._waiting: deque[tuple[float, Attempt]] = deque()
        """Pairs of a deadline and an attempt."""
        self._low = -1

    def __len__(self) -> int:
        return len(self._waiting)

    def extend(self, attempts: Iterable[Attempt], now: float) -> None:
        deadline = now + BACKLOG_S
        self._waiting += [(deadline, attempt) for attempt in attempts]

    def put_first(self, attempt: Attempt) -> None:
        self._waiting.appendleft((min(self.deadline(), clock() + BACKLOG_S), attempt))

    def take(self) -> Attempt | None:
        return self._waiting.popleft()[1] if self._waiting else None

    def take_many(self, count: int) -> list[Attempt]:
        return [self._waiting.popleft()[1] for _ in range(count)]

    def mark_full(self) -> None:
        self._low = len(self._waiting) // 2 if self._waiting else -1

    def ran_low(self) -> bool:
        """True once after each `mark_full`: when half of what was waiting then is gone."""
        if len(self._waiting) > self._low:
            return False
        self._low = -1
        return True

    def deadline(self) -> float:
        return self._waiting[0][0] if self._waiting else NEVER

    def remove_overdue(self, now: float) -> list[int]:
        overdue = []
        while self._waiting and self._waiting[0][0] <= now:
            overdue.append(self._waiting.popleft()[1].id)
        return overdue

    def remove_all(self) -> list[int]:
        return self.remove_overdue(NEVER)

    def remove(self, ids: Container[int]) -> list[int]:
        removed = [attempt.id for _, attempt in self._waiting if attempt.id in ids]
        if removed:
            self._waiting = deque(entry for entry in self._waiting if entry[1].id not in ids)
        return removed


class Group:
    """The slots and the backlog that this launcher has for the tasks of one job and spec.

    Between events every slot is occupied, and a group without a slot has an empty backlog.
    """

    def __init__(
        self,
        definition: Define,
        start: StartAttempt,
        reporter: Reporter,
        timer: Timer,
        has_lease: Callable[[], bool],
    ) -> None:
        """The handler of `timer` must call `return_overdue`."""
        self.definition = definition
        self.backlog = Backlog()
        self.slots = 0
        """Without those that are lent."""
        self.gpu_slots: dict[int, Slot] = {}
        """By id: those that have GPUs, lent or not."""
        self._lent: dict[int, Callable[[Slot], None]] = {}
        """By slot: what to call when it is resumed."""
        self._start = start
        self._reporter = reporter
        self._timer = timer
        self._has_lease = has_lease

    def feed(self, feed: Feed) -> None:
        self.backlog.extend(feed.attempts, clock())
        self.slots += len(feed.slots)
        for slot in feed.resumed:
            if on_resumed := self._lent.pop(slot.id, None):
                self.slots += 1
                on_resumed(slot)
        for slot in feed.slots:
            if slot.gpu_ids:
                self.gpu_slots[slot.id] = slot
            self.fill(slot)
        if not self.slots or not self._has_lease():
            self.return_all()
        self.backlog.mark_full()
        self._timer.fire_by(self.backlog.deadline())

    def fill(self, slot: Slot) -> None:
        """Start the next attempt in an empty slot, or else free the slot."""
        while attempt := self.next_for(slot):
            try:
                self._start(self, slot, attempt)
                return
            except LaunchError as error:
                now = self._reporter.now()
                outcome = Outcome("launch", error.exit_code, now, now, stderr=error.stderr_line)
                self._reporter.ended(Ended(attempt.id, outcome))
            except Starved:
                self._reporter.returned([attempt.id])
                self._reporter.starved()
                break
            finally:
                if self.backlog.ran_low():
                    self._reporter.mark_urgent()
        self.free(slot)

    def next_for(self, slot: Slot) -> Attempt | None:
        return self.backlog.take() if self._has_lease() and slot.id not in self._lent else None

    def is_lent(self, slot: Slot) -> bool:
        return slot.id in self._lent

    def lend(self, slot: Slot, attempt: int, on_resumed: Callable[[Slot], None]) -> None:
        self._reporter.lent(slot.id, attempt)
        self._lent[slot.id] = on_resumed
        self._count_down()

    def pass_on(self, slot: Slot, *, is_starved: bool) -> None:
        """Refill a slot, unless the node was short of what its last attempt needed to start."""
        if is_starved:
            self._reporter.starved()
            self.free(slot)
        else:
            self.fill(slot)

    def free(self, slot: Slot) -> None:
        self._reporter.freed(slot.id)
        self.gpu_slots.pop(slot.id, None)
        if self._lent.pop(slot.id, None) is None:
            self._count_down()

    def _count_down(self) -> None:
        self.slots -= 1
        if not self.slots:
            self.return_all()

    def return_some(self, attempts: Container[int]) -> None:
        self._reporter.returned(self.backlog.remove(attempts))

    def return_overdue(self) -> None:
        self._reporter.returned(self.backlog.remove_overdue(clock()))
        self._timer.fire_by(self.backlog.deadline())

    def return_all(self) -> None:
        self._reporter.returned(self.backlog.remove_all())
