"""The order and widths that the scheduler gives a job, and its makespan under other run times.

The production scheduler takes about a millisecond for each task, so it runs once for each cluster
size. Each draw of run times is then forecast in the order in which it started the tasks. The
forecasts are corrected by the factor by which the scheduler differed from its own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from matrix.model.job import JobSpec
from matrix.model.resources import Amount
from matrix.planning.prediction import Curve
from matrix.quote.forecast import Forecast, QuotedStart
from matrix.quote.nodes import fewest_nodes
from matrix.quote.planned import QuotedJob
from matrix.quote.run_times import Draw, KindBasis
from matrix.quote.sample import spread
from matrix.quote.simulated import PlannedTask, SimulatedJob

WHOLE_TASKS, WHOLE_NODES = 1000, 16
"""A larger job or cluster is simulated as a scale model."""
MODEL_TASKS = 400
MODEL_NODES = 64
"""If a task spans more nodes, nothing is simulated, and the forecast is not corrected."""


class CorrectedForecast(NamedTuple):
    forecast: Forecast
    correction: float
    is_whole: bool
    """The scheduler ran every task on every node, and not a scale model."""


def schedule_of(
    job: QuotedJob,
    kinds: Sequence[KindBasis],
    draw: Draw,
    node: Amount,
    nodes: int,
    times_over: float,
) -> CorrectedForecast:
    """`kinds` is by place. Each task stands for `times_over` of the whole job's."""
    places, few = _model(job, node, min(nodes, max(2, round(nodes / times_over))))
    if few > MODEL_NODES:
        in_order = sorted(range(len(job.tasks)), key=lambda place: job.tasks[place].start_order)
        starts = [QuotedStart(place, job.widths[place]) for place in in_order]
        forecast = Forecast(job, starts, kinds, node, _least_shares(job.specs, nodes))
        return CorrectedForecast(forecast, 1.0, is_whole=False)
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
    starts = [QuotedStart(places[one.place], one.cpus) for one in simulated.starts]
    if not (is_whole := (len(places), few) == (len(job.tasks), nodes)):
        starts = [QuotedStart(place, job.widths[place]) for place, _ in starts]
    model = Forecast(job, starts, kinds, node, _least_shares(specs, few))
    correction = simulated.makespan_s / model.makespan_s(model.seconds(draw), few)
    if is_whole:
        return CorrectedForecast(model, correction, is_whole)
    forecast = Forecast(job, _all_starts(job, starts), kinds, node, _least_shares(job.specs, nodes))
    return CorrectedForecast(forecast, correction, is_whole)


def _least_shares(specs: Sequence[JobSpec], nodes: int) -> list[float]:
    """Under `--jobs N`, each task keeps an Nth of the cluster from the others."""
    return [nodes / spec.max_running if spec.max_running else 0.0 for spec in specs]


def _longest_s(spec: JobSpec, task: PlannedTask, cpus: int) -> float:
    """The most work that the task's timeout allows."""
    return (spec.timeout_s or math.inf) / task.curve.time(cpus * (spec.demand.ranks or 1))


def _model(job: QuotedJob, node: Amount, nodes: int) -> tuple[list[int], int]:
    """The places and the count of nodes to simulate: a like part of each, as far as may be."""
    count = len(job.tasks)
    fewest = max(fewest_nodes(spec.demand, node) or 1 for spec in job.specs)
    if count <= WHOLE_TASKS and nodes <= WHOLE_NODES:
        return list(range(count)), nodes
    part = min(1, MODEL_TASKS / count, WHOLE_NODES / nodes)
    few = max(fewest, min(nodes, max(2, round(nodes * part))))
    kept = max(1, min(count, MODEL_TASKS, round(count * few / nodes)))
    return sorted(place for place, _ in zip(spread(count), range(kept), strict=False)), few


def _all_starts(job: QuotedJob, modelled: Sequence[QuotedStart]) -> list[QuotedStart]:
    """With no start order, a task starts when its nearest forerunner in the model did."""
    if job.tasks[0].start_order:
        keys = [task.start_order for task in job.tasks]
    else:
        numbers, keys = {start.place: number for number, start in enumerate(modelled)}, []
        number = numbers[min(numbers)]
        for place in range(len(job.tasks)):
            keys.append(number := numbers.get(place, number))
    return [
        QuotedStart(one, job.widths[one]) for one in sorted(range(len(keys)), key=keys.__getitem__)
    ]
