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


class Attempt(Struct, frozen=True, gc=False):
    task: int
    """Any number by which the caller can name the task later."""
    nodes: tuple[str, ...]
    widths: tuple[int, ...]
    """Its cores on each of those nodes."""
    started: float
    ended: float
    has_failed: bool = False
    hosts: tuple[str, ...] = ()
    """The host of each node, or none if they are not known."""

    @property
    def seconds(self) -> float:
        return max(0.0, self.ended - self.started)  # A clock may have been set back.


class NodeLog:
    """What ran under one node name, in columns. In each epoch that may be on another host."""

    def __init__(self) -> None:
        self.tasks = array("q")
        self.widths = array("i")
        self.starts = array("d")
        self.ends = array("d")
        self.failures = bytearray()
        self.hosts: list[str] = []
        self.slack_s = 0.0

    def slot(self, rows: int, row_cores: int) -> Iterator[tuple[int, list[int]]]:
        """Each entry, in order of start, with the rows that it takes: more than `rows` if need be.

        Results name no core. But a slot goes straight from one task to the next, so a task takes
        the row that came free most recently, and an unused row only when there is no other.
        """
        starts, ends, widths = self.starts, self.ends, self.widths
        free: list[int] = []
        busy: list[tuple[float, list[int]]] = []
        used = 0
        for entry in sorted(range(len(starts)), key=starts.__getitem__):
            start, need = starts[entry], widths[entry] // row_cores
            while busy and (
                busy[0][0] <= start
                or (len(free) + max(0, rows - used) < need and busy[0][0] <= start + self.slack_s)
            ):
                free += heapq.heappop(busy)[1]
            taken = free[-need:]
            del free[-need:]
            if fresh := need - len(taken):
                taken += range(used, used + fresh)
                used += fresh
            heapq.heappush(busy, (ends[entry], taken))
            yield entry, taken


class Log:
    def __init__(self, attempts: Iterable[Attempt]) -> None:
        self.nodes: defaultdict[str, NodeLog] = defaultdict(NodeLog)
        self.seconds = array("d")
        slowest: list[tuple[float, int, Attempt]] = []
        for attempt in attempts:
            seconds = attempt.seconds
            self.seconds.append(seconds)
            if len(slowest) < SLOWEST or seconds > slowest[0][0]:
                entry = (seconds, -len(self.seconds), attempt)
                slowest = sorted([*slowest, entry])[-SLOWEST:]
            hosts = attempt.hosts or ("",) * len(attempt.nodes)
            for name, width, host in zip(attempt.nodes, attempt.widths, hosts, strict=True):
                node = self.nodes[name]
                node.tasks.append(attempt.task)
                node.widths.append(width)
                node.starts.append(attempt.started)
                node.ends.append(max(attempt.started, attempt.ended))
                node.failures.append(attempt.has_failed)
                node.hosts.append(sys.intern(host))
                if len(attempt.nodes) > 1:
                    node.slack_s = _OVERLAP_S
        self.slowest = [attempt for *_, attempt in reversed(slowest)]
        self.began = min((min(node.starts) for node in self.nodes.values()), default=0.0)
        self.ended = max((max(node.ends) for node in self.nodes.values()), default=0.0)
        self.widths = {width for node in self.nodes.values() for width in node.widths}
        self.worker_cores = math.gcd(*self.widths) or 1
