"""A queue of one job's tasks, held as ranges in input order."""

import bisect
from collections.abc import Callable, Iterable, Iterator

from matrix.model.records import Lot


class LotQueue:
    def __init__(self) -> None:
        self._lots: list[Lot] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Lot]:
        return iter(self._lots)

    def add(self, lots: Iterable[Lot]) -> None:
        for lot in filter(len, lots):
            self._count += len(lot)
            place = bisect.bisect(self._lots, lot)
            if place and (before := self._lots[place - 1]).part(before.stop, lot.stop) == lot:
                self._lots[place - 1] = before.part(before.start, lot.stop)
            else:
                self._lots.insert(place, lot)

    def take_from(self, lot: Lot, count: int) -> Lot:
        """Remove up to `count` tasks from the front of one of the queue's lots."""
        place = bisect.bisect_left(self._lots, lot)
        if count < len(lot):
            self._lots[place] = lot.part(lot.start + count, lot.stop)
            lot = lot.part(lot.start, lot.start + count)
        else:
            del self._lots[place]
        self._count -= len(lot)
        return lot

    def take_last(self, count: int) -> list[Lot]:
        """Remove `count` tasks from the back, which is whole chunks while there are several."""
        taken: list[Lot] = []
        self._count -= count
        while count:
            lot = self._lots.pop()
            if count < len(lot):
                self._lots.append(lot.part(lot.start, lot.stop - count))
                lot = lot.part(lot.stop - count, lot.stop)
            taken.append(lot)
            count -= len(lot)
        return taken[::-1]

    def take_where(self, is_wanted: Callable[[Lot], bool]) -> list[Lot]:
        taken = [lot for lot in self._lots if is_wanted(lot)]
        self._lots = [lot for lot in self._lots if not is_wanted(lot)]
        self._count -= sum(map(len, taken))
        return taken

    def isolate(self, chunk: int, offset: int) -> None:
        """Give a task a lot of its own."""
        for place, lot in enumerate(self._lots):
            if lot.chunk == chunk and lot.start <= offset < lot.stop:
                cuts = [(lot.start, offset), (offset, offset + 1), (offset + 1, lot.stop)]
                self._lots[place : place + 1] = [lot.part(a, b) for a, b in cuts if a < b]
                return
