"""The order and widths that the scheduler gives a job, and its makespan under other run times.

The production scheduler takes about a millisecond for each task, so it runs once for each cluster
size. Each draw of run times is then forecast in the order in which it started the tasks. The
forecasts are corrected by the factor by which the scheduler differed from its own.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from matrix.model.estimate import Estimate
from matrix.model.job import JobSpec
from matrix.model.resources import CORES, GPUS, MEMORY, Amount, Demand
from matrix.planning.forecast import pooled_graph_makespan, pooled_makespan
from matrix.planning.prediction import Curve
from matrix.quote.planned import PlannedJob
from matrix.quote.run_times import Draw, KindBasis
from matrix.quote.sample import spread
from matrix.quote.simulated import PlannedTask, SimulatedJob

WHOLE_TASKS, WHOLE_NODES = 1000, 16
"""A larger job or cluster is simulated as a scale model."""
MODEL_TASKS = 400
_BETWEEN_S = 0.002
"""From one task's end to the next one's start."""


class Start(NamedTuple):
    place: int
    cpus: int
    """Per rank."""


class Forecast:
    """Tasks that start in a given order, on nodes that count as one pool."""

    def __init__(
        self,
        job: PlannedJob,
        starts: Sequence[Start],
        kinds: Sequence[KindBasis],
        node: Amount,
        least_shares: Sequence[float] = (),
    ) -> None:
        """`kinds` are by place, and `least_shares` by spec."""
        self.starts = starts
        self._places = [start.place for start in starts]
        specs = [job.specs[job.tasks[place].spec_id] for place in self._places]
        self._timeouts = [spec.timeout_s or math.inf for spec in specs]
        numbers: dict[tuple[bytes, int], int] = {}
        self._sorts: list[tuple[KindBasis, int]] = []
        """Each kind and count of cores that some task has."""
        self._sort_of: list[int] = []
        for (place, cpus), spec in zip(starts, specs, strict=True):
            key = kinds[place].kind, cpus * (spec.demand.ranks or 1)
            if key not in numbers:
                numbers[key] = len(self._sorts)
                self._sorts.append((kinds[place], key[1]))
            self._sort_of.append(numbers[key])
        self._shares = _shares(job, starts, node, least_shares)
        self._children = _children(job.tasks, self._places)

    def seconds(self, draw: Draw) -> list[float]:
        work, times = draw.work, [kind.time(cpus, draw.serial) for kind, cpus in self._sorts]
        seconds = [
            work[place] * times[sort] + _BETWEEN_S
            for place, sort in zip(self._places, self._sort_of, strict=True)
        ]
        has_timeouts = min(self._timeouts) < math.inf
        return list(map(min, seconds, self._timeouts)) if has_timeouts else seconds

    def timed_out(self, draw: Draw) -> int:
        return sum(map(float.__eq__, self.seconds(draw), self._timeouts))

    def node_s(self, seconds: Sequence[float]) -> float:
        """The time that the tasks would take on one node, if they packed perfectly."""
        return sum(map(float.__mul__, self._shares, seconds))

    def makespan_s(self, seconds: Sequence[float], nodes: float) -> float:
        if self._children:
            return pooled_graph_makespan(seconds, self._shares, nodes, self._children)
        return pooled_makespan(seconds, self._shares, nodes)

    @property
    def mean_share(self) -> float:
        return sum(self._shares) / len(self._shares)

    @property
    def largest_share(self) -> float:
        return max(self._shares)


class Schedule(NamedTuple):
    forecast: Forecast
    correction: float
    is_whole: bool
    """The scheduler ran every task on every node, and not a scale model."""


def schedule_of(
    job: PlannedJob,
    kinds: Sequence[KindBasis],
    draw: Draw,
    node: Amount,
    nodes: int,
    times_over: float,
) -> Schedule:
    """`kinds` has each task's. Each task stands for `times_over` of the whole job's."""
    places, few = _model(job, node, min(nodes, max(2, round(nodes / times_over))))
    draw, tasks = draw._replace(serial=Curve().serial), job.only(places)
    work = [
        min(draw.work[place], _longest_s(job.specs[task.spec_id], task, job.widths[place]))
        for place, task in zip(places, tasks, strict=True)
    ]
    specs = [
        replace(one, max_running=one.max_running and max(1, round(one.max_running * few / nodes)))
        for one in job.specs
    ]
    simulated = SimulatedJob(specs, tasks, work, few, node)
    starts = [Start(places[one.place], one.cpus) for one in simulated.starts]
    if not (is_whole := (len(places), few) == (len(job.tasks), nodes)):
        starts = [Start(place, job.widths[place]) for place, _ in starts]
    model = Forecast(job, starts, kinds, node, _least_shares(specs, few))
    correction = simulated.makespan_s / model.makespan_s(model.seconds(draw), few)
    if is_whole:
        return Schedule(model, correction, is_whole)
    forecast = Forecast(job, _all_starts(job, starts), kinds, node, _least_shares(job.specs, nodes))
    return Schedule(forecast, correction, is_whole)


def _least_shares(specs: Sequence[JobSpec], nodes: int) -> list[float]:
    """Under `--jobs N`, each task keeps an Nth of the cluster from the others."""
    return [nodes / spec.max_running if spec.max_running else 0.0 for spec in specs]


def _longest_s(spec: JobSpec, task: PlannedTask, cpus: int) -> float:
    """The most work that the task's timeout allows."""
    return (spec.timeout_s or math.inf) / task.curve.time(cpus * (spec.demand.ranks or 1))


