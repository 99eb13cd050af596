"""Finds the calls of an unsent chunk whose values nobody but their dependants can ever ask for.

The executor keeps every unfinished future, so none is collected, and no finalizer can say that the
user has let go of one. Its references are counted instead. Any that is not known here, be it the
user's or that of a dependant elsewhere, keeps the value.
"""

import operator
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from matrix.futures.future import TaskFuture


def _references(things: Sequence[object], at: int) -> tuple[int, ...]:
    """Strong and weak. No bytecode runs between the two counts, so no other thread does."""
    counters = sys.getrefcount, weakref.getweakrefcount
    return tuple(map(operator.call, counters, [things[at]] * 2))


_IN_A_LIST = _references([object()], 0)[0]
"""What this interpreter counts for an object that only a list refers to."""
_has_gil: Callable[[], bool] = getattr(sys, "_is_gil_enabled", lambda: True)


def dropped_calls(
    futures: Sequence[TaskFuture[Any]],
    pipelined: Mapping[int, list[int]],
    is_unfinished: Callable[[Future[Any]], bool],
) -> frozenset[int]:
    """Their offsets in `futures`, which is the chunk's own list.

    The known references are that list's, the one that `is_unfinished` tells of, and those in the
    `parents` of pipelined dependants.
    """
    if not _has_gil():
        return frozenset()
    # These lists are held, so that what they add to a count stays if another thread clears one.
    parents = {child: futures[child].parents for child in pipelined}
    known: Counter[int] = Counter()
    for child, offsets in pipelined.items():
        mentions = Counter(map(id, parents[child]))
        for at in offsets:
            known[at] += mentions[id(futures[at])]
    return frozenset(
        at
        for at, count in known.items()
        if _references(futures, at) == (_IN_A_LIST + 1 + count, 0)
        # In this order: a future that is unfinished now was so when it was counted, and nobody
        # can add a callback after that count. Whoever waits for a future refers to it.
        and is_unfinished(futures[at])
        and not futures[at]._done_callbacks
    )
