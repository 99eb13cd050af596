"""What a report is made from, and how a million of them are kept."""

import heapq
import math
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

SLOWEST = 5
_OVERLAP_S = 0.05
"""A multi-node task's times come from several clocks, and may reach this far into its successor."""


class TimedAttempt(Struct, frozen=True, gc=False):
    task: int
    """Any number by which the caller can name the task later."""
    nodes: tuple[str, ...]
    widths: tuple[int, ...]
    """The attempt's cores on each of those nodes."""
    started: float
    ended: float
    """Not before `started`."""
    has_failed: bool = False
    hosts: tuple[str, ...] = ()
    """The host of each node, or none if they are not known."""

    @property
    def seconds(self) -> float:
        return self.ended - self.started


class NodeAttempts:
    """The attempts of one node name, in columns. In each epoch it may be on another host."""

    def __init__(self) -> None:
        self.tasks = array("q")
        self.widths = array("i")
        self.starts = array("d")
        self.ends = array("d")
        self.failures = bytearray()
        self.hosts: list[str] = []
        self._slack_s = 0.0

    def add(self, attempt: TimedAttempt, width: int, host: str) -> None:
        self.tasks.append(attempt.task)
        self.widths.append(width)
        self.starts.append(attempt.started)
        self.ends.append(attempt.ended)
        self.failures.append(attempt.has_failed)
        self.hosts.append(sys.intern(host))
        if len(attempt.nodes) > 1:
            self._slack_s = _OVERLAP_S

    def assign_lanes(self, lanes: int, lane_cores: int) -> Iterator[tuple[int, list[int]]]:
        """Yields each entry in order of start, with the lanes that it takes.

        More than `lanes` are used if need be. Results name no core. But a slot goes straight from
        one task to the next, so a task takes the lane that came free most recently, and an unused
        lane only when there is no other.
        """
        starts, ends, widths = self.starts, self.ends, self.widths
        free: list[int] = []
        busy: list[tuple[float, list[int]]] = []
        used = 0
        for entry in sorted(range(len(starts)), key=starts.__getitem__):
            start, need = starts[entry], widths[entry] // lane_cores
            while busy and (
                busy[0][0] <= start
                or (len(free) + max(0, lanes - used) < need and busy[0][0] <= start + self._slack_s)
            ):
                free += heapq.heappop(busy)[1]
            taken = free[-need:]
            del free[-need:]
            if fresh := need - len(taken):
                taken += range(used, used + fresh)
                used += fresh
            heapq.heappush(busy, (ends[entry], taken))
            yield entry, taken


class JobAttempts:
    def __init__(self, attempts: Iterable[TimedAttempt]) -> None:
        self.nodes: defaultdict[str, NodeAttempts] = defaultdict(NodeAttempts)
        self.seconds = array("d")
        slowest: list[tuple[float, int, TimedAttempt]] = []
        for attempt in attempts:
            seconds = attempt.seconds
            self.seconds.append(seconds)
            if len(slowest) < SLOWEST or seconds > slowest[0][0]:
                entry = (seconds, -len(self.seconds), attempt)
                slowest = sorted([*slowest, entry])[-SLOWEST:]
            hosts = attempt.hosts or ("",) * len(attempt.nodes)
            for name, width, host in zip(attempt.nodes, attempt.widths, hosts, strict=True):
                self.nodes[name].add(attempt, width, host)
        self.slowest = [attempt for *_, attempt in reversed(slowest)]
        self.began = min((min(node.starts) for node in self.nodes.values()), default=0.0)
        self.ended = max((max(node.ends) for node in self.nodes.values()), default=0.0)
        self.widths = {width for node in self.nodes.values() for width in node.widths}
        self.lane_cores = math.gcd(*self.widths) or 1
