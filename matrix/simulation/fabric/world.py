"""Virtual time, and scripts that run in it."""

import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random


class Violation(AssertionError):
    """A promise was broken."""


@dataclass(frozen=True)
class Costs:
    """Seconds. Each delay is drawn from between half and one and a half times its cost."""

    message_s: float = 0.0002
    sync_s: float = 0.0005
    turn_s: float = 0.0001
    """What a daemon gathers before it acts."""
    spawn_s: float = 0.0005
    call_s: float = 0.0002
    """To hand a call to a worker."""
    frame_cpu_s: float = 0.0
    """A daemon does one thing at a time, and each frame in or out keeps it this long."""
    task_cpu_s: float = 0.0
    envelope_cpu_s: float = 0.0
    """For each relayed ping or answer in a frame, in or out."""
    connect_cpu_s: float = 0.0
    """At both ends, with a node's first frame to another."""
    member_cpu_s: float = 0.0
    """For each member of a view, to install it."""
    placement_cpu_s: float = 0.0
    """For each member of a view, to work it out."""
    file_sync_s: float = 0.01
    """To sync a value file."""
    link_bytes_s: float = 1e9
    write_bytes_s: float = 4.7e9
    """These two are rates, and are not drawn."""


class World:
    """The same seed gives the same run."""

    def __init__(self, seed: int, costs: Costs) -> None:
        self.random = Random(seed)
        self.costs = costs
        self.now = 0.0
        self.trace: Callable[[str], None] = lambda line: None
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def after(self, delay_s: float, event: Callable[[], object]) -> None:
        heapq.heappush(self._events, (self.now + delay_s, next(self._order), event))

    def about(self, cost_s: float) -> float:
        return cost_s * (0.5 + self.random.random())

    def note(self, what: str) -> None:
        self.trace(f"{self.now:9.4f} {what}")

    def run(self, seconds: float) -> None:
        end = self.now + seconds
        events = self._events
        while events and events[0][0] <= end:
            self.now, _, event = heapq.heappop(events)
            event()
        self.now = end

    def run_while(self, condition: Callable[[], object]) -> None:
        events = self._events
        while condition():
            self.now, _, event = heapq.heappop(events)
            event()

    def run_until(
        self, what: str, condition: Callable[[], object], within_s: float = math.inf
    ) -> None:
        deadline = self.now + within_s
        while not condition():
            if self.now > deadline:
                raise Violation(f"waited {within_s} s in vain until {what}")
            self.run(0.05)
