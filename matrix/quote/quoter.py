"""Quotes for clusters of any size, and the sizes that are worth a quote."""

import math
import operator
from collections.abc import Sequence, Set
from functools import cache, cached_property
from random import Random
from statistics import median
from typing import NamedTuple

from matrix.client.history.samples import History
from matrix.client.submit.estimates import ESTIMATED_TASKS
from matrix.client.submit.start_order import OrderingOptions
from matrix.model.errors import InputError
from matrix.model.resources import CORES, Amount
from matrix.quote.forecast import Forecast, QuotedStart
from matrix.quote.memory import MemoryNeed, memory_need, refuse_too_large
from matrix.quote.nodes import fewest_nodes
from matrix.quote.planned import QuotedJob
from matrix.quote.run_times import Draw, KnownTask, RunTimes
from matrix.quote.schedule import MODEL_NODES, schedule_of
from matrix.quote.tasks import ListedTasks

MAX_NODES = 4096
MAX_WORKFLOW_TASKS = 50_000
CONFIDENCE = 0.96
"""The share of draws that end within the upper bound."""
LARGE_TASKS = 4000
SIZES, LARGE_MOLDABLE_SIZES = 5, 3
FEWEST_DRAWS, MOST_DRAWS, DRAWN_TASKS = 100, 400, 1_000_000
_WAVES = 8
"""Of a job that is quoted from a part, so many tasks for each slot are forecast one by one."""


class Quote(NamedTuple):
    nodes: int
    makespan_s: float
    upper_makespan_s: float
    core_hours: float
    """It counts all the nodes' cores until the makespan, busy or not."""
    memory: MemoryNeed | None = None
    is_whole: bool = True
    """The scheduler ran every task on every node, and not a scale model."""


def quoted_part(tasks: ListedTasks, left: Sequence[int]) -> ListedTasks:
    """The tasks that are left, or of too many, some at random that stand for the rest."""
    if not any(tasks.parents):
        return tasks.only(Random(0).sample(left, min(len(left), ESTIMATED_TASKS)))
    if len(left) > MAX_WORKFLOW_TASKS:
        raise InputError(
            f"with dependencies, a quote is for at most {MAX_WORKFLOW_TASKS:,} tasks. "
            "Quote the workflow for a part of its rows, and multiply its times."
        )
    return tasks.only(left)


