"""A queue of one group's tasks, held as ranges in the order in which they should start."""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from operator import attrgetter
from random import Random

from msgspec.structs import replace

from matrix.model.records import ANYONE, PARKED, SAMPLE, Lot

_place = attrgetter("worker", "turn", "chunk", "start")


class LotQueue:
    """Each worker's lots stand together. Only those for ANYONE can be stolen."""

    def __init__(self) -> None:
        self._lots: list[Lot] = []
        self._count = 0
        self._counts = dict.fromkeys((PARKED, SAMPLE, ANYONE), 0)
        self._workers: Counter[int] = Counter()
        """How many tasks each worker has, if it has any."""

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Lot]:
        return iter(self._lots)

    def count(self, worker: int) -> int:
        """Of PARKED, SAMPLE or ANYONE."""
        return self._counts[worker]

    def startable(self, busy: Container[int]) -> int:
        idle = sum(worker not in busy for worker in self._workers) if self._workers else 0
        return self._counts[SAMPLE] + self._counts[ANYONE] + idle

    def upcoming(self, busy: Container[int] = ()) -> Iterator[Lot]:
        """The lots that could start, in order: none that is parked, or whose worker is busy."""
        place = self._first(SAMPLE) if self._counts[PARKED] else 0
        while place < len(self._lots):
            if (lot := self._lots[place]).worker in busy:
                place = self._first(lot.worker + 1)
            else:
                yield lot
                place += 1

    def add(self, lots: Iterable[Lot]) -> None:
        for lot in filter(len, lots):
            self._tally(lot, 1)
            place = bisect.bisect(self._lots, _place(lot), key=_place)
            if place and (before := self._lots[place - 1]).part(before.stop, lot.stop) == lot:
                self._lots[place - 1] = before.part(before.start, lot.stop)
            else:
                self._lots.insert(place, lot)

    def take_from(self, lot: Lot, count: int) -> Lot:
        """Remove up to `count` tasks from the front of one of the queue's lots."""
        place = bisect.bisect_left(self._lots, _place(lot), key=_place)
        if count < len(lot):
            self._lots[place] = lot.part(lot.start + count, lot.stop)
            lot = lot.part(lot.start, lot.start + count)
        else:
            del self._lots[place]
        self._tally(lot, -1)
        return lot

    def take_last(self, count: int) -> list[Lot]:
        """Remove `count` stealable tasks from the back: whole chunks, while there are several."""
        taken: list[Lot] = []
        place = self._first(ANYONE + 1)
        while count:
            lot = self._lots.pop(place := place - 1)
            if count < len(lot):
                self._lots.insert(place, lot.part(lot.start, lot.stop - count))
                lot = lot.part(lot.stop - count, lot.stop)
            self._tally(lot, -1)
            taken.append(lot)
            count -= len(lot)
        return taken[::-1]

    def take_first(self, places: slice) -> list[Lot]:
        """Remove the stealable tasks at these places from the front, each as a lot of its own."""
        head: list[Lot] = []
        while len(head) < places.stop and self._counts[ANYONE]:
            head += self.take_from(self._lots[self._first(ANYONE)], places.stop - len(head)).tasks()
        taken = head[places]
        del head[places]
        self.add(head)
        return taken

    def take_sample(self, count: int, random: Random) -> list[Lot]:
        """Remove `count` of the upcoming tasks that have never failed, at random, or none."""
        lots = [lot for lot in self.upcoming() if not lot.failures]
        ends = list(itertools.accumulate(map(len, lots)))
        if not ends or ends[-1] < count:
            return []
        chosen = []
        for place in random.sample(range(ends[-1]), count):
            at = bisect.bisect(ends, place)
            chosen.append((lots[at].chunk, lots[at].stop - (ends[at] - place)))
        return [self.take_from(lot, 1) for task in chosen if (lot := self.isolate(*task))]

    def take_where(self, is_wanted: Callable[[Lot], bool]) -> list[Lot]:
        taken = [lot for lot in self._lots if is_wanted(lot)]
        self._lots = [lot for lot in self._lots if not is_wanted(lot)]
        for lot in taken:
            self._tally(lot, -1)
        return taken

    def take_all(self) -> list[Lot]:
        return self.take_where(lambda _: True)

    def reassign(self, worker: int, is_wanted: Callable[[Lot], bool]) -> None:
        self.add(replace(lot, worker=worker) for lot in self.take_where(is_wanted))

    def isolate(self, chunk: int, offset: int) -> Lot | None:
        """Give a task a lot of its own, if it is here."""
        for place, lot in enumerate(self._lots):
            if lot.chunk == chunk and lot.start <= offset < lot.stop:
                cuts = [(lot.start, offset), (offset, offset + 1), (offset + 1, lot.stop)]
                self._lots[place : place + 1] = [lot.part(a, b) for a, b in cuts if a < b]
                return lot.part(offset, offset + 1)
        return None

    def _first(self, worker: int) -> int:
        return bisect.bisect_left(self._lots, worker, key=attrgetter("worker"))

    def _tally(self, lot: Lot, sign: int) -> None:
        self._count += sign * len(lot)
        counts = self._workers if lot.worker > ANYONE else self._counts
        counts[lot.worker] += sign * len(lot)
        if lot.worker > ANYONE and not counts[lot.worker]:
            del counts[lot.worker]
