"""Runs a planned job through the production scheduler, in virtual time."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from matrix.formats.graphs import GraphTask, chunk_graph
from matrix.model.estimate import Estimate
from matrix.model.job import Chunk, JobSpec
from matrix.model.resources import Amount
from matrix.planning.ordering import start_orders_of
from matrix.planning.prediction import Curve
from matrix.planning.timed import SLEEP
from matrix.simulation.fabric.fault_free import FaultFreeRun, lease_for
from matrix.simulation.fabric.launcher import Behaviour, Process


class PlannedTask(NamedTuple):
    """A task as `run` would store it."""

    spec_id: int
    parents: Sequence[int]
    estimate: Estimate | None
    start_order: int
    """0 if the job has none."""
    curve: Curve


class SimulatedStart(NamedTuple):
    at: float
    place: int
    cpus: int
    """Per rank."""


class SimulatedJob(FaultFreeRun):
    """`work` has each task's run time on one core."""

    def __init__(
        self,
        specs: Sequence[JobSpec],
        tasks: Sequence[PlannedTask],
        work: Sequence[float],
        nodes: int,
        node: Amount,
    ) -> None:
        self._specs, self._tasks, self._work = specs, tasks, work
        self._starts: dict[int, SimulatedStart] = {}
        used = sorted({task.spec_id for task in tasks})
        demands = [specs[one].demand for one in used]
        at_once = min(one.at_once([node] * nodes) for one in demands)
        seconds = [
            one * task.curve.time(specs[task.spec_id].demand.cpus)
            for one, task in zip(work, tasks, strict=True)
        ]
        lease_s = lease_for(max(*seconds, sum(seconds) / at_once), demands, node)
        # A second copy of the table changes no schedule, and takes a third of the time.
        super().__init__(nodes, node, lambda _: 0.0, lease_s=lease_s, copies=1)
        ids = {old: new for new, old in enumerate(used)}
        self.submit([_as_sleep(specs[one], specs[0]) for one in used], self._chunks(ids))
        self.makespan_s = self.finish()
        self.starts = sorted(self._starts.values())

    def on_start(self, process: Process) -> Behaviour:
        place, demand = process.attempt.index - 1, process.spec.demand
        task = self._tasks[place]
        cpus = process.slot.cores if demand.max_cpus else demand.cpus
        self._starts[place] = SimulatedStart(process.started, place, cpus)
        return Behaviour(self._work[place] * task.curve.time(cpus * (demand.ranks or 1)))

    def _chunks(self, ids: dict[int, int]) -> list[Chunk]:
        tasks = self._tasks
        order = sorted(range(len(tasks)), key=lambda place: tasks[place].start_order)
        start_orders = iter(start_orders_of(order) if tasks[0].start_order else ())
        estimates = (
            task.estimate or Estimate(self._specs[task.spec_id].demand.cpus) for task in tasks
        )
        has_estimates = any(task.estimate for task in tasks)
        return [
            replace(
                chunk,
                start_orders=list(islice(start_orders, len(chunk))) or None,
                estimates=list(islice(estimates, len(chunk))) if has_estimates else None,
            )
            for chunk in chunk_graph([GraphTask(t.parents, [b""], ids[t.spec_id]) for t in tasks])
        ]


def _as_sleep(spec: JobSpec, job: JobSpec) -> JobSpec:
    return replace(
        SLEEP,
        demand=spec.demand,
        priority=spec.priority,
        max_running=spec.max_running,
        order=job.order,
        distribution=job.distribution,
        batch=job.batch,
    )
