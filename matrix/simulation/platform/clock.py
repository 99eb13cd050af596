"""Virtual time, and processes that are generators of the events that they wait for."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator

Action = Callable[[], object]

_SAME_INSTANT = 1 + 1e-13
"""Times this close differ by rounding alone, which must not decide who goes first."""


class Event:
    """Something that happens once."""

    __slots__ = ("has_fired", "waiters")

    def __init__(self) -> None:
        self.has_fired = False
        self.waiters: list[Action] = []


Process = Generator[Event, None, None]


class VirtualClock:
    def __init__(self) -> None:
        self.now = 0.0
        self._timers: list[tuple[float, int, Action]] = []
        self._order = itertools.count()
        self._ready: deque[Action] = deque()
        self._last: dict[Action, None] = {}

    @property
    def instant_end(self) -> float:
        return self.now * _SAME_INSTANT

    def at(self, time: float, action: Action) -> None:
        heapq.heappush(self._timers, (time, next(self._order), action))

    def last(self, action: Action) -> None:
        """Run `action` once, after all else that is due at this instant."""
        self._last[action] = None

    def fire(self, event: Event) -> None:
        event.has_fired = True
        self._ready.extend(event.waiters)
        event.waiters.clear()

    def sleep(self, seconds: float) -> Event:
        event = Event()
        self.at(self.now + seconds, lambda: self.fire(event))
        return event

    def run(self) -> Iterator[None]:
        """Run until nothing is due, and yield after each action."""
        timers, ready, last = self._timers, self._ready, self._last
        while ready or timers or last:
            if ready:
                action = ready.popleft()
            elif last and not (timers and timers[0][0] <= self.instant_end):
                del last[action := next(iter(last))]
            else:
                time, _, action = heapq.heappop(timers)
                self.now = max(self.now, time)
            action()
            yield


class Scope:
    """Processes that can be killed together. Each releases its resources in a `finally`."""

    def __init__(self, clock: VirtualClock) -> None:
        self._clock = clock
        self._processes: dict[Process, Event] = {}
        self._is_killed = False

    def start(self, process: Process) -> Event:
        """Run a process until it first waits, and return the event of its end."""
        ended = self._processes[process] = Event()
        self._resume(process)
        return ended

    def _resume(self, process: Process) -> None:
        if self._is_killed:
            return
        for event in process:
            if not event.has_fired:
                event.waiters.append(lambda: self._resume(process))
                return
        self._clock.fire(self._processes.pop(process))

    def kill(self) -> None:
        self._is_killed = True
        for process in self._processes:
            process.close()
