"""Time for state machines: whoever drives them says what time it is."""

import heapq
import itertools
import math
from collections.abc import Callable


class Agenda:
    def __init__(self, now: float) -> None:
        self.now = now
        self._heap: list[tuple[float, int, Alarm]] = []
        self._order = itertools.count()

    def alarm(self, ring: Callable[[], None]) -> "Alarm":
        return Alarm(self, ring)

    def next_due(self) -> float:
        heap = self._heap
        while heap and heap[0][2].due != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

    def advance(self, now: float) -> None:
        self.now = now
        while self.next_due() <= now:
            alarm = heapq.heappop(self._heap)[2]
            alarm.cancel()
            alarm.ring()

    def add(self, alarm: "Alarm") -> None:
        heapq.heappush(self._heap, (alarm.due, next(self._order), alarm))


class Alarm:
    """Rings once each time that it is set."""

    __slots__ = ("_agenda", "due", "ring")

    def __init__(self, agenda: Agenda, ring: Callable[[], None]) -> None:
        self._agenda = agenda
        self.ring = ring
        self.due = math.inf

    @property
    def is_set(self) -> bool:
        return self.due != math.inf

    def set(self, delay_s: float) -> None:
        self.due = self._agenda.now + delay_s
        self._agenda.add(self)

    def set_within(self, delay_s: float) -> None:
        """As `set`, unless it would ring sooner anyway."""
        if self._agenda.now + delay_s < self.due:
            self.set(delay_s)

    def cancel(self) -> None:
        self.due = math.inf
