"""EASY backfill: what may start without delaying a task that waits."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from matrix.model.gpu_shares import Gpus, GpuShare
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
    at, certain = now, free
    ordered = sorted(usages, key=lambda usage: (usage.until, usage.amount[CORES]))
    for usage in ordered:
        if free // need:
            break
        free += usage.amount
        if usage.until == math.inf:
            at = now
        else:
            at, certain = max(now, usage.until), free
    extra = free - need
    if certain is not free and need.gpu_parts and (need.gpu_shares or certain.gpu_shares):
        extra = extra.with_gpus(_gpus_left_over(certain, ordered, need))
    return Shadow(at, extra)


def _gpus_left_over(certain: Amount, usages: list[Usage], need: Amount) -> Gpus:
    """Whichever usages of unknown length end first. `certain` is free without any of them.

    Any shared GPU may be the first to have room. So each has only as much to spare as `need` would
    leave of it, if its smallest share were the one to end.
    """
    if (left := certain.gpus.minus(need.gpus)).whole >= 0:
        return left
    unknown = (s for usage in usages if usage.until == math.inf for s in usage.amount.gpu_shares)
    smallest = {share.gpu: share.parts for share in sorted(unknown, reverse=True)}
    wanted = need.gpu_parts
    spare = (
        GpuShare(max(0, room.parts + smallest.get(room.gpu, 0) - wanted), room.gpu)
        for room in certain.gpu_shares
    )
    return Gpus(0, tuple(sorted(spare)))
