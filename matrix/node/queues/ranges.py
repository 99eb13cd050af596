"""A queue of one group's tasks, held as ranges in the order in which they should start.

Tasks that have turns arrive one by one and in no order, up to a million of them. So the queue is
cut into bands, by worker and turn, and a band is sorted only when it is first read.
"""

import bisect
import itertools
import math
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
"""A worker, and a turn over BAND_WIDTH. No range has tasks in two."""
_place = attrgetter("start_order", "chunk", "start")


class RangeQueue:
    """Each worker's ranges stand together. Thieves take from those for NoLane.ANY_SLOT."""

    def __init__(self) -> None:
        self._ranges: dict[_Band, list[TaskRange]] = {}
        self._bands: list[_Band] = []
        self._unsorted: set[_Band] = set()
        self._count = 0
        self._counts: dict[int, int] = dict.fromkeys(NoLane, 0)
        self._lanes: Counter[int] = Counter()
        """How many tasks each worker has, if it has any."""

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[TaskRange]:
        """In no exact order."""
        return itertools.chain.from_iterable(map(self._ranges.__getitem__, self._bands))

    def count(self, lane: int) -> int:
        """Of NoLane.DEFERRED, NoLane.SAMPLE or NoLane.ANY_SLOT."""
        return self._counts[lane]

    def startable(self, busy: Container[int]) -> int:
        idle = sum(lane not in busy for lane in self._lanes) if self._lanes else 0
        return self._counts[NoLane.SAMPLE] + self._counts[NoLane.ANY_SLOT] + idle

    def upcoming(self, busy: Container[int] = ()) -> Iterator[TaskRange]:
        """The ranges that could start, in order: none that is parked, or whose worker is busy."""
        place = self._first(NoLane.SAMPLE) if self._counts[NoLane.DEFERRED] else 0
        while place < len(self._bands):
            band = self._bands[place]
            if band[0] in busy:
                place = self._first(band[0] + 1)
            else:
                yield from self._sorted(band)
                place += 1

    def add(self, ranges: Iterable[TaskRange]) -> None:
        for task_range in ranges:
            if task_range.start == task_range.stop:
                continue
            self._tally(task_range, 1)
            band = task_range.lane, task_range.start_order // BAND_WIDTH
            if band in self._unsorted:
                self._ranges[band].append(task_range)
            elif band in self._ranges:
                _insert(self._ranges[band], task_range)
            else:
                self._ranges[band] = [task_range]
                self._unsorted.add(band)
                bisect.insort(self._bands, band)

    def take_from(self, task_range: TaskRange, count: int) -> TaskRange:
        """Remove up to `count` tasks from the front of one of the upcoming ranges."""
        ranges = self._ranges[band := (task_range.lane, task_range.start_order // BAND_WIDTH)]
        place = bisect.bisect_left(ranges, _place(task_range), key=_place)
        if count < len(task_range):
            ranges[place] = task_range.part(task_range.start + count, task_range.stop)
            task_range = task_range.part(task_range.start, task_range.start + count)
        else:
            del ranges[place]
            self._drop_if_empty(band)
        self._tally(task_range, -1)
        return task_range

    def take_last(self, count: int) -> list[TaskRange]:
        """Remove `count` tasks for NoLane.ANY_SLOT from the back: whole chunks, while there are
        several.
        """
        taken: list[TaskRange] = []
        while count:
            ranges = self._sorted(band := self._bands[self._first(NoLane.ANY_SLOT + 1) - 1])
            if count < len(task_range := ranges.pop()):
                ranges.append(task_range.part(task_range.start, task_range.stop - count))
                task_range = task_range.part(task_range.stop - count, task_range.stop)
            self._drop_if_empty(band)
            self._tally(task_range, -1)
            taken.append(task_range)
            count -= len(task_range)
        return taken[::-1]

    def take_first(self, places: slice) -> list[TaskRange]:
        """Remove the tasks for NoLane.ANY_SLOT at these places from the front, each as a range of
        its own.
        """
        head: list[TaskRange] = []
        while len(head) < places.stop and self._counts[NoLane.ANY_SLOT]:
            first = self._sorted(self._bands[self._first(NoLane.ANY_SLOT)])[0]
            head += self.take_from(first, places.stop - len(head)).tasks()
        taken = head[places]
        del head[places]
        self.add(head)
        return taken

    def take_sample(self, count: int, random: Random) -> list[TaskRange]:
        """Remove `count` tasks that are not parked and have never failed, at random, or none."""
        ranges = [
            task_range
            for task_range in self
            if task_range.lane != NoLane.DEFERRED and not task_range.failures
        ]
        ends = list(itertools.accumulate(map(len, ranges)))
        if not ends or ends[-1] < count:
            return []
        chosen = set()
        for place in random.sample(range(ends[-1]), count):
            at = bisect.bisect(ends, place)
            chosen.add(position(ranges[at]) + len(ranges[at]) - (ends[at] - place))
        taken = self.take_where(lambda task_range: position(task_range) in chosen, apart=chosen)
        random.shuffle(taken)
        return taken

    def take_where(
        self, is_wanted: Callable[[TaskRange], bool], apart: Iterable[int] = ()
    ) -> list[TaskRange]:
        """The tasks at the positions `apart` are judged each as a range of its own."""
        cuts: dict[int, set[int]] = {}
        for chunk, offset in (divmod(at, CHUNK_TASKS) for at in apart):
            cuts.setdefault(chunk, set()).update((offset, offset + 1))
        taken: list[TaskRange] = []
        for band in list(self._bands):
            kept: list[TaskRange] = []
            for task_range in self._ranges[band]:
                for part in (
                    _cut(task_range, cuts[task_range.chunk])
                    if task_range.chunk in cuts
                    else (task_range,)
                ):
                    (taken if is_wanted(part) else kept).append(part)
            self._ranges[band] = kept
            self._drop_if_empty(band)
        for task_range in taken:
            self._tally(task_range, -1)
        return taken

    def take_all(self) -> list[TaskRange]:
        return self.take_where(lambda _: True)

    def unpin(self, lowest: int, highest: float = math.inf) -> None:
        """Make the tasks of these workers anyone's."""
        for band in [band for band in self._bands if lowest <= band[0] <= highest]:
            ranges, self._ranges[band] = self._ranges[band], []
            self._drop_if_empty(band)
            for task_range in ranges:
                self._tally(task_range, -1)
            self.add(replace(task_range, lane=NoLane.ANY_SLOT) for task_range in ranges)

    def _first(self, lane: int) -> int:
        return bisect.bisect_left(self._bands, (lane,))

    def _sorted(self, band: _Band) -> list[TaskRange]:
        if band in self._unsorted:
            self._unsorted.remove(band)
            arrivals, self._ranges[band] = self._ranges[band], []
            for task_range in sorted(arrivals, key=_place):
                _insert(self._ranges[band], task_range)
        return self._ranges[band]

    def _drop_if_empty(self, band: _Band) -> None:
        if not self._ranges[band]:
            del self._ranges[band], self._bands[bisect.bisect_left(self._bands, band)]
            self._unsorted.discard(band)

    def _tally(self, task_range: TaskRange, sign: int) -> None:
        change, lane = sign * (task_range.stop - task_range.start), task_range.lane
        self._count += change
        counts = self._lanes if lane > NoLane.ANY_SLOT else self._counts
        counts[lane] += change
        if lane > NoLane.ANY_SLOT and not counts[lane]:
            del counts[lane]


def position(task_range: TaskRange) -> int:
    """That of its first task in the job."""
    return task_range.chunk * CHUNK_TASKS + task_range.start


def _insert(ranges: list[TaskRange], task_range: TaskRange) -> None:
    place = bisect.bisect(ranges, _place(task_range), key=_place)
    before = ranges[place - 1] if place else None
    if (
        before
        and before.stop == task_range.start
        and before.part(task_range.start, task_range.stop) == task_range
    ):
        ranges[place - 1] = before.part(before.start, task_range.stop)
    else:
        ranges.insert(place, task_range)


def _cut(task_range: TaskRange, offsets: set[int]) -> list[TaskRange]:
    inside = filter(offsets.__contains__, range(task_range.start + 1, task_range.stop))
    return [
        task_range.part(*span)
        for span in itertools.pairwise([task_range.start, *inside, task_range.stop])
    ]
