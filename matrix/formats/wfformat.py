"""Reading a recorded workflow in WfCommons' WfFormat 1.5. Its commands are never run."""

import math
import re
from collections.abc import Iterable
from typing import Annotated, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct

from matrix.formats.graphs import MAX_GRAPH_TASKS, Cycle, running_order
from matrix.formats.lines import TextFile
from matrix.model.errors import InputError

MAX_FILE_BYTES = 512 << 20

_Amount = Annotated[float, Meta(ge=0, le=2.0**62)]
_PROGRAM = re.compile(r"\S+")


class RecordedTask(NamedTuple):
    id: str
    kind: str
    """What history would know it by: its program, or its name if that is a script (Nextflow)."""
    parents: list[int]
    """The parents' places in the file, from 0."""
    seconds: float
    cores: int
    memory_bytes: int | None
    input_bytes: int
    machine: str | None


class _Specified(Struct, rename="camel"):
    id: str
    name: str = ""
    parents: list[str] = []
    children: list[str] = []
    input_files: list[str] = []


class _File(Struct, rename="camel"):
    id: str
    size_in_bytes: _Amount


class _Command(Struct):
    program: str = ""


class _Executed(Struct, rename="camel"):
    id: str
    runtime_in_seconds: _Amount
    core_count: _Amount | None = None
    memory_in_bytes: _Amount | None = None
    command: _Command | None = None
    machines: list[str] = []


class _Specification(Struct):
    tasks: list[_Specified]
    files: list[_File] = []


class _Execution(Struct):
    tasks: list[_Executed]


class _Workflow(Struct):
    specification: _Specification
    execution: _Execution


class _Document(Struct):
    workflow: _Workflow


class _Named(Protocol):
    id: str


N = TypeVar("N", bound=_Named)


def read_wfformat(path: str) -> list[RecordedTask]:
    """Returns the tasks in the file's order. A cycle among them is refused."""
    data = TextFile(path).read(MAX_FILE_BYTES)
    try:
        return _tasks(_decode(data))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _decode(data: bytes) -> _Workflow:
    try:
        return msgspec.json.decode(data.decode("utf-8-sig"), type=_Document, strict=False).workflow
    except UnicodeDecodeError:
        raise InputError("it is not in UTF-8, as JSON must be. Save it as UTF-8.") from None
    except msgspec.ValidationError as error:
        raise InputError(f"it is not a recorded workflow in WfFormat 1.5: {error}.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{error}.") from None


def _tasks(workflow: _Workflow) -> list[RecordedTask]:
    specified = _by_id(workflow.specification.tasks, "specification.tasks")
    if not 0 < len(specified) <= MAX_GRAPH_TASKS:
        raise InputError(f"a workflow has 1 to {MAX_GRAPH_TASKS:,} tasks, not {len(specified):,}.")
    executed = _by_id(workflow.execution.tasks, "execution.tasks")
    sizes = {file.id: file.size_in_bytes for file in workflow.specification.files}
    tasks = []
    for task, parents in zip(specified.values(), _parents(specified), strict=True):
        if (run := executed.get(task.id)) is None:
            raise InputError(f"task {task.id!r} is not in execution.tasks, so it has no run time.")
        if sizes and (missing := [name for name in task.input_files if name not in sizes]):
            raise InputError(f"task {task.id!r} reads {missing[0]!r}, which is not in files.")
        program = run.command.program if run.command else ""
        tasks.append(
            RecordedTask(
                task.id,
                program if _PROGRAM.fullmatch(program) else task.name or task.id,
                parents,
                run.runtime_in_seconds,
                math.ceil(run.core_count or 1),
                None if run.memory_in_bytes is None else round(run.memory_in_bytes),
                round(sum(sizes.get(name, 0) for name in set(task.input_files))),
                next(iter(run.machines), None),
            )
        )
    return tasks


def _by_id(items: Iterable[N], where: str) -> dict[str, N]:
    found: dict[str, N] = {}
    for item in items:
        if found.setdefault(item.id, item) is not item:
            raise InputError(f"task {item.id!r} is twice in {where}.")
    return found


def _parents(tasks: dict[str, _Specified]) -> list[list[int]]:
    """Returns each task's parents. An edge counts whether the parent or the child names it."""
    places = {name: place for place, name in enumerate(tasks)}
    edges: list[set[int]] = [set() for _ in tasks]
    for place, task in enumerate(tasks.values()):
        try:
            edges[place].update(places[parent] for parent in task.parents)
            for child in task.children:
                edges[places[child]].add(place)
        except KeyError as error:
            raise InputError(f"task {task.id!r} names {error}, and no task has that id.") from None
    parents = [sorted(some) for some in edges]
    try:
        running_order(parents)
    except Cycle as cycle:
        name = list(tasks)[cycle.places[0]]
        raise InputError(f"task {name!r} waits for itself, in a cycle.") from None
    return parents
