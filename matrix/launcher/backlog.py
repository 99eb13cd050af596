"""The attempts of one group that wait for a slot."""

from collections import deque
from collections.abc import Container, Iterable

from matrix.launcher.loop import NEVER
from matrix.model.launcher_messages import BACKLOG_S, Attempt


class Backlog:
    """First in, first out. The methods that remove attempts unstarted give their ids."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[float, Attempt]] = deque()
        self._low = -1

    def __len__(self) -> int:
        return len(self._waiting)

    def extend(self, attempts: Iterable[Attempt], now: float) -> None:
        deadline = now + BACKLOG_S
        self._waiting += [(deadline, attempt) for attempt in attempts]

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
