"""EASY backfill: what may start without delaying a task that waits."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from matrix.model.resources import CORES, Amount


class Usage(NamedTuple):
    """Resources in use, and when they come free at the latest: infinity if that is unknown."""

    until: float
    amount: Amount


class Shadow(NamedTuple):
    """A waiting task's shadow time, and the resources that will be left over when it starts.

    Another task may start first if it ends by `at`, or if it needs no more than `extra`.
    """

    at: float
    extra: Amount


def shadow(now: float, free: Amount, usages: Iterable[Usage], need: Amount) -> Shadow:
    """Returns when `need` can be met, and what is left over then.

    If that depends on a usage of unknown length, it could be at any moment, so no task is short
    enough. Of such usages the small ones are assumed to end first, which leaves the least over.
    """
    at = now
    for usage in sorted(usages, key=lambda usage: (usage.until, usage.amount[CORES])):
        if free // need:
            break
        free += usage.amount
        at = now if usage.until == math.inf else max(now, usage.until)
    return Shadow(at, free - need)
