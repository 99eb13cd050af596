"""A queue of one group's tasks, kept as ranges in the order in which they should start.

Tasks that have a start order arrive one by one and unsorted, up to a million of them. So the queue
is cut into bands, by lane and start order, and a band is sorted only when it is first read.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from operator import attrgetter
from random import Random

from msgspec.structs import replace

from matrix.model.job import CHUNK_TASKS
from matrix.model.records import TaskRange
from matrix.model.states import NoLane

BAND_WIDTH = 4096

_Band = tuple[int, int]
"""A lane, and a start order divided by BAND_WIDTH. No range has tasks in two bands.

Bands sort by lane: the deferred tasks, the samples, those near their inputs, those for any slot,
and then lane 0, 1, ...
"""
_DEFERRED, _SAMPLE, _ANY_SLOT, _FIRST_LANE = NoLane.DEFERRED, NoLane.SAMPLE, NoLane.ANY_SLOT, 0
_NEAR = NoLane.NEAR
_sort_key = attrgetter("start_order", "chunk", "start")


class RangeQueue:
    """Thieves take only from the tasks that are in no lane."""

    def __init__(self) -> None:
        self._ranges: dict[_Band, list[TaskRange]] = {}
        self._bands: list[_Band] = []
        self._unsorted: set[_Band] = set()
        self._count = 0
        self._counts: dict[int, int] = dict.fromkeys(NoLane, 0)
        self._lanes: Counter[int] = Counter()
        """How many tasks each lane has, if it has any."""

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[TaskRange]:
        """In no exact order."""
        return itertools.chain.from_iterable(map(self._ranges.__getitem__, self._bands))

    def count(self, which: NoLane) -> int:
        return self._counts[which]

    def startable(self, busy_lanes: Container[int]) -> int:
        idle = sum(lane not in busy_lanes for lane in self._lanes) if self._lanes else 0
        return self._counts[_SAMPLE] + self._counts[_NEAR] + self._counts[_ANY_SLOT] + idle

    def upcoming(self, busy_lanes: Container[int] = ()) -> Iterator[TaskRange]:
        """The ranges that could start, in order: none that is deferred, or in a busy lane."""
        at = self._first_band(_SAMPLE) if self._counts[_DEFERRED] else 0
        while at < len(self._bands):
            lane, _ = band = self._bands[at]
            if lane in busy_lanes:
                at = self._first_band(lane + 1)
            else:
                yield from self._sorted(band)
                at += 1

    def near(self) -> list[TaskRange]:
        """The tasks that are near their inputs, in order. Only an open job has any: one band."""
        return self._sorted((_NEAR, 0)) if self._counts[_NEAR] else []

    def from_last(self, which: NoLane = _ANY_SLOT) -> Iterator[TaskRange]:
        """These tasks one by one, in the order in which `take_last` takes those for any slot."""
        bands = self._bands[self._first_band(which) : self._first_band(which + 1)]
        for tasks in (tasks for band in reversed(bands) for tasks in reversed(self._sorted(band))):
            yield from (tasks.part(at, at + 1) for at in reversed(range(tasks.start, tasks.stop)))

    def add(self, ranges: Iterable[TaskRange]) -> None:
        for tasks in ranges:
            if tasks.start == tasks.stop:
                continue
            self._recount(tasks, 1)
            band = tasks.lane, tasks.start_order // BAND_WIDTH
            if band in self._unsorted:
                self._ranges[band].append(tasks)
            elif band in self._ranges:
                _insert(self._ranges[band], tasks)
            else:
                self._ranges[band] = [tasks]
                self._unsorted.add(band)
                bisect.insort(self._bands, band)

    def take_from(self, tasks: TaskRange, count: int) -> TaskRange:
        """Remove up to `count` tasks from the front of one of the upcoming ranges."""
        ranges = self._ranges[band := (tasks.lane, tasks.start_order // BAND_WIDTH)]
        at = bisect.bisect_left(ranges, _sort_key(tasks), key=_sort_key)
        if count < len(tasks):
            ranges[at] = tasks.part(tasks.start + count, tasks.stop)
            tasks = tasks.part(tasks.start, tasks.start + count)
        else:
            del ranges[at]
            self._drop_if_empty(band)
        self._recount(tasks, -1)
        return tasks

    def take_last(self, count: int) -> list[TaskRange]:
        """Remove the last `count` of the tasks for any slot, which keeps most chunks whole."""
        taken: list[TaskRange] = []
        while count:
            ranges = self._sorted(band := self._bands[self._first_band(_FIRST_LANE) - 1])
            if count < len(tasks := ranges.pop()):
                ranges.append(tasks.part(tasks.start, tasks.stop - count))
                tasks = tasks.part(tasks.stop - count, tasks.stop)
            self._drop_if_empty(band)
            self._recount(tasks, -1)
            taken.append(tasks)
            count -= len(tasks)
        return taken[::-1]

    def take_first(self, which: slice) -> list[TaskRange]:
        """Remove this slice of the first tasks for any slot, each task as a range of its own."""
        head: list[TaskRange] = []
        while len(head) < which.stop and self._counts[_ANY_SLOT]:
            first = self._sorted(self._bands[self._first_band(_ANY_SLOT)])[0]
            head += self.take_from(first, which.stop - len(head)).tasks()
        taken = head[which]
        del head[which]
        self.add(head)
        return taken

    def take_deferred(self, count: int) -> list[TaskRange]:
        """Remove up to `count` deferred tasks. They are returned as tasks for any slot."""
        taken: list[TaskRange] = []
        while count and self._counts[_DEFERRED]:
            tasks = self.take_from(self._sorted(self._bands[0])[0], count)
            taken.append(replace(tasks, lane=_ANY_SLOT))
            count -= len(tasks)
        return taken

    def take_sample(self, count: int, random: Random) -> list[TaskRange]:
        """Remove `count` random tasks that are not deferred and have never failed.

        If there are fewer, it removes none.
        """
        ranges = [tasks for tasks in self if tasks.lane != _DEFERRED and not tasks.failures]
        ends = list(itertools.accumulate(map(len, ranges)))
        if not ends or ends[-1] < count:
            return []
        chosen = set()
        for number in random.sample(range(ends[-1]), count):
            at = bisect.bisect(ends, number)
            chosen.add(position(ranges[at]) + len(ranges[at]) - (ends[at] - number))
        taken = self.take_where(lambda tasks: position(tasks) in chosen, apart=chosen)
        random.shuffle(taken)
        return taken

    def take_where(
        self, is_wanted: Callable[[TaskRange], bool], apart: Iterable[int] = ()
    ) -> list[TaskRange]:
        """Each task whose position is in `apart` is first cut out as a range of its own."""
        cuts: dict[int, set[int]] = {}
        for chunk, offset in (divmod(at, CHUNK_TASKS) for at in apart):
            cuts.setdefault(chunk, set()).update((offset, offset + 1))
        taken: list[TaskRange] = []
        for band in list(self._bands):
            kept: list[TaskRange] = []
            for tasks in self._ranges[band]:
                for part in _cut(tasks, cuts[tasks.chunk]) if tasks.chunk in cuts else (tasks,):
                    (taken if is_wanted(part) else kept).append(part)
            self._ranges[band] = kept
            self._drop_if_empty(band)
        for tasks in taken:
            self._recount(tasks, -1)
        return taken

    def take_all(self) -> list[TaskRange]:
        return self.take_where(lambda _: True)

    def release_lanes(self) -> None:
        """Let any slot run the tasks that are in lanes, or near their inputs."""
        self._release([band for band in self._bands if is_placed(band[0])])

    def release_samples(self) -> None:
        """Make the samples ordinary tasks."""
        self._release(self._bands[self._first_band(_SAMPLE) : self._first_band(_NEAR)])

    def _release(self, bands: list[_Band]) -> None:
        for band in bands:
            ranges, self._ranges[band] = self._ranges[band], []
            self._drop_if_empty(band)
            for tasks in ranges:
                self._recount(tasks, -1)
            self.add(replace(tasks, lane=_ANY_SLOT) for tasks in ranges)

    def _first_band(self, lane: int) -> int:
        """Where the bands of this lane begin, or would."""
        return bisect.bisect_left(self._bands, (lane,))

    def _sorted(self, band: _Band) -> list[TaskRange]:
        if band in self._unsorted:
            self._unsorted.remove(band)
            arrivals, self._ranges[band] = self._ranges[band], []
            for tasks in sorted(arrivals, key=_sort_key):
                _insert(self._ranges[band], tasks)
        return self._ranges[band]

    def _drop_if_empty(self, band: _Band) -> None:
        if not self._ranges[band]:
            del self._ranges[band], self._bands[bisect.bisect_left(self._bands, band)]
            self._unsorted.discard(band)

    def _recount(self, tasks: TaskRange, sign: int) -> None:
        change, lane = sign * (tasks.stop - tasks.start), tasks.lane
        self._count += change
        if lane in self._counts:
            self._counts[lane] += change
        else:
            self._lanes[lane] += change
            if not self._lanes[lane]:
                del self._lanes[lane]


def is_placed(lane: int) -> bool:
    """Whether tasks of this lane were meant for the very node that holds them."""
    return lane >= _FIRST_LANE or lane == _NEAR


def position(tasks: TaskRange) -> int:
    """The position in its job of the range's first task."""
    return tasks.chunk * CHUNK_TASKS + tasks.start


def _insert(ranges: list[TaskRange], tasks: TaskRange) -> None:
    """In order, and joined to the range before it if it continues that one."""
    at = bisect.bisect(ranges, _sort_key(tasks), key=_sort_key)
    before = ranges[at - 1] if at else None
    is_next = before is not None and before.stop == tasks.start and not tasks.input_files
    if before and is_next and before.part(tasks.start, tasks.stop) == tasks:
        ranges[at - 1] = before.part(before.start, tasks.stop)
    else:
        ranges.insert(at, tasks)


def _cut(tasks: TaskRange, offsets: set[int]) -> list[TaskRange]:
    inside = filter(offsets.__contains__, range(tasks.start + 1, tasks.stop))
    return [tasks.part(*span) for span in itertools.pairwise([tasks.start, *inside, tasks.stop])]
