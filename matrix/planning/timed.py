"""A job whose run times are known, as one that can be simulated or run as sleeps."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from matrix.formats.graphs import GraphTask, chunk_graph
from matrix.formats.wfformat import RecordedTask
from matrix.model.command import Command
from matrix.model.job import Chunk, JobSpec
from matrix.model.pattern import Pattern, Slot
from matrix.model.resources import Demand
from matrix.planning.ordering import critical_turns, longest_paths

SLEEP = JobSpec(command=Command((b"sleep", Pattern((Slot(1),)))), directory=b"/")


class TimedTask(NamedTuple):
    name: str
    parents: Sequence[int]
    """Their places in the job, from 0."""
    seconds: float
    kind: int
    turn: int | None = None


class TimedJob:
    """A graph's longest path goes first. Other tasks keep their turns, if they have any."""

    def __init__(self, kinds: Sequence[JobSpec], tasks: Sequence[TimedTask]) -> None:
        self.kinds = kinds
        graph, seconds = [task.parents for task in tasks], [task.seconds for task in tasks]
        self.critical_path_s = max(longest_paths(graph, seconds), default=0.0)
        if any(graph) or kinds[0].order == "longest":
            turns = critical_turns(graph, seconds)
            tasks = [task._replace(turn=turn) for task, turn in zip(tasks, turns, strict=True)]
        # A chunk holds one kind, so kinds that alternate would make a chunk of each task.
        order = sorted(range(len(tasks)), key=lambda place: tasks[place].kind)
        moved = {old: new for new, old in enumerate(order)}
        self.tasks = [
            tasks[old]._replace(parents=[moved[parent] for parent in tasks[old].parents])
            for old in order
        ]
        """A task's index is its place here, plus 1."""

    @classmethod
    def of_workflow(cls, recorded: Sequence[RecordedTask], scale: float = 1.0) -> "TimedJob":
        widths = sorted({task.cores for task in recorded})
        kinds = [replace(SLEEP, demand=Demand(cpus=cpus), order="longest") for cpus in widths]
        kind_of = {cpus: kind for kind, cpus in enumerate(widths)}
        tasks = [TimedTask(t.id, t.parents, t.seconds * scale, kind_of[t.cores]) for t in recorded]
        return cls(kinds, tasks)

    @property
    def work_s(self) -> float:
        """In core-seconds."""
        demands = [spec.demand for spec in self.kinds]
        return sum(
            t.seconds * demands[t.kind].cpus * (demands[t.kind].ranks or 1) for t in self.tasks
        )

    def lower_bound_s(self, cores: int) -> float:
        return max(self.critical_path_s, self.work_s / cores)

    def chunks(self) -> list[Chunk]:
        graph = [GraphTask(t.parents, [b"%.6f" % t.seconds], t.kind, t.name) for t in self.tasks]
        turns = (task.turn for task in self.tasks if task.turn)
        return [
            replace(chunk, turns=list(itertools.islice(turns, len(chunk))) or None)
            for chunk in chunk_graph(graph)
        ]