def _model(job: PlannedJob, node: Amount, nodes: int) -> tuple[list[int], int]:
    """The places and the count of nodes to simulate: a like part of each, as far as may be."""
    count = len(job.tasks)
    fewest = max(fewest_nodes(spec.demand, node) or 1 for spec in job.specs)
    if count <= WHOLE_TASKS and nodes <= WHOLE_NODES:
        return list(range(count)), nodes
    part = min(1, MODEL_TASKS / count, WHOLE_NODES / nodes)
    few = max(fewest, min(nodes, max(2, round(nodes * part))))
    kept = max(1, min(count, MODEL_TASKS, round(count * few / nodes)))
    return sorted(place for place, _ in zip(spread(count), range(kept), strict=False)), few


def _all_starts(job: PlannedJob, modelled: Sequence[Start]) -> list[Start]:
    """With no start order, a task starts when its nearest forerunner in the model did."""
    if job.tasks[0].start_order:
        keys = [task.start_order for task in job.tasks]
    else:
        turns, keys = {start.place: turn for turn, start in enumerate(modelled)}, []
        turn = turns[min(turns)]
        for place in range(len(job.tasks)):
            keys.append(turn := turns.get(place, turn))
    return [Start(one, job.widths[one]) for one in sorted(range(len(keys)), key=keys.__getitem__)]


def fewest_nodes(demand: Demand, node: Amount) -> int | None:
    """None if no number of such nodes could run the task."""
    if not (each := demand.ranks_within(node, node)):
        return None
    return demand.whole_nodes or math.ceil((demand.ranks or 1) / each)


def _shares(
    job: PlannedJob, starts: Sequence[Start], node: Amount, least_shares: Sequence[float]
) -> list[float]:
    """The nodes that each task keeps from others, by what it takes most of."""

    @cache
    def share(spec_id: int, cpus: int, memory_bytes: int) -> float:
        spec = job.specs[spec_id]
        demand = replace(spec.demand, cpus=cpus, memory_bytes=memory_bytes)
        least = least_shares[spec_id] if least_shares else 0.0
        if (need := demand.need_alone(node)) is None:
            spanned = (demand.ranks or 1) / demand.ranks_within(node, node)
            return float(max(least, demand.whole_nodes or spanned))
        return max(least, 1 / (node // need) if is_uniform else _largest_part(need, node))

    def memory_of(task: PlannedTask, cpus: int) -> int:
        demand = job.specs[task.spec_id].demand
        if not demand.is_memory_auto:
            return demand.memory_bytes
        predicted = (task.estimate or Estimate(cpus)).on(cpus).upper_bytes or 0
        return min(predicted, node[MEMORY] // (demand.ranks or 1))

    keys = [(job.tasks[at].spec_id, cpus, memory_of(job.tasks[at], cpus)) for at, cpus in starts]
    is_uniform = len(set(keys)) == 1
    return [share(*key) for key in keys]


def _largest_part(need: Amount, node: Amount) -> float:
    parts = [count / node[name] for name, count in need.counts.items() if count and name != GPUS]
    gpus = need.gpu_parts and need.gpu_parts / node.gpu_parts
    return max(need[CORES] / node[CORES], gpus, *parts)


def _children(tasks: Sequence[PlannedTask], places: Sequence[int]) -> list[list[int]]:
    """By turn. Empty if no task waits for another."""
    turns = {place: turn for turn, place in enumerate(places)}
    children: list[list[int]] = [[] for _ in places]
    for turn, place in enumerate(places):
        for parent in tasks[place].parents:
            if parent in turns:
                children[turns[parent]].append(turn)
    return children if any(children) else []
