"""How many nodes the tasks of one group would keep busy, by their estimates."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from matrix.home.allocations.survey import SurveyedGroup
from matrix.model.resources import CORES, MEMORY, Amount, Demand
from matrix.model.task_classes import TaskClass


class GroupWork:
    def __init__(self, group: SurveyedGroup, *, may_grow: bool) -> None:
        """If the job `may_grow`, other tasks may wait for any of these, however short."""
        self._group = group
        self._load = group.load
        self._queued = self._completed(group.queued_classes, group.queued)
        known = itertools.chain(group.queued_classes, *group.running_classes.values())
        self._longest_s = 0.0 if may_grow else max((one.longest_s for one in known), default=0.0)

    def fills(
        self, nodes: Sequence[Amount], queued: int, pilots: Sequence[str], worth_s: float
    ) -> float:
        """How many sets of `nodes` so many queued tasks fill, with those that run on `pilots`.

        Each set is to work for `worth_s` at least.
        """
        group = self._group
        classes = [one.times(queued / group.queued) for one in self._queued] if queued else []
        for pilot in pilots:
            classes += self._completed(group.running_classes.get(pilot, []), group.running[pilot])
        span_s = self._span_s(worth_s)
        at_once: dict[tuple[int, int], float] = defaultdict(float)
        for one in classes:
            at_once[one.cpus, one.memory_bytes] += one.tasks * self._busy(one, span_s)
        sizes = [(_fitted(self._load.demand, *size, nodes), n) for size, n in at_once.items()]
        return _packed(sizes, nodes)

    def _completed(self, classes: list[TaskClass], tasks: int) -> list[TaskClass]:
        """Adds a class for the tasks that have no estimate."""
        demand, rest = self._load.demand, tasks - round(sum(one.tasks for one in classes))
        unknown = TaskClass(rest, demand.cpus, demand.memory_bytes, None, place=1.0)
        return [*classes, unknown] if rest > 0 else classes

    def _span_s(self, worth_s: float) -> float:
        """The time over which the work may be spread, without delaying the end of the job.

        The job outlasts its longest task, so the others need only start in time to end with that.
        """
        spans = (
            max(worth_s, self._longest_s - one.longest_s) / one.place
            for one in self._queued
            if one.place
        )
        return min([max(worth_s, self._longest_s), *spans])

    def _busy(self, tasks: TaskClass, span_s: float) -> float:
        """The part of the span for which one of the tasks runs."""
        seconds = self._load.seconds if tasks.seconds is None else tasks.seconds
        if seconds is None or self._load.max_running is not None:
            return 1.0
        return min(1.0, seconds / span_s)


def _fitted(demand: Demand, cpus: int, memory_bytes: int, nodes: Sequence[Amount]) -> Demand:
    """A node gives a task no more than it has, whatever was planned or predicted."""
    if (cpus, memory_bytes) == (demand.cpus, demand.memory_bytes):
        return demand
    node = max(nodes, key=lambda node: (bool(demand.need_alone(node)), node[MEMORY], node[CORES]))
    ranks = demand.ranks or 1
    cpus, memory_bytes = min(cpus, node[CORES]), min(memory_bytes, node[MEMORY] // ranks)
    fitted = replace(demand, cpus=cpus, memory_bytes=max(memory_bytes, demand.memory_bytes))
    return fitted if fitted.fits(nodes) else demand


def _packed(sizes: list[tuple[Demand, float]], nodes: Sequence[Amount]) -> float:
    """How many sets of `nodes` hold so many tasks of each size at once.

    Smaller tasks fill the gaps that larger ones leave. So what counts is the total of cores or of
    memory, or else how many tasks there are of some size and above.
    """
    by_slots = sorted((demand.at_once(nodes), tasks) for demand, tasks in sizes)
    larger = itertools.accumulate(tasks for _, tasks in by_slots)
    bounds = [tasks / slots for (slots, _), tasks in zip(by_slots, larger, strict=True)]
    for name in (CORES, MEMORY):
        if total := sum(node[name] for node in nodes):
            needs = ((one.need(one.ranks or 1, Amount())[name], tasks) for one, tasks in sizes)
            bounds.append(sum(need * tasks for need, tasks in needs) / total)
    return max(bounds, default=0.0)