class Quoter:
    def __init__(
        self,
        ordering: OrderingOptions,
        tasks: ListedTasks,
        known: Sequence[KnownTask],
        history: History,
        node: Amount,
        total: int,
    ) -> None:
        """`tasks` stand for `total`, and each fits some number of such nodes."""
        refuse_too_large(ordering.specs, tasks, known, node)
        if total > len(tasks):  # As `run` does with so many.
            ordering = ordering._replace(order=ordering.order or "given")
        self._ordering, self.tasks, self._history, self._node = ordering, tasks, history, node
        self._times_over = total / len(tasks)
        self.run_times = RunTimes(known, history)
        by_name = {one.kind: one for one in self.run_times.kinds}
        self._kinds = [by_name[task.kind] for task in known]
        random, count = Random(0), min(MOST_DRAWS, max(FEWEST_DRAWS, DRAWN_TASKS // len(tasks)))
        self._draws = [self.run_times.draw(random) for _ in range(count)]
        self.fewest = max(fewest_nodes(spec.demand, node) or 1 for spec in ordering.specs)
        """The fewest nodes that every task fits."""
        self.is_simulated = self.fewest <= MODEL_NODES
        self.max_running = ordering.specs[0].max_running
        self.is_moldable = ordering.is_moldable
        self.is_large = len(tasks) > LARGE_TASKS
        self.draw_count = count
        self.quote = cache(self._quote)
        self._planned = cache(self._plan)

    def sizes(self) -> list[int]:
        """Powers of two, up to the size at which more nodes would hardly help."""
        most = self._enough_nodes
        powers = (1 << power for power in range(most.bit_length() + 1))
        sizes = sorted({min(max(one, self.fewest), MAX_NODES) for one in powers if one < 2 * most})
        count = LARGE_MOLDABLE_SIZES if self.is_large and self.is_moldable else SIZES
        return sorted({*sizes[:: math.ceil((len(sizes) - 1) / (count - 1)) or 1], sizes[-1]})

    @cached_property
    def most(self) -> int:
        """The size at which every task could start at once."""
        wanted = self._widest.mean_share * len(self.tasks) * self._times_over
        if self.max_running:
            wanted = min(wanted, self.max_running * self._widest.largest_share)
        return min(MAX_NODES, max(self.fewest, math.ceil(wanted - 1e-6)))

    @cached_property
    def work_s(self) -> float:
        """In core-seconds, with each task at its fewest cores."""
        forecast = self._narrowest
        cores = [cpus * self._ranks(place) for place, cpus in forecast.starts]
        seconds = forecast.seconds(self._typical)
        return self._times_over * sum(map(operator.mul, seconds, cores))

    @property
    def timed_out(self) -> int:
        """How many tasks a typical run would end at their timeouts."""
        return round(self._times_over * self._widest.timed_out(self._typical))

    def may_have_other_width(self, places: Sequence[int], widths: Set[int]) -> bool:
        return any(
            one.starts[place].cpus * self._ranks(place) not in widths
            for one in (self._narrowest, self._widest)
            for place in places
        )

    @cached_property
    def floor_s(self) -> float:
        """About the upper bound on a cluster of any size."""
        forecast = self._widest
        return _upper([forecast.makespan_s(forecast.seconds(one), math.inf) for one in self._draws])

    @cached_property
    def upper_node_s(self) -> float:
        """The upper bound on one node, if the tasks packed perfectly."""
        forecast = self._narrowest
        node_s = [forecast.node_s(forecast.seconds(draw)) for draw in self._draws]
        return self._times_over * _upper(node_s)

    @property
    def _enough_nodes(self) -> int:
        narrowest, widest, draw = self._narrowest, self._widest, self._typical
        longest_s = widest.makespan_s(widest.seconds(draw), math.inf)
        node_s = self._times_over * narrowest.node_s(narrowest.seconds(draw))
        return min(self.most, max(self.fewest, math.ceil(2 * node_s / longest_s)))

    @cached_property
    def _typical(self) -> Draw:
        return sorted(self._draws, key=lambda draw: sum(draw.work))[len(self._draws) // 2]

    @cached_property
    def _narrowest(self) -> Forecast:
        return self._at_widths([spec.demand.cpus for spec in self._ordering.specs])

    @cached_property
    def _widest(self) -> Forecast:
        demands = (spec.demand for spec in self._ordering.specs)
        return self._at_widths(
            [min(one.max_cpus or one.cpus, self._node[CORES]) for one in demands]
        )

    def _at_widths(self, by_spec: Sequence[int]) -> Forecast:
        job = self._job_for(self.fewest)
        starts = [QuotedStart(place, by_spec[task.spec_id]) for place, task in enumerate(job.tasks)]
        return Forecast(job, starts, self._kinds, self._node)

    def _ranks(self, place: int) -> int:
        job = self._job_for(self.fewest)
        return job.specs[job.tasks[place].spec_id].demand.ranks or 1

    def _job_for(self, nodes: int) -> QuotedJob:
        """Only a moldable job's plan depends on the cluster's size."""
        return self._planned(nodes if self.is_moldable else self.fewest)

    def _plan(self, nodes: int) -> QuotedJob:
        capacities = [self._node] * math.ceil(nodes / self._times_over)
        return QuotedJob(
            self._ordering,
            self.tasks,
            self._history,
            capacities,
            self._kinds,
            is_part=self._times_over > 1,
        )

    def _quote(self, nodes: int) -> Quote:
        job = self._job_for(nodes)
        forecast, correction, is_whole = schedule_of(
            job, self._kinds, self._typical, self._node, nodes, self._times_over
        )
        # With no start order, chance decides which tasks a thief leaves until last.
        is_by_chance, random = nodes > 1 and not job.tasks[0].start_order, Random(0)
        ends = []
        for number, draw in enumerate(self._draws):
            shift = random.randrange(len(job.tasks)) if is_by_chance and number % 2 else 0
            ends.append(correction * self._makespan_s(forecast, draw, nodes, shift))
        makespan_s = median(ends)
        core_hours = nodes * self._node[CORES] * makespan_s / 3600
        memory = memory_need(
            job, self.run_times.tasks, forecast.starts, self._node, self._times_over
        )
        is_whole = is_whole and self._times_over == 1
        return Quote(nodes, makespan_s, _upper(ends), core_hours, memory, is_whole)

    def _makespan_s(self, forecast: Forecast, draw: Draw, nodes: int, shift: int) -> float:
        """A part of a job is forecast as its last waves, on a part of the nodes."""
        seconds = forecast.seconds(draw)
        if self._times_over == 1:
            return forecast.makespan_s(seconds, nodes, shift)
        slots = nodes / forecast.mean_share
        parts = min(self._times_over, max(1, _WAVES * slots / len(seconds)))
        earlier_s = (self._times_over - parts) * forecast.node_s(seconds) / nodes
        return earlier_s + forecast.makespan_s(seconds, nodes / parts, shift)


def _upper(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(CONFIDENCE * len(values)) - 1]
