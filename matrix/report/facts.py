"""What a report says of a job, besides its attempts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from matrix.formats.places import Place
from matrix.model.job import Distribution, Order
from matrix.report.kinds import KindFigures
from matrix.report.memory import MemoryUse


class TaskName(NamedTuple):
    number: int
    """The task's index."""
    command: str = ""


class FailureGroup(NamedTuple):
    """The tasks that failed for one cause."""

    cause: str
    tasks: int
    example: TaskName
    stderr: str = ""
    """The example's telling line."""
    places: Sequence[Place] = ()
    """Where they ran, from the place with the most of them."""


class CoreHours(NamedTuple):
    allocations: int
    held: float
    """By the allocations that were in the cluster while the job was unfinished."""
    used: float
    """By the job's recorded attempts."""


@dataclass(frozen=True, kw_only=True)
class Facts:
    title: str
    name_of: Callable[[int], TaskName] = TaskName
    """Names an attempt's `task`. It is called a few thousand times at most, in ascending order."""
    states: Mapping[str, int] = field(default_factory=dict)
    order: Order = "given"
    distribution: Distribution = "steal"
    batch: int = 1
    max_running: int | None = None
    is_reorderable: bool = True
    """The job is finished, ran in one go, and had every task ready from the start."""
    steals: int | None = None
    backoffs: int | None = None
    moved_bytes: int = 0
    failures: Sequence[FailureGroup] = ()
    core_hours: CoreHours | None = None
    memory: MemoryUse = field(default_factory=MemoryUse)
    kinds: Sequence[KindFigures] = ()
    notes: Sequence[str] = ()
    """What the figures leave out."""
