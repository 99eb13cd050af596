"""Reading what `matrix plan` schedules: a machine, a window of time, and moldable tasks."""

import json
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

import msgspec

from matrix.formats.lines import TextFile
from matrix.model.errors import InputError

MAX_BYTES = 8 * 1024 * 1024
MAX_TASKS = 10_000
MAX_CORES = 1_000_000
MAX_NAME = 200

_ROUNDING = 1e-12
"""The share of the window by which a task may overrun it, since sums of floats are inexact."""

_Seconds = Annotated[float, msgspec.Meta(ge=1e-6, le=1e12)]
_Megabytes = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
_Cores = Annotated[int, msgspec.Meta(ge=1, le=MAX_CORES)]
_Record = TypeVar("_Record", bound=msgspec.Struct)


class _Machine(msgspec.Struct):
    cores: _Cores
    memory_mb: _Megabytes
    window_s: _Seconds
    tasks: list[Any]


class _Entry(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_NAME)]
    serial_s: _Seconds
    serial_fraction: Annotated[float, msgspec.Meta(ge=0, le=1)]
    max_cores: _Cores
    memory_mb: _Megabytes
    memory_per_core_mb: _Megabytes


@dataclass(frozen=True, slots=True)
class PlanTask:
    name: str
    serial_s: float
    serial_fraction: float
    widths: range
    """The numbers of cores on which the task fits the machine, the memory and the window."""
    bound: tuple[float, float] | None = None
    """It may take up to a + b / cores seconds, and must end in time even then."""

    def run_s(self, cores: int) -> float:
        return self.serial_s * (self.serial_fraction + (1 - self.serial_fraction) / cores)

    def longest_s(self, cores: int) -> float:
        return self.bound[0] + self.bound[1] / cores if self.bound else self.run_s(cores)

    def widths_within(self, seconds: float) -> range:
        too_slow = bisect_left(self.widths, True, key=lambda n: self.longest_s(n) <= seconds)
        return self.widths[too_slow:]

    def within(self, window_s: float) -> "PlanTask":
        return replace(self, widths=self.widths_within(window_s * (1 + _ROUNDING)))


@dataclass(frozen=True)
class Problem:
    cores: int
    window_s: float
    tasks: list[PlanTask]
    busy: tuple[tuple[float, int], ...] = ()
    """Until when other tasks have some of the cores, and how many."""
    opens_s: float = 0.0
    """No task starts earlier."""

    @property
    def capacity(self) -> float:
        """In core-seconds."""
        return self.cores * self.window_s

    @property
    def latest_end_s(self) -> float:
        return self.window_s * (1 + _ROUNDING)


def read_problem(file: TextFile) -> Problem:
    machine = _convert(_document(file), _Machine, file.name)
    if len(machine.tasks) > MAX_TASKS:
        raise InputError(f"{file.name} has more than the limit of {MAX_TASKS:,} tasks.")
    places: dict[str, int] = {}
    tasks = []
    for place, fields in enumerate(machine.tasks, 1):
        name = fields.get("name") if isinstance(fields, dict) else None
        label = repr(name[:MAX_NAME]) if name and isinstance(name, str) else place
        where = f"{file.name}, task {label}"
        entry = _convert(fields, _Entry, where)
        if (first := places.setdefault(entry.name, place)) != place:
            raise InputError(f"{file.name}: tasks {first} and {place} are both {entry.name!r}.")
        tasks.append(_task(entry, machine, where))
    return Problem(machine.cores, machine.window_s, tasks)


def _document(file: TextFile) -> object:
    data = file.read(MAX_BYTES)
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError:
        raise InputError(f"{file.name} is not in UTF-8. Save it as UTF-8 text.") from None
    except InputError as error:
        raise InputError(f"{file.name}{error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file.name} is not valid JSON: {error}.") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(fields := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        task = f", task {str(fields['name'])[:MAX_NAME]!r}" if "name" in fields else ""
        raise InputError(f"{task}: {key[:60]!r} is given twice.")
    return fields


def _convert(fields: object, record: type[_Record], where: str) -> _Record:
    try:
        # Lax, because exports write 16 as 16.0 or "16".
        return msgspec.convert(fields, record, strict=False)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        problem, _, key = str(error).replace("`", "").partition(" - at $.")
        problem = problem[0].lower() + problem[1:]
        if key and isinstance(fields, dict):
            raise InputError(
                f"{where}: {key} is {json.dumps(fields[key]):.60}: {problem}."
            ) from None
        keys = ", ".join(record.__struct_fields__)
        raise InputError(f"{where}: {problem}.\nIt needs the keys {keys}.") from None


def _task(entry: _Entry, machine: _Machine, where: str) -> PlanTask:
    def memory_mb(cores: int) -> float:
        return entry.memory_mb + cores * entry.memory_per_core_mb

    widest = min(entry.max_cores, machine.cores)
    widths = range(1, widest + 1)
    too_narrow = bisect_left(
        widths, True, key=lambda n: memory_mb(n) * machine.cores <= machine.memory_mb * n
    )
    impossible = f"{where} can never run: even with the most cores that it can use, {widest:,}, it"
    if too_narrow == widest:
        raise InputError(
            f"{impossible} needs {memory_mb(widest) / widest:,.10g} MB per core, "
            f"and the machine has {machine.memory_mb / machine.cores:,.10g}."
        )
    task = PlanTask(entry.name, entry.serial_s, entry.serial_fraction, widths[too_narrow:])
    if not (task := task.within(machine.window_s)).widths:
        raise InputError(
            f"{impossible} takes {task.run_s(widest):,.10g} s, "
            f"and the window is {machine.window_s:,.10g} s."
        )
    return task
