"""Finds the calls of an unsent chunk whose values nobody but their dependants can ever ask for.

The executor keeps every unfinished future, so none is collected, and no finalizer can say that the
user has let go of one. Its references are counted instead. Any that is not known here, be it the
user's or that of a dependant elsewhere, keeps the value.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from matrix.futures.future import TaskFuture
from matrix.futures.references import has_only


def dropped_calls(
    futures: Sequence[TaskFuture[Any]],
    pipelined: Mapping[int, list[int]],
    is_unfinished: Callable[[Future[Any]], bool],
) -> frozenset[int]:
    """Their offsets in `futures`, which is the chunk's own list.

    The known references are that list's, the one that `is_unfinished` tells of, and those in the
    `parents` of pipelined dependants.
    """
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
        if has_only(1 + count, futures, at)
        # In this order: a future that is unfinished now was so when it was counted, and nobody
        # can add a callback after that count. Whoever waits for a future refers to it.
        and is_unfinished(futures[at])
        and not futures[at].has_callbacks
    )
