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
from matrix.model.records import ANYONE, PARKED, SAMPLE, Lot

BAND_TURNS = 4096

_Band = tuple[int, int]
"""A worker, and a turn over BAND_TURNS. No lot has tasks in two."""
_place = attrgetter("turn", "chunk", "start")


class LotQueue:
    """Each worker's lots stand together. Thieves take from those for ANYONE."""

    def __init__(self) -> None:
        self._lots: dict[_Band, list[Lot]] = {}
        self._bands: list[_Band] = []
        self._unsorted: set[_Band] = set()
        self._count = 0
        self._counts = dict.fromkeys((PARKED, SAMPLE, ANYONE), 0)
        self._workers: Counter[int] = Counter()
        """How many tasks each worker has, if it has any."""

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Lot]:
        """In no exact order."""
        return itertools.chain.from_iterable(map(self._lots.__getitem__, self._bands))

    def count(self, worker: int) -> int:
        """Of PARKED, SAMPLE or ANYONE."""
        return self._counts[worker]

    def startable(self, busy: Container[int]) -> int:
        idle = sum(worker not in busy for worker in self._workers) if self._workers else 0
        return self._counts[SAMPLE] + self._counts[ANYONE] + idle

    def upcoming(self, busy: Container[int] = ()) -> Iterator[Lot]:
        """The lots that could start, in order: none that is parked, or whose worker is busy."""
        place = self._first(SAMPLE) if self._counts[PARKED] else 0
        while place < len(self._bands):
            band = self._bands[place]
            if band[0] in busy:
                place = self._first(band[0] + 1)
            else:
                yield from self._sorted(band)
                place += 1

    def add(self, lots: Iterable[Lot]) -> None:
        for lot in lots:
            if lot.start == lot.stop:
                continue
            self._tally(lot, 1)
            band = lot.worker, lot.turn // BAND_TURNS
            if band in self._unsorted:
                self._lots[band].append(lot)
            elif band in self._lots:
                _insert(self._lots[band], lot)
            else:
                self._lots[band] = [lot]
                self._unsorted.add(band)
                bisect.insort(self._bands, band)

    def take_from(self, lot: Lot, count: int) -> Lot:
        """Remove up to `count` tasks from the front of one of the upcoming lots."""
        lots = self._lots[band := (lot.worker, lot.turn // BAND_TURNS)]
        place = bisect.bisect_left(lots, _place(lot), key=_place)
        if count < len(lot):
            lots[place] = lot.part(lot.start + count, lot.stop)
            lot = lot.part(lot.start, lot.start + count)
        else:
            del lots[place]
            self._drop_if_empty(band)
        self._tally(lot, -1)
        return lot

    def take_last(self, count: int) -> list[Lot]:
        """Remove `count` tasks for ANYONE from the back: whole chunks, while there are several."""
        taken: list[Lot] = []
        while count:
            lots = self._sorted(band := self._bands[self._first(ANYONE + 1) - 1])
            if count < len(lot := lots.pop()):
                lots.append(lot.part(lot.start, lot.stop - count))
                lot = lot.part(lot.stop - count, lot.stop)
            self._drop_if_empty(band)
            self._tally(lot, -1)
            taken.append(lot)
            count -= len(lot)
        return taken[::-1]

    def take_first(self, places: slice) -> list[Lot]:
        """Remove the tasks for ANYONE at these places from the front, each as a lot of its own."""
        head: list[Lot] = []
        while len(head) < places.stop and self._counts[ANYONE]:
            first = self._sorted(self._bands[self._first(ANYONE)])[0]
            head += self.take_from(first, places.stop - len(head)).tasks()
        taken = head[places]
        del head[places]
        self.add(head)
        return taken

    def take_sample(self, count: int, random: Random) -> list[Lot]:
        """Remove `count` tasks that are not parked and have never failed, at random, or none."""
        lots = [lot for lot in self if lot.worker != PARKED and not lot.failures]
        ends = list(itertools.accumulate(map(len, lots)))
        if not ends or ends[-1] < count:
            return []
        chosen = set()
        for place in random.sample(range(ends[-1]), count):
            at = bisect.bisect(ends, place)
            chosen.add(position(lots[at]) + len(lots[at]) - (ends[at] - place))
        taken = self.take_where(lambda lot: position(lot) in chosen, apart=chosen)
        random.shuffle(taken)
        return taken

    def take_where(self, is_wanted: Callable[[Lot], bool], apart: Iterable[int] = ()) -> list[Lot]:
        """The tasks at the positions `apart` are judged each as a lot of its own."""
        cuts: dict[int, set[int]] = {}
        for chunk, offset in (divmod(at, CHUNK_TASKS) for at in apart):
            cuts.setdefault(chunk, set()).update((offset, offset + 1))
        taken: list[Lot] = []
        for band in list(self._bands):
            kept: list[Lot] = []
            for lot in self._lots[band]:
                for part in _cut(lot, cuts[lot.chunk]) if lot.chunk in cuts else (lot,):
                    (taken if is_wanted(part) else kept).append(part)
            self._lots[band] = kept
            self._drop_if_empty(band)
        for lot in taken:
            self._tally(lot, -1)
        return taken

    def take_all(self) -> list[Lot]:
        return self.take_where(lambda _: True)

    def unpin(self, lowest: int, highest: float = math.inf) -> None:
        """Make the tasks of these workers anyone's."""
        for band in [band for band in self._bands if lowest <= band[0] <= highest]:
            lots, self._lots[band] = self._lots[band], []
            self._drop_if_empty(band)
            for lot in lots:
                self._tally(lot, -1)
            self.add(replace(lot, worker=ANYONE) for lot in lots)

    def _first(self, worker: int) -> int:
        return bisect.bisect_left(self._bands, (worker,))

    def _sorted(self, band: _Band) -> list[Lot]:
        if band in self._unsorted:
            self._unsorted.remove(band)
            arrivals, self._lots[band] = self._lots[band], []
            for lot in sorted(arrivals, key=_place):
                _insert(self._lots[band], lot)
        return self._lots[band]

    def _drop_if_empty(self, band: _Band) -> None:
        if not self._lots[band]:
            del self._lots[band], self._bands[bisect.bisect_left(self._bands, band)]
            self._unsorted.discard(band)

    def _tally(self, lot: Lot, sign: int) -> None:
        change, worker = sign * (lot.stop - lot.start), lot.worker
        self._count += change
        counts = self._workers if worker > ANYONE else self._counts
        counts[worker] += change
        if worker > ANYONE and not counts[worker]:
            del counts[worker]


def position(lot: Lot) -> int:
    """That of its first task in the job."""
    return lot.chunk * CHUNK_TASKS + lot.start


def _insert(lots: list[Lot], lot: Lot) -> None:
    place = bisect.bisect(lots, _place(lot), key=_place)
    before = lots[place - 1] if place else None
    if before and before.stop == lot.start and before.part(lot.start, lot.stop) == lot:
        lots[place - 1] = before.part(before.start, lot.stop)
    else:
        lots.insert(place, lot)


def _cut(lot: Lot, offsets: set[int]) -> list[Lot]:
    inside = filter(offsets.__contains__, range(lot.start + 1, lot.stop))
    return [lot.part(*span) for span in itertools.pairwise([lot.start, *inside, lot.stop])]
