"""When a job's tasks would end: for the time that it still needs, for widths and for quotes."""

import heapq
from bisect import bisect
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from matrix.planning.ordering import Graph

TRUST = 0.1
"""The forecast has the same weight as this fraction of the job, once that has been seen to run."""
_ROUNDING = 1e-6


class ForecastTask(NamedTuple):
    seconds: float
    cpus: int
    parents: Sequence[int] = ()
    """The parents' places among the earlier tasks."""


def ends_of(tasks: Iterable[ForecastTask], cores: Sequence[int]) -> list[float]:
    """Returns when each task ends, if they start in order, each on the node that is ready first.

    `cores` has each node's number of cores.
    """
    nodes = [[0.0] * count for count in cores]
    ends: list[float] = []
    for seconds, wanted, parents in tasks:
        cpus = min(wanted, max(cores))
        free_at = min((one for one in nodes if len(one) >= cpus), key=lambda one: one[cpus - 1])
        start = max([free_at[cpus - 1], *(ends[parent] for parent in parents)])
        ends.append(end := start + seconds)
        # Take the cores that come free last before the start, which leaves the rest to others.
        taken = bisect(free_at, start)
        del free_at[taken - cpus : taken]
        at = bisect(free_at, end)
        free_at[at:at] = [end] * cpus
    return ends


def time_left(ends: Sequence[float], done: int, done_at: float, now: float) -> float | None:
    """Returns the seconds that the job still needs, or None if it is overdue.

    `ends` is the forecast, ascending, and the `done`th task in fact ended at `done_at`. The rest of
    the forecast is stretched by as much as it has been off so far.
    """
    if done >= len(ends) or not ends[-1]:
        return None
    reached, trust = ends[done - 1] if done else 0.0, TRUST * ends[-1]
    left = (ends[-1] - reached) * (done_at + trust) / (reached + trust) - (now - done_at)
    return left if left > 0 else None


def pooled_makespan(seconds: Iterable[float], shares: Sequence[float], nodes: float) -> float:
    """When the last task ends, if they start in order, each as soon as its share of a node is free.

    The nodes count as one pool. That is quick enough to repeat for hundreds of draws.
    """
    least = min(distinct := set(shares))
    if all(abs(one / least - round(one / least)) < _ROUNDING for one in distinct) and (
        (wanted := sum(shares) / least) <= 2 * len(shares)
    ):
        return _in_slots(seconds, shares, least, int(min(wanted, nodes / least) + _ROUNDING))
    running: list[tuple[float, float]] = []
    now, free = 0.0, nodes + _ROUNDING
    for each, share in zip(seconds, shares, strict=True):
        while free < share and running:
            now, freed = heapq.heappop(running)
            free += freed
        free -= share
        heapq.heappush(running, (now + each, share))
    return max(running)[0]


def _in_slots(seconds: Iterable[float], shares: Sequence[float], slot: float, count: int) -> float:
    """The usual case, in a third of the time: most tasks take one slot, and the rest several."""
    free_at = [0.0] * max(1, count)
    for each, share in zip(seconds, shares, strict=True):
        if share == slot:
            heapq.heapreplace(free_at, free_at[0] + each)
            continue
        taken = [heapq.heappop(free_at) for _ in range(min(len(free_at), round(share / slot)))]
        for _ in taken:
            heapq.heappush(free_at, taken[-1] + each)
    return max(free_at)


def pooled_graph_makespan(
    seconds: Sequence[float], shares: Sequence[float], nodes: float, children: Graph
) -> float:
    """As `pooled_makespan`, for tasks that others wait for. The first that is ready starts."""
    awaited = [0] * len(seconds)
    for child in chain.from_iterable(children):
        awaited[child] += 1
    ready = [place for place, count in enumerate(awaited) if not count]
    running: list[tuple[float, int]] = []
    now, free = 0.0, nodes + _ROUNDING
    while ready or running:
        while ready and (shares[ready[0]] <= free or not running):
            free -= shares[place := heapq.heappop(ready)]
            heapq.heappush(running, (now + seconds[place], place))
        now, place = heapq.heappop(running)
        free += shares[place]
        for child in children[place]:
            awaited[child] -= 1
            if not awaited[child]:
                heapq.heappush(ready, child)
    return now
