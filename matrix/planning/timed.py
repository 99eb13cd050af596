"""A job whose run times are known, as one that can be simulated or run as sleeps."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from matrix.formats.graphs import GraphTask, chunk_graph
from matrix.formats.wfformat import RecordedTask
from matrix.model.command import Command
from matrix.model.job import Chunk, JobSpec
from matrix.model.pattern import Pattern, Placeholder
from matrix.model.resources import Demand
from matrix.planning.ordering import critical_start_orders, longest_paths, start_orders_of

SLEEP = JobSpec(command=Command((b"sleep", Pattern((Placeholder(1),)))), directory=b"/")


class TimedTask(NamedTuple):
    number: int
    """The task's index in the job or file where it was recorded."""
    name: str
    parents: Sequence[int]
    """The parents' places in the job, from 0."""
    seconds: float
    spec_id: int
    start_order: int | None = None


class TimedJob:
    """Tasks keep the order that was asked for. Without one, a graph's longest path goes first."""

    def __init__(self, specs: Sequence[JobSpec], tasks: Sequence[TimedTask]) -> None:
        self.specs = specs
        graph, seconds = [task.parents for task in tasks], [task.seconds for task in tasks]
        self.critical_path_s = max(longest_paths(graph, seconds), default=0.0)
        if specs[0].order == "longest" or (specs[0].order == "given" and any(graph)):
            tasks = _with_start_orders(tasks, critical_start_orders(graph, seconds))
        elif len(specs) > 1 and tasks[0].start_order is None:
            tasks = _with_start_orders(tasks, start_orders_of(range(len(tasks))))
        # Neighbours with one spec move as one task range.
        order = sorted(range(len(tasks)), key=lambda place: tasks[place].spec_id)
        moved = {old: new for new, old in enumerate(order)}
        self.tasks = [
            tasks[old]._replace(parents=[moved[parent] for parent in tasks[old].parents])
            for old in order
        ]
        """A task's index is its place here, plus 1."""

    @classmethod
    def of_workflow(cls, recorded: Sequence[RecordedTask], scale: float = 1.0) -> "TimedJob":
        widths = sorted({task.cores for task in recorded})
        specs = [replace(SLEEP, demand=Demand(cpus=cpus), order="longest") for cpus in widths]
        spec_ids = {cpus: spec_id for spec_id, cpus in enumerate(widths)}
        tasks = [
            TimedTask(number, task.id, task.parents, task.seconds * scale, spec_ids[task.cores])
            for number, task in enumerate(recorded, 1)
        ]
        return cls(specs, tasks)

    def work_s(self, node_cores: int = 1) -> float:
        """In core-seconds. A task that takes whole nodes uses `node_cores` on each."""
        widths = [
            (demand.whole_nodes or 0) * node_cores or demand.cpus * (demand.ranks or 1)
            for demand in (spec.demand for spec in self.specs)
        ]
        return sum(task.seconds * widths[task.spec_id] for task in self.tasks)

    def lower_bound_s(self, cores: int) -> float:
        return max(self.critical_path_s, self.work_s() / cores)

    def chunks(self) -> list[Chunk]:
        graph = [GraphTask(t.parents, [b"%.6f" % t.seconds], t.spec_id, t.name) for t in self.tasks]
        start_orders = (task.start_order for task in self.tasks if task.start_order)
        return [
            replace(chunk, start_orders=list(itertools.islice(start_orders, len(chunk))) or None)
            for chunk in chunk_graph(graph)
        ]


def _with_start_orders(tasks: Sequence[TimedTask], start_orders: Sequence[int]) -> list[TimedTask]:
    return [task._replace(start_order=n) for task, n in zip(tasks, start_orders, strict=True)]
