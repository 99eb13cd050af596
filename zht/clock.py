"""Time for state machines: whoever drives them says what time it is."""

import heapq
import itertools
import math
from collections.abc import Callable

_LEAST_PRUNED = 64


class Clock:
    def __init__(self, now: float) -> None:
        self.now = now
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._prune_at = _LEAST_PRUNED

    def timer(self, callback: Callable[[], None]) -> "Timer":
        return Timer(self, callback)

    def next_due(self) -> float:
        heap = self._heap
        while heap and heap[0][2].due != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

    def advance(self, now: float) -> None:
        self.now = now
        while self.next_due() <= now:
            timer = heapq.heappop(self._heap)[2]
            timer.cancel()
            timer.callback()

    def skip_to(self, now: float) -> None:
        """Move on, and leave the timers that are due for the next `advance`."""
        self.now = now

    def add(self, timer: "Timer") -> None:
        heap = self._heap
        heapq.heappush(heap, (timer.due, next(self._order), timer))
        # A cancelled timer would otherwise keep its owner alive until its old time, an hour on.
        if len(heap) >= self._prune_at:
            heap[:] = [entry for entry in heap if entry[2].due == entry[0]]
            heapq.heapify(heap)
            self._prune_at = max(_LEAST_PRUNED, 2 * len(heap))


class Timer:
    """Runs its callback once when it is due. Setting it again replaces the due time."""

    __slots__ = ("_clock", "callback", "due")

    def __init__(self, clock: Clock, callback: Callable[[], None]) -> None:
        self._clock = clock
        self.callback = callback
        self.due = math.inf

    @property
    def is_set(self) -> bool:
        return self.due != math.inf

    def set(self, delay_s: float) -> None:
        self.due = self._clock.now + delay_s
        self._clock.add(self)

    def set_within(self, delay_s: float) -> None:
        """As `set`, unless the timer is already due sooner."""
        if self._clock.now + delay_s < self.due:
            self.set(delay_s)

    def cancel(self) -> None:
        self.due = math.inf
