"""An application model: phases of tasks, each with payloads and the patterns that spread them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

from matrix.formats.elastisim.fields import Fields, read_object
from matrix.formats.elastisim.formulas import MAX_NUMBER, Formula
from matrix.model.errors import InputError

MAX_NESTING = 32
"""How deep sequences may nest."""

Transfer = Literal["pfs_read", "pfs_write", "bb_read", "bb_write"]
Kind = Literal["cpu", "gpu", Transfer, "idle", "busy_wait", "sequence"]
TRANSFERS: tuple[Kind, ...] = get_args(Transfer)
_KINDS: tuple[Kind, ...] = get_args(Kind)

VECTORS = ("all_ranks", "root_only", "even_ranks", "odd_ranks", "uniform", "vector", "total")
MATRICES = (
    *("all_to_all", "gather", "scatter", "master_worker"),
    *("ring", "ring_clockwise", "ring_counter_clockwise", "matrix"),
)


@dataclass(frozen=True)
class Payload:
    where: str
    pattern: str
    size: Formula | tuple[float, ...]
    """The patterns `vector` and `matrix` list their values."""


@dataclass(frozen=True)
class ModelTask:
    where: str
    kind: Kind
    iterations: Formula
    is_synchronized: bool
    work: Payload | None = None
    """What each rank does alone: flops, bytes of I/O, or seconds of delay."""
    traffic: Payload | None = None
    is_coupled: bool = False
    is_async: bool = False
    tasks: tuple["ModelTask", ...] = ()


@dataclass(frozen=True)
class ModelPhase:
    tasks: tuple[ModelTask, ...]
    iterations: Formula
    has_scheduling_point: bool
    has_barrier: bool
    evolving_request: Formula | None


@dataclass(frozen=True)
class ApplicationModel:
    phases: tuple[ModelPhase, ...]
    on_init: ModelTask | None
    """This and the two handlers below are tasks of the kind "sequence"."""
    on_reconfiguration: ModelTask | None
    on_expansion: ModelTask | None

    def all_tasks(self) -> Iterator[ModelTask]:
        yield from _within(filter(None, (self.on_init, self.on_reconfiguration, self.on_expansion)))
        for phase in self.phases:
            yield from _within(phase.tasks)

    @cached_property
    def listed_payload(self) -> Payload | None:
        """A payload that lists its values, and so fixes the number of ranks, if there is one."""
        payloads = (each for task in self.all_tasks() for each in (task.work, task.traffic))
        return next((each for each in payloads if each and isinstance(each.size, tuple)), None)


def _within(tasks: Iterable[ModelTask]) -> Iterator[ModelTask]:
    for task in tasks:
        yield task
        yield from _within(task.tasks)


def read_application(path: Path) -> ApplicationModel:
    model = read_object(path)
    phases = enumerate(model.items("phases"), 1)
    return ApplicationModel(
        tuple(_phase(Fields(f"{path}, phase {number}", phase)) for number, phase in phases),
        _handler(model, "on_init"),
        _handler(model, "on_reconfiguration"),
        _handler(model, "on_expansion"),
    )


def _phase(phase: Fields) -> ModelPhase:
    return ModelPhase(
        _tasks(phase, f"{phase.where}, task ", 0),
        phase.formula("iterations", 1.0),
        phase.flag("scheduling_point", True),
        phase.flag("barrier", True),
        phase.formula("evolving_request") if "evolving_request" in phase else None,
    )


def _handler(model: Fields, key: str) -> ModelTask | None:
    if key not in model:
        return None
    where = f"{model.where}, {key}"
    phase = _phase(Fields(where, model.get(key)))
    return ModelTask(where, "sequence", phase.iterations, False, tasks=phase.tasks)


def _tasks(parent: Fields, prefix: str, depth: int) -> tuple[ModelTask, ...]:
    if depth > MAX_NESTING:
        raise parent.error("tasks", f"sequences nest deeper than the limit of {MAX_NESTING}.")
    tasks = enumerate(parent.items("tasks"), 1)
    return tuple(_task(value, f"{prefix}{number}", depth) for number, value in tasks)


def _task(value: object, place: str, depth: int) -> ModelTask:
    name = Fields(place, value).text("name", "")
    task = Fields(f"{place} {name[:60]!r}" if name else place, value)
    kind = task.choice("type", _KINDS)
    common = task.where, kind, task.formula("iterations", 1.0), task.flag("synchronized", False)
    if kind == "sequence":
        return ModelTask(*common, tasks=_tasks(task, f"{place}.", depth + 1))
    if kind in TRANSFERS:
        size = _payload(task, "bytes", task.choice("pattern", VECTORS))
        return ModelTask(*common, size, is_async=task.flag("async", False))
    if kind in ("idle", "busy_wait"):
        return ModelTask(
            *common, _payload(task, "delay", task.choice("pattern", VECTORS, "uniform"))
        )
    work = traffic = None
    if "flops" in task:
        work = _payload(task, "flops", task.choice("computation_pattern", VECTORS))
    if "bytes" in task:
        traffic = _payload(task, "bytes", task.choice("communication_pattern", MATRICES))
    if not work and not traffic:
        raise InputError(f"{task.where}: a {kind} task needs flops, bytes or both.")
    is_coupled = kind == "cpu" and task.flag("coupled", False) and bool(work and traffic)
    return ModelTask(*common, work, traffic, is_coupled)


def _payload(task: Fields, key: str, pattern: str) -> Payload:
    where = f"{task.where}, {key}"
    if pattern not in ("vector", "matrix"):
        return Payload(where, pattern, task.formula(key))
    values = task.items(key)
    numbers = tuple(each for each in values if isinstance(each, float) and 0 <= each <= MAX_NUMBER)
    if len(numbers) < len(values):
        raise task.error(key, f"a {pattern} is one flat list of numbers from 0 to {MAX_NUMBER:g}.")
    return Payload(where, pattern, numbers)
