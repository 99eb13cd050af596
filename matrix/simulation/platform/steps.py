"""Tasks with their payloads worked out for one size of a job, and the order in which a rank meets
them. The simulator and the replay both follow this."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from matrix.formats.elastisim.application import ModelTask
from matrix.formats.elastisim.formulas import Formula, Variables
from matrix.model.errors import InputError
from matrix.simulation.platform import patterns

MAX_REPEATS = 100_000_000
"""The most tasks in one phase, counting through its iterations and sequences."""


@dataclass(frozen=True, eq=False)
class TaskStep:
    task: ModelTask
    repeats: int
    work: Sequence[float] = ()
    """Each rank's work. In a GPU task, the work of each of the rank's GPUs."""
    flows: Sequence[patterns.Flows] = ()
    gpus: int = 0
    """How many GPUs each rank uses."""
    inside: Sequence[float] = ()
    """By rank, the bytes between its busiest two GPUs."""
    steps: Sequence["TaskStep"] = ()

    @cached_property
    def is_even(self) -> bool:
        """Whether every rank does the same, and uses no more than its processor."""
        return (
            self.task.kind in ("cpu", "idle", "busy_wait", "sequence")
            and not self.flows
            and len(set(self.work)) <= 1
            and all(step.is_even for step in self.steps)
        )


class Barrier:
    """Wait for every rank."""


class Join(NamedTuple):
    """Wait for the asynchronous steps that the rank began last."""

    steps: int


@dataclass(frozen=True)
class JobSize:
    ranks: int
    gpus_per_rank: int
    arguments: Variables

    @cached_property
    def variables(self) -> Variables:
        return {
            "num_nodes": float(self.ranks),
            "num_gpus_per_node": float(self.gpus_per_rank),
            "num_gpus": float(self.ranks * self.gpus_per_rank),
            **self.arguments,
        }

    def repeats(self, iterations: Formula, steps: Sequence[TaskStep]) -> int:
        repeats = int(iterations.amount(self.variables))
        if repeats * max(1, _count(steps)) > MAX_REPEATS:
            wanted = f"small enough to run at most {MAX_REPEATS:,} tasks"
            raise iterations.refusal(repeats, wanted, self.variables)
        return repeats

    def steps(self, tasks: Iterable[ModelTask | None]) -> list[TaskStep]:
        return [step for task in tasks if task and (step := self._step(task)).repeats]

    def _step(self, task: ModelTask) -> TaskStep:
        steps = self.steps(task.tasks)
        repeats, variables = self.repeats(task.iterations, steps), self.variables
        if not repeats or task.kind == "sequence":
            return TaskStep(task, repeats, steps=steps)
        work = patterns.vector(task.work, variables, self.ranks) if task.work else ()
        if task.kind != "gpu":
            flows = patterns.matrix(task.traffic, variables, self.ranks) if task.traffic else ()
            return TaskStep(task, repeats, work, flows)
        if not (gpus := self.gpus_per_rank):
            raise InputError(f"{task.where}: a gpu task needs a job with num_gpus_per_node.")
        if task.work and task.work.pattern != "uniform":
            work = [flops / gpus for flops in work]
        if not task.traffic:
            return TaskStep(task, repeats, work, gpus=gpus)
        inside, flows = patterns.gpu_matrix(task.traffic, variables, self.ranks, gpus)
        return TaskStep(task, repeats, work, flows, gpus, inside)


def _count(steps: Sequence[TaskStep]) -> int:
    return sum(step.repeats * max(1, _count(step.steps)) for step in steps)


def leaves(steps: Sequence[TaskStep]) -> Iterator[TaskStep]:
    """Each step that does something, once."""
    for step in steps:
        yield from leaves(step.steps) if step.task.kind == "sequence" else (step,)


def walk(steps: Sequence[TaskStep]) -> Iterator[TaskStep | Barrier | Join]:
    for step in steps:
        begun = sum(inner.repeats for inner in step.steps if inner.task.is_async)
        for _ in range(step.repeats):
            if step.task.is_synchronized:
                yield Barrier()
            if step.task.kind != "sequence":
                yield step
                continue
            yield from walk(step.steps)
            if begun:
                yield Join(begun)
