"""How many cores each moldable task should get.

Cores are used best by narrow tasks, but a job lasts as long as its longest. So each task gets the
fewest with which it meets a deadline, and the deadline is the earliest that leaves room for all.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

from matrix.formats.graphs import running_order
from matrix.model.resources import CORES, MEMORY, Amount, Demand
from matrix.planning.forecast import ForecastTask, ends_of
from matrix.planning.ordering import Graph, largest_first
from matrix.planning.scaling import Curve

PROBES, PROBE_FACTOR = 3, 4
"""With no measured curve, the last few tasks are made wider. That costs little, and measures it."""
_DEADLINE_FACTORS = (2, 1.7, 1.5, 1.35, 1.2, 1.1, 1.05, 1, 0.9, 0.8, 0.65, 0.5)
"""Tasks do not pack perfectly, so deadlines around the ideal are tried. The first wins a tie."""
_MAX_PACKING = 20_000
"""The most tasks times nodes for which packings are tried. Among more, packing matters little."""
_HALVINGS = 20


class Moldable(NamedTuple):
    work_s: float
    """The task's run time on one core."""
    curve: Curve
    least: int
    most: int

    def seconds(self, cpus: int) -> float:
        return self.work_s * self.curve.time(cpus)

    def width_for(self, deadline_s: float) -> int:
        serial = self.curve.serial
        if serial == 1 or self.seconds(self.least) <= deadline_s:
            return self.least
        if self.seconds(self.most) >= deadline_s:
            return self.most
        return math.ceil((1 - serial) / (deadline_s / self.work_s - serial) - 1e-9)


def useful_widths(
    demand: Demand,
    predicted_bytes: Callable[[int], int] | None,
    node: Amount,
    least_cores: int = 1,
) -> range:
    """A task that takes a share of a node's memory may as well have that share of its cores.

    So it is at least as wide as makes its memory for each core fit the node's, and never so wide
    that the whole does not. `predicted_bytes` gives its memory on so many cores. It is to have
    `least_cores` too, if it can use them.
    """
    cores, room = node[CORES], node[MEMORY]
    widths = range(demand.cpus, max(demand.cpus, min(demand.max_cpus or 0, cores)) + 1)
    if len(widths) == 1:
        return widths

    def memory(cpus: int) -> int:
        return demand.memory_bytes or (predicted_bytes(cpus) if predicted_bytes else 0)

    def is_wide_enough(cpus: int) -> bool:
        return cpus >= least_cores and (not room or memory(cpus) * cores <= room * cpus)

    if room and memory(widths[0]) < memory(widths[-1]) > room:
        widths = widths[: max(1, bisect_right(widths, room, key=memory))]
    # If none is wide enough, the widest idles the fewest cores.
    return widths[bisect_left(widths[:-1], True, key=is_wide_enough) :]


def width_range(
    demand: Demand, predicted_bytes: Callable[[int], int] | None, capacities: Sequence[Amount]
) -> tuple[int, int]:
    """The least and the most of a task's useful widths, on the node with the most cores."""
    if not (demand.max_cpus and capacities):
        return demand.cpus, demand.cpus
    widths = useful_widths(demand, predicted_bytes, max(capacities, key=lambda node: node[CORES]))
    return widths[0], widths[-1]


def choose_widths(
    tasks: Sequence[Moldable], parents: Graph, cores: Sequence[int], max_running: int | None = None
) -> list[int]:
    """Returns each task's cores. Tasks at the same depth of a graph are taken to run together.

    `cores` has each node's number of cores.
    """
    widths = [task.least for task in tasks]
    if not cores or all(task.least == task.most for task in tasks):
        return widths
    depths = [0] * len(tasks)
    levels: dict[int, list[int]] = {}
    for place in running_order(parents):
        depths[place] = 1 + max((depths[parent] for parent in parents[place]), default=0)
        levels.setdefault(depths[place], []).append(place)
    share = sum(cores) // max_running if max_running else 1
    for places in levels.values():
        some = [tasks[at] for at in places]
        some = [one._replace(least=min(max(one.least, share), one.most)) for one in some]
        for place, width in zip(places, _side_by_side(some, cores), strict=True):
            widths[place] = width
    return widths


def _side_by_side(tasks: list[Moldable], cores: Sequence[int]) -> list[int]:
    total = sum(cores)
    order = largest_first([task.seconds(task.least) for task in tasks])
    # Only a task that outlasts the cores' mean load is widened, and there are fewer than cores.
    longest = [tasks[place] for place in order[: 2 * total]]
    rest = sum(tasks[at].least * tasks[at].seconds(tasks[at].least) for at in order[2 * total :])

    def steps(deadline_s: float) -> list[ForecastTask]:
        return [
            ForecastTask(one.seconds(cpus := one.width_for(deadline_s)), cpus) for one in longest
        ]

    def load_s(some: list[ForecastTask]) -> float:
        return (rest + sum(step.seconds * step.cpus for step in some)) / total

    early, late = max(step.seconds for step in steps(0)), longest[0].seconds(longest[0].least)
    for _ in range(_HALVINGS if early < late else 0):
        middle = (early + late) / 2
        early, late = (early, middle) if load_s(steps(middle)) <= middle else (middle, late)
    best = steps(late)
    if len(longest) * len(cores) <= _MAX_PACKING:
        candidates = (steps(late * factor) for factor in _DEADLINE_FACTORS)
        best = min(candidates, key=lambda some: max(load_s(some), *ends_of(some, cores)))
    widths = [task.least for task in tasks]
    for place, step in zip(order, best, strict=False):
        widths[place] = step.cpus
    if len({task.work_s for task in tasks}) == 1 and len(tasks) > total:
        for place in order[-min(PROBES, len(tasks) // 2) :]:
            if not (task := tasks[place]).curve.is_measured:
                widths[place] = max(widths[place], min(task.most, PROBE_FACTOR * task.least))
    return widths
