"""The order in which tasks should start. A task's *place* is its position in the job, from 0."""

import heapq
from collections.abc import Sequence

from matrix.formats.graphs import running_order

Graph = Sequence[Sequence[int]]
"""Each task's parents, by place."""


def start_orders_of(order: Sequence[int]) -> list[int]:
    """Given the places in the order in which they start, returns each one's start order, from 1."""
    start_orders = [0] * len(order)
    for start_order, place in enumerate(order, 1):
        start_orders[place] = start_order
    return start_orders


def largest_first(amounts: Sequence[float]) -> list[int]:
    """Returns the places by falling amount. Equal amounts keep their order."""
    return sorted(range(len(amounts)), key=amounts.__getitem__, reverse=True)


def longest_paths(parents: Graph, seconds: Sequence[float]) -> list[float]:
    """For each task, the least time from its start to the end of all that waits for it."""
    paths = list(seconds)
    for place in reversed(running_order(parents)):
        for parent in parents[place]:
            paths[parent] = max(paths[parent], seconds[parent] + paths[place])
    return paths


def critical_start_orders(parents: Graph, seconds: Sequence[float]) -> list[int]:
    """Returns start orders that put first the task with the longest path to the graph's end."""
    return start_orders_of(largest_first(longest_paths(parents, seconds)))


def serial_order(parents: Graph, start_orders: Sequence[int]) -> list[int]:
    """Returns the places as one core would run them: always the ready task of least start order."""
    if not any(parents):
        return sorted(range(len(start_orders)), key=start_orders.__getitem__)
    children: dict[int, list[int]] = {}
    for place, some in enumerate(parents):
        for parent in some:
            children.setdefault(parent, []).append(place)
    awaited = [len(some) for some in parents]
    ready = sorted((start_orders[place], place) for place, count in enumerate(awaited) if not count)
    order = []
    while ready:
        order.append(place := heapq.heappop(ready)[1])
        for child in children.get(place, ()):
            awaited[child] -= 1
            if not awaited[child]:
                heapq.heappush(ready, (start_orders[child], child))
    return order
