"""How a job's attempts were spread over its workers and over time.

A worker is one task's room on a node: the widest group of cores that every task is a multiple of.
Its time is the sum of its attempts, which compares no two clocks. Only the job's time does.
"""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from matrix.report.attempts import Attempt, Log, NodeLog
from matrix.report.charts import Lane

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
    workers: list[int]
    start: float
    end: float
    has_failed: bool


@dataclass(slots=True)
class Worker:
    seconds: float = 0.0
    first: float = 0.0
    last: float = 0.0

    @property
    def gaps(self) -> float:
        """The time between its tasks."""
        return self.last - self.first - self.seconds


def spread(values: Sequence[float]) -> Spread | None:
    if not values:
        return None
    low, high = min(values), max(values)
    return Spread(low, statistics.fmean(values), statistics.median(values), high, high - low)


class Balance:
    """Times count from the first start. A node that `cores` lacks has as many as it ever used."""

    def __init__(self, attempts: Iterable[Attempt], cores: Mapping[str, int]) -> None:
        self.log = log = Log(attempts)
        self.seconds = log.ended - log.began
        self.lanes: list[Lane] = []
        self.workers: list[Worker] = []
        self.cores = 0
        self.busy: list[list[float]] = []
        """By worker and slice: the share spent on tasks. Empty for a worker that had none."""
        self.failed: set[tuple[int, int]] = set()
        """The workers and slices in which an attempt failed."""
        self.placed: list[Placed] = []
        """Every piece of every attempt, or none if they are too many."""
        self._is_few = sum(len(node.tasks) for node in log.nodes.values()) <= MAX_PLACED
        for name in sorted({*cores, *log.nodes}, key=lambda name: (len(name), name)):
            self._add(name, log.nodes.get(name, NodeLog()), cores.get(name, 0))
        self.task_time = spread(log.seconds)
        self.worker_time = spread([one.seconds for one in self.workers] if log.seconds else [])

    @property
    def utilisation(self) -> float | None:
        """The share of the cores' time that was spent in attempts."""
        used = sum(worker.seconds for worker in self.workers) * self.log.worker_cores
        return used / (self.cores * self.seconds) if self.seconds else None

    def cores_in_use(self) -> list[float]:
        """The mean in each slice."""
        rows = filter(None, self.busy)
        return [sum(column) * self.log.worker_cores for column in zip(*rows, strict=True)]

    def _add(self, name: str, node: NodeLog, cores: int) -> None:
        first, began, each = len(self.workers), self.log.began, self.log.worker_cores
        scale = COLUMNS * (1 - 1e-9) / (self.seconds or 1)
        workers: list[Worker] = []
        busy: list[list[float]] = []
        for entry, rows in node.seat(cores // each, each):
            start, end = node.starts[entry] - began, node.ends[entry] - began
            for row in rows:
                if row == len(workers):
                    workers.append(Worker(first=start))
                    busy.append([0.0] * COLUMNS)
                worker = workers[row]
                since = max(start, worker.last)  # Where clocks overlap, time counts once.
                worker.last = max(end, since)
                worker.seconds += worker.last - since
                _cover(busy[row], since * scale, worker.last * scale)
            if has_failed := bool(node.failures[entry]):
                self.failed.update((first + row, int(end * scale)) for row in rows)
            if self._is_few:
                taken = sorted(first + row for row in rows)
                self.placed.append(Placed(node.tasks[entry], taken, start, end, has_failed))
        unused = range(len(workers), cores // each)
        self.workers += [*workers, *(Worker() for _ in unused)]
        self.busy += [*busy, *([] for _ in unused)]
        self.cores += max(cores, len(workers) * each)
        if count := len(self.workers) - first:
            self.lanes.append(Lane(name, count))


def _cover(slices: list[float], start: float, end: float) -> None:
    first, last = int(start), int(end)
    if first == last:
        slices[first] += end - start
    else:
        slices[first] += first + 1 - start
        slices[first + 1 : last] = [1.0] * (last - first - 1)
        slices[last] += end - last
