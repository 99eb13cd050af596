"""What a replay's ranks are told, and what each reports."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from matrix.formats.elastisim.application import ModelTask, read_application
from matrix.simulation.platform.steps import JobSize, TaskStep

VARIABLE = "MATRIX_REPLAY_PLAN"


class Stage(NamedTuple):
    """One phase of the application, or its on_init."""

    steps: Sequence[TaskStep]
    repeats: int
    has_barrier: bool


_BARRIER = Stage((), 1, has_barrier=True)


class RankProgram(NamedTuple):
    stages: list[Stage]
    skipped: list[ModelTask]
    """The GPU tasks."""


class ReplayPlan(Struct, frozen=True):
    model: bytes
    """The model's path. This and `pfs` may be relative to the submitter's directory."""
    pfs: bytes
    ranks: int
    scale: float
    arguments: dict[str, float | str]

    def program(self) -> RankProgram:
        """What every rank does: the model as a rigid job, in which a rank stands for a node."""
        application = read_application(Path(os.fsdecode(self.model)))
        size = JobSize(self.ranks, 0, self.arguments)
        first = [application.on_init] if application.on_init else []
        stages = [Stage(size.steps(_without_gpus(first)), 1, has_barrier=True), _BARRIER]
        for phase in application.phases:
            steps = size.steps(_without_gpus(phase.tasks))
            stages.append(Stage(steps, size.repeats(phase.iterations, steps), phase.has_barrier))
        skipped = [task for task in application.all_tasks() if task.kind == "gpu"]
        return RankProgram([*stages, _BARRIER], skipped)


def _without_gpus(tasks: Sequence[ModelTask]) -> tuple[ModelTask, ...]:
    return tuple(
        replace(task, tasks=_without_gpus(task.tasks)) for task in tasks if task.kind != "gpu"
    )


class RankTotals(Struct):
    """What one rank did. Bytes are counted as its sockets and files take and give them."""

    rank: int
    node: str
    seconds: float = 0.0
    flops: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
