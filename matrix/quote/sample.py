"""Chooses the tasks that `--sample` runs."""

import heapq
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from random import Random

from matrix.client.submit.start_order import OrderingOptions
from matrix.planning.ordering import Graph
from matrix.quote.run_times import look_up
from matrix.quote.tasks import ListedTasks

CANDIDATES = 16_384
"""Of more tasks, so many are measured, at random."""
RUNS_OF_EACH = 3
"""Every kind gets so many runs before the rest are shared in proportion."""
_GOLDEN = (math.sqrt(5) - 1) / 2


def sample_of(
    ordering: OrderingOptions, tasks: ListedTasks, left: Sequence[int], count: int
) -> list[int]:
    """Returns at most `count` of the places in `left`, and their ancestors that have run."""
    if len(left) > (most := max(CANDIDATES, count)) and not any(tasks.parents):
        left = sorted(Random(1).sample(left, most))
    candidates = tasks.only(left)
    known = look_up(ordering, candidates, None)
    kinds, features = [one.kind for one in known], [one.measured.features for one in known]
    chosen = {left[one] for one in choose_sample(kinds, features, candidates.parents, count)}
    for place in list(chosen):
        chosen |= _with_ancestors(place, tasks.parents, chosen, len(tasks))
    return sorted(chosen)


def choose_sample(
    kinds: Sequence[Hashable], features: Sequence[Mapping[str, float]], parents: Graph, count: int
) -> list[int]:
    """Returns at most `count` places, which include the ancestors of each.

    They are spread evenly over each kind's tasks, as sorted by their features or else as given.
    """
    by_kind: dict[Hashable, list[int]] = {}
    for place in sorted(range(len(kinds)), key=lambda one: tuple(features[one].values())):
        by_kind.setdefault(kinds[place], []).append(place)
    chosen: set[int] = set()
    for *_, place in heapq.merge(*map(_candidates, by_kind.values())):
        if len(chosen) == count:
            break
        chosen |= _with_ancestors(place, parents, chosen, count - len(chosen))
    return sorted(chosen)


def spread(count: int) -> Iterator[int]:
    """Each number below `count` once. Any first few are evenly spread, and follow no period."""
    seen: set[int] = set()
    step = 0
    while len(seen) < count:
        if (number := int((0.5 + step * _GOLDEN) % 1 * count)) not in seen:
            seen.add(number)
            yield number
        step += 1


def _candidates(places: list[int]) -> Iterator[tuple[float, int, int]]:
    """Each place, after the keys by which it is sorted among those of other kinds."""
    for number, at in enumerate(spread(len(places))):
        yield (number >= RUNS_OF_EACH) * number / len(places), number, places[at]


def _with_ancestors(place: int, parents: Graph, chosen: set[int], room: int) -> set[int]:
    """What must run, beyond `chosen`, for the task to run. Empty if that is more than `room`."""
    needed, unread = {place} - chosen, [place]
    while unread:
        for parent in parents[unread.pop()]:
            if parent not in needed and parent not in chosen:
                needed.add(parent)
                unread.append(parent)
                if len(needed) > room:
                    return set()
    return needed
