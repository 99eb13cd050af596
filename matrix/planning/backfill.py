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
    """Another task may start if it ends by `at`, or if it needs no more than `extra`."""

    at: float
    extra: Amount


def shadow(now: float, free: Amount, holds: Iterable[Usage], need: Amount) -> Shadow:
    """When `need` can be met, and what is left over then.

    If that depends on a hold of unknown length, it could be at any moment, so no task is short
    enough. Small holds are assumed to end first, which leaves the least over.
    """
    at = now
    for hold in sorted(holds, key=lambda hold: (hold.until, hold.amount[CORES])):
        if free // need:
            break
        free += hold.amount
        at = now if hold.until == math.inf else max(now, hold.until)
    return Shadow(at, free - need)
