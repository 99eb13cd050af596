"""The order in which tasks should start. A task's *place* is its position in the job, from 0."""

import heapq
from collections.abc import Sequence

from matrix.formats.graphs import running_order

Graph = Sequence[Sequence[int]]
"""Each task's parents, by place."""


def turns_of(order: Sequence[int]) -> list[int]:
    """Each place's turn, from 1."""
    turns = [0] * len(order)
    for turn, place in enumerate(order, 1):
        turns[place] = turn
    return turns


def largest_first(amounts: Sequence[float]) -> list[int]:
    """Equal ones keep their order."""
    return sorted(range(len(amounts)), key=amounts.__getitem__, reverse=True)


def longest_paths(parents: Graph, seconds: Sequence[float]) -> list[float]:
    """For each task, the least time from its start to the end of all that waits for it."""
    paths = list(seconds)
    for place in reversed(running_order(parents)):
        for parent in parents[place]:
            paths[parent] = max(paths[parent], seconds[parent] + paths[place])
    return paths


def critical_turns(parents: Graph, seconds: Sequence[float]) -> list[int]:
    """Turns that put first the task with the longest path to the end of the graph."""
    return turns_of(largest_first(longest_paths(parents, seconds)))


def start_order(parents: Graph, turns: Sequence[int]) -> list[int]:
    """The places as one core would run them: always the lowest turn that waits for nothing."""
    if not any(parents):
        return sorted(range(len(turns)), key=turns.__getitem__)
    children: dict[int, list[int]] = {}
    for place, some in enumerate(parents):
        for parent in some:
            children.setdefault(parent, []).append(place)
    awaited = [len(some) for some in parents]
    ready = sorted((turn, place) for place, turn in enumerate(turns) if not awaited[place])
    order = []
    while ready:
        order.append(place := heapq.heappop(ready)[1])
        for child in children.get(place, ()):
            awaited[child] -= 1
            if not awaited[child]:
                heapq.heappush(ready, (turns[child], child))
    return order
