"""How a job's attempts were spread over its lanes and over time.

A lane is room for one task at a time on a node, and one row of the timeline. Its width is the
largest number of cores that divides every task's. Text and JSON call lanes "workers".

A lane's time is the sum of its attempts, which compares no two clocks. Only the job's time does.

When a job goes on in another epoch, a node's lanes pass to the next node of its name: counting them
twice would show as idle the cores that the job no longer had. But the timeline has a separate band
of rows for each host of the node.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from matrix.formats.places import Place, by_number
from matrix.report.attempts import JobAttempts, NodeAttempts, TimedAttempt

COLUMNS = 240
"""The job's time is cut into this many slices."""
MAX_ENTRIES = 4000
"""With more entries than this, single tasks are too thin to see, and the page too large to send."""


class Spread(NamedTuple):
    minimum: float
    mean: float
    median: float
    maximum: float
    span: float


class TimelineEntry(NamedTuple):
    """One piece of an attempt, with the rows of the timeline that it takes."""

    task: int
    rows: list[int]
    start: float
    end: float
    has_failed: bool
    place: Place


@dataclass(slots=True)
class Lane:
    seconds: float = 0.0
    first: float = 0.0
    last: float = 0.0
    is_used: bool = False

    @property
    def gaps(self) -> float:
        """The idle time between the lane's tasks."""
        return self.last - self.first - self.seconds


@dataclass(slots=True)
class _HostBand:
    """What one node ran on one host, with a row for each lane that it used."""

    rows: dict[int, int] = field(default_factory=dict)
    """Each lane's row within the band, by the lane's number."""
    busy: list[list[float]] = field(default_factory=list)
    failed: set[tuple[int, int]] = field(default_factory=set)
    entries: list[TimelineEntry] = field(default_factory=list)


def spread(values: Sequence[float]) -> Spread | None:
    if not values:
        return None
    low, high = min(values), max(values)
    return Spread(low, statistics.fmean(values), statistics.median(values), high, high - low)


class Balance:
    """Times count from the first start. A node that `cores` lacks has as many as it ever used."""

    def __init__(
        self,
        attempts: Iterable[TimedAttempt],
        cores: Mapping[str, int],
        hosts: Mapping[str, str] | None = None,
    ) -> None:
        """`hosts` says where the nodes of `cores` were."""
        self.attempts = ran = JobAttempts(attempts)
        self.seconds = ran.ended - ran.began
        self.bands: dict[Place, int] = {}
        """How many rows each node has in the timeline on each of its hosts, from the top."""
        self.lanes: list[Lane] = []
        self.cores = 0
        self.busy: list[list[float]] = []
        """By row and slice: the share spent on tasks. Empty for a row that had none."""
        self.failed: set[tuple[int, int]] = set()
        """The rows and slices in which an attempt failed."""
        self.entries: list[TimelineEntry] = []
        """Every piece of every attempt, or none if they are too many."""
        self._is_few = sum(len(node.tasks) for node in ran.nodes.values()) <= MAX_ENTRIES
        for name in sorted({*cores, *ran.nodes}, key=by_number):
            place = Place(name, (hosts or {}).get(name, ""))
            self._add(place, ran.nodes.get(name, NodeAttempts()), cores.get(name, 0))
        self.task_time = spread(ran.seconds)
        self.lane_time = spread([one.seconds for one in self.lanes] if ran.seconds else [])

    @property
    def utilisation(self) -> float | None:
        """The share of the cores' time that was spent in attempts."""
        used = sum(lane.seconds for lane in self.lanes) * self.attempts.lane_cores
        return used / (self.cores * self.seconds) if self.seconds else None

    @property
    def nodes(self) -> int:
        return len({place.node for place in self.bands})

    @property
    def hosts(self) -> list[str]:
        return sorted({place.host for place in self.bands if place.host})

    def cores_in_use(self) -> list[float]:
        """Returns the mean number of busy cores in each slice."""
        rows = filter(None, self.busy)
        return [sum(column) * self.attempts.lane_cores for column in zip(*rows, strict=True)]

    def _add(self, committed: Place, node: NodeAttempts, cores: int) -> None:
        """Adds one node's lanes. `committed` is where the node was when it had those `cores`."""
        began, each = self.attempts.began, self.attempts.lane_cores
        scale = COLUMNS * (1 - 1e-9) / (self.seconds or 1)
        lanes: list[Lane] = []
        bands: defaultdict[str, _HostBand] = defaultdict(_HostBand)
        for entry, taken in node.assign_lanes(cores // each, each):
            start, end = node.starts[entry] - began, node.ends[entry] - began
            band = bands[node.hosts[entry]]
            for number in taken:
                if number == len(lanes):
                    lanes.append(Lane(first=start, is_used=True))
                if number not in band.rows:
                    band.rows[number] = len(band.busy)
                    band.busy.append([0.0] * COLUMNS)
                lane = lanes[number]
                since = max(start, lane.last)  # Where clocks overlap, time counts once.
                lane.last = max(end, since)
                lane.seconds += lane.last - since
                _cover(band.busy[band.rows[number]], since * scale, lane.last * scale)
            if has_failed := bool(node.failures[entry]):
                band.failed.update((band.rows[number], int(end * scale)) for number in taken)
            if self._is_few:
                rows = sorted(band.rows[number] for number in taken)
                place = Place(committed.node, node.hosts[entry])
                band.entries.append(
                    TimelineEntry(node.tasks[entry], rows, start, end, has_failed, place)
                )
        unused = range(len(lanes), cores // each)
        self.lanes += [*lanes, *(Lane() for _ in unused)]
        bands[committed.host].busy += ([] for _ in unused)
        self.cores += max(cores, len(lanes) * each)
        for host, band in bands.items():
            self._stack(Place(committed.node, host), band)

    def _stack(self, place: Place, band: _HostBand) -> None:
        """Puts the band under the others in the timeline."""
        first = len(self.busy)
        self.busy += band.busy
        self.failed.update((first + row, column) for row, column in band.failed)
        for entry in band.entries:
            self.entries.append(entry._replace(rows=[first + row for row in entry.rows]))
        if band.busy:
            self.bands[place] = len(band.busy)


def _cover(slices: list[float], start: float, end: float) -> None:
    first, last = int(start), int(end)
    if first == last:
        slices[first] += end - start
    else:
        slices[first] += first + 1 - start
        slices[first + 1 : last] = [1.0] * (last - first - 1)
        slices[last] += end - last
