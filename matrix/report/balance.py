"""How a job's attempts were spread over its workers and over time.

A worker is one task's room on a node: the widest group of cores that every task is a multiple of.
Its time is the sum of its attempts, which compares no two clocks. Only the job's time does.

When a job goes on in another epoch, a node's workers pass to the next node of its name: counting
them twice would show as idle the cores that the job no longer had. But each host has its own lane.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from matrix.formats.places import Place, by_number
from matrix.report.attempts import Attempt, Log, NodeLog

COLUMNS = 240
"""The job's time is cut into this many slices."""
MAX_PLACED = 4000
"""Past this, single tasks are too thin to see, and the page too large to send."""


class Spread(NamedTuple):
    minimum: float
    mean: float
    median: float
    maximum: float
    span: float


class Placed(NamedTuple):
    task: int
    rows: list[int]
    start: float
    end: float
    has_failed: bool
    place: Place


@dataclass(slots=True)
class Worker:
    seconds: float = 0.0
    first: float = 0.0
    last: float = 0.0
    is_used: bool = False

    @property
    def gaps(self) -> float:
        """The time between its tasks."""
        return self.last - self.first - self.seconds


@dataclass(slots=True)
class _Band:
    """What one node ran on one host, with a row for each worker that it used."""

    rows: dict[int, int] = field(default_factory=dict)
    """By worker."""
    busy: list[list[float]] = field(default_factory=list)
    failed: set[tuple[int, int]] = field(default_factory=set)
    placed: list[Placed] = field(default_factory=list)


def spread(values: Sequence[float]) -> Spread | None:
    if not values:
        return None
    low, high = min(values), max(values)
    return Spread(low, statistics.fmean(values), statistics.median(values), high, high - low)


class Balance:
    """Times count from the first start. A node that `cores` lacks has as many as it ever used."""

    def __init__(
        self,
        attempts: Iterable[Attempt],
        cores: Mapping[str, int],
        hosts: Mapping[str, str] | None = None,
    ) -> None:
        """`hosts` says where the nodes of `cores` were."""
        self.log = log = Log(attempts)
        self.seconds = log.ended - log.began
        self.lanes: dict[Place, int] = {}
        """How many rows each has in the timeline, from the top."""
        self.workers: list[Worker] = []
        self.cores = 0
        self.busy: list[list[float]] = []
        """By row and slice: the share spent on tasks. Empty for a row that had none."""
        self.failed: set[tuple[int, int]] = set()
        """The rows and slices in which an attempt failed."""
        self.placed: list[Placed] = []
        """Every piece of every attempt, or none if they are too many."""
        self._is_few = sum(len(node.tasks) for node in log.nodes.values()) <= MAX_PLACED
        for name in sorted({*cores, *log.nodes}, key=by_number):
            place = Place(name, (hosts or {}).get(name, ""))
            self._add(place, log.nodes.get(name, NodeLog()), cores.get(name, 0))
        self.task_time = spread(log.seconds)
        self.worker_time = spread([one.seconds for one in self.workers] if log.seconds else [])

    @property
    def utilisation(self) -> float | None:
        """The share of the cores' time that was spent in attempts."""
        used = sum(worker.seconds for worker in self.workers) * self.log.worker_cores
        return used / (self.cores * self.seconds) if self.seconds else None

    @property
    def nodes(self) -> int:
        return len({place.node for place in self.lanes})

    @property
    def hosts(self) -> list[str]:
        return sorted({place.host for place in self.lanes if place.host})

    def cores_in_use(self) -> list[float]:
        """The mean in each slice."""
        rows = filter(None, self.busy)
        return [sum(column) * self.log.worker_cores for column in zip(*rows, strict=True)]

    def _add(self, committed: Place, node: NodeLog, cores: int) -> None:
        """`committed` is where the node was when it had those `cores`."""
        began, each = self.log.began, self.log.worker_cores
        scale = COLUMNS * (1 - 1e-9) / (self.seconds or 1)
        workers: list[Worker] = []
        bands: defaultdict[str, _Band] = defaultdict(_Band)
        for entry, taken in node.slot(cores // each, each):
            start, end = node.starts[entry] - began, node.ends[entry] - began
            band = bands[node.hosts[entry]]
            for number in taken:
                if number == len(workers):
                    workers.append(Worker(first=start, is_used=True))
                if number not in band.rows:
                    band.rows[number] = len(band.busy)
                    band.busy.append([0.0] * COLUMNS)
                worker = workers[number]
                since = max(start, worker.last)  # Where clocks overlap, time counts once.
                worker.last = max(end, since)
                worker.seconds += worker.last - since
                _cover(band.busy[band.rows[number]], since * scale, worker.last * scale)
            if has_failed := bool(node.failures[entry]):
                band.failed.update((band.rows[number], int(end * scale)) for number in taken)
            if self._is_few:
                rows = sorted(band.rows[number] for number in taken)
                place = Place(committed.node, node.hosts[entry])
                band.placed.append(Placed(node.tasks[entry], rows, start, end, has_failed, place))
        unused = range(len(workers), cores // each)
        self.workers += [*workers, *(Worker() for _ in unused)]
        bands[committed.host].busy += ([] for _ in unused)
        self.cores += max(cores, len(workers) * each)
        for host, band in bands.items():
            self._stack(Place(committed.node, host), band)

    def _stack(self, place: Place, band: _Band) -> None:
        """Put its lane under the others."""
        first = len(self.busy)
        self.busy += band.busy
        self.failed.update((first + row, column) for row, column in band.failed)
        self.placed += (one._replace(rows=[first + row for row in one.rows]) for one in band.placed)
        if band.busy:
            self.lanes[place] = len(band.busy)


def _cover(slices: list[float], start: float, end: float) -> None:
    first, last = int(start), int(end)
    if first == last:
        slices[first] += end - start
    else:
        slices[first] += first + 1 - start
        slices[first + 1 : last] = [1.0] * (last - first - 1)
        slices[last] += end - last
