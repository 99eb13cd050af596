"""Reading a workflow file: named tasks, their options, and what each comes after."""

import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from matrix.formats.foreach import Foreach, Row, WholeSheet, columns_used, read_whole
from matrix.formats.globs import NameIndex
from matrix.formats.graphs import MAX_GRAPH_TASKS, Cycle, running_order
from matrix.formats.lines import MAX_LINE_BYTES, TextFile
from matrix.formats.placeholders import as_glob
from matrix.formats.sheet_header import SheetOptions
from matrix.model.errors import InputError
from matrix.model.paths import literal

MAX_NAME = 200
MAX_EDGES = 10_000_000
_SHEET_KEYS = ("foreach", "sep", "header")
_OWN_KEYS = ("name", "command", "after", *_SHEET_KEYS)
_NAMES_COMPARED = 100_000
_CYCLE_SHOWN = 12
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\udc80-\udcff]")
_COUNTERPARTS = {
    **dict.fromkeys(("deps", "depends", "depends_on", "dependencies", "needs"), "after"),
    **dict.fromkeys(("cmd", "run", "script", "shell"), "command"),
    **dict.fromkeys(("cores", "threads"), "cpus"),
    **dict.fromkeys(("csv", "sheet", "each"), "foreach"),
}
_TYPES = {str: "a string", int: "a whole number", bool: "true or false", list: "a list"}


class WorkflowTask(NamedTuple):
    name: str
    command: bytes
    parents: list[int]
    """The parents' places in the workflow, from 0."""
    options: dict[str, object]
    """The values as TOML has them, by the options' names with underscores."""
    row: Row | None = None
    """With `foreach`. The command and the options then still have their placeholders."""

    @property
    def where(self) -> str:
        """What follows its name in a message."""
        return f" ({self.row.foreach.sheet.file}, line {self.row.line})" if self.row else ""


@dataclass(frozen=True)
class Workflow:
    origin: str
    tasks: list[WorkflowTask]

    def about(self, task: WorkflowTask, problem: object) -> InputError:
        return InputError(f"{self.origin}, task {task.name!r}{task.where}: {problem}")


def read_workflow(
    file: TextFile, options: Collection[str], *, allow_empty: bool = False
) -> Workflow:
    """`options` are the keys that a task may have besides its name, command, after and sheet."""
    workflow, afters = Workflow(file.name, []), []
    sheets: dict[tuple[str, SheetOptions], WholeSheet] = {}
    for number, table in enumerate(_task_tables(file), 1):
        subject = f"task {number}"
        try:
            name = _name(table, options)
            subject = f"task {name!r}"
            given = _options(table, options)
            task, after = WorkflowTask(_as_text(name), _command(table), [], given), _after(table)
            tasks = [task]
            if source := _sheet_of(table):
                path, how = source
                if source not in sheets:
                    used = columns_used(name, _patterns_in(table))
                    sheets[source] = read_whole(path, used, how, file.say, MAX_GRAPH_TASKS)
                rows = Foreach(sheets[source], name).rows()
                tasks = [WorkflowTask(own, task.command, [], given, row) for own, row in rows]
                if not (tasks or allow_empty):
                    raise InputError(f"{path} has no rows. If that is expected, add --allow-empty.")
        except InputError as error:
            raise InputError(f"{file.name}, {subject}: {error}") from None
        workflow.tasks.extend(tasks)
        afters += [after] * len(tasks)
        if len(afters) > MAX_GRAPH_TASKS:
            raise InputError(f"{file.name} has more than the limit of {MAX_GRAPH_TASKS:,} tasks.")
    names, edges = _Names(workflow, allow_empty=allow_empty), 0
    for place, (task, after) in enumerate(zip(workflow.tasks, afters, strict=True)):
        try:
            task.parents.extend(names.parents(place, after))
            edges = count_edges(edges, task.parents)
        except InputError as error:
            raise workflow.about(task, error) from None
    check_graph(workflow)
    return workflow


def count_edges(edges: int, more: Sized) -> int:
    if (edges := edges + len(more)) > MAX_EDGES:
        raise InputError(
            f"a workflow has at most {MAX_EDGES:,} dependencies. If many tasks come after many "
            "others, put one task between them."
        )
    return edges


def check_graph(workflow: Workflow, remark: str = "") -> None:
    tasks = workflow.tasks
    if all(max(task.parents, default=-1) < place for place, task in enumerate(tasks)):
        return
    try:
        running_order([task.parents for task in tasks])
    except Cycle as cycle:
        names = [repr(tasks[place].name) for place in cycle.places]
        if len(names) > _CYCLE_SHOWN:
            names[_CYCLE_SHOWN - 1 : -1] = [f"{len(names) - _CYCLE_SHOWN:,} more"]
        shown = " after ".join([*names, names[0]])
        raise InputError(
            f"{workflow.origin} has a cycle, which could never start: {shown}.{remark}"
        ) from None


class _Names:
    """Finds the tasks that `after` names."""

    def __init__(self, workflow: Workflow, *, allow_empty: bool) -> None:
        self._tasks = tasks = workflow.tasks
        self._allow_empty = allow_empty
        self._matching = cache(self._find_matching)
        self._places: dict[bytes, int] = {}
        for place, task in enumerate(tasks):
            if task.row and (problem := _problem_with(task.name)):
                raise workflow.about(task, problem)
            if (first := self._places.setdefault(task.name.encode(), place)) != place:
                raise InputError(
                    f"{workflow.origin}: tasks {first + 1}{tasks[first].where} and "
                    f"{place + 1}{task.where} are both {task.name!r}."
                )

    @cached_property
    def _index(self) -> NameIndex:
        return NameIndex(self._places)

    def parents(self, place: int, after: list[str]) -> Iterable[int]:
        row, parents = self._tasks[place].row, dict[int, None]()
        for text in after:
            name = row.foreach.pattern(text).fill(0, row.values) if row else os.fsencode(text)
            if (parent := self._places.get(name)) is not None:
                parents[parent] = None
                continue
            glob = as_glob(row.foreach.pattern(text)).fill(0, row.values) if row else name
            is_glob = literal(glob) is None
            found = [one for one in self._matching(glob) if one != place] if is_glob else []
            if not (found or (is_glob and self._allow_empty)):
                typed, others = os.fsdecode(name), self._tasks[:_NAMES_COMPARED]
                hint = _nearest(typed, {one.name for one in others} - {self._tasks[place].name})
                why = "that matches no other task" if is_glob else "no task has that name"
                raise InputError(f"it comes after {typed!r}, and {why}.{hint}")
            parents.update(dict.fromkeys(found))
        return parents

    def _find_matching(self, glob: bytes) -> list[int]:
        return sorted(map(self._places.__getitem__, self._index.matching(glob)))


def wrong_type(key: str, value: object, wanted: type | str, example: str = "") -> InputError:
    described = wanted if isinstance(wanted, str) else _TYPES[wanted]
    hint = f", as in {key} = {example}" if example else ""
    return InputError(f"{key} takes {described}{hint}, not {str(value)[:60]!r}.")


def _task_tables(file: TextFile) -> list[dict[str, object]]:
    try:
        text = b"\n".join(file.lines()).decode()
        # Like a command line's, its strings give back their bytes in any locale.
        document = tomllib.loads(os.fsdecode(text.encode()))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise file.error(line, "it is not in UTF-8, as TOML must be. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file.name} is not valid TOML: {error}.") from None
    tables = document.pop("task", [])
    for key in document:
        raise InputError(
            f"{file.name}: {key!r} is outside any [[task]].{_suggestion(key, ['task'])}\n"
            "Options for every task go on the command line."
        )
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise InputError(f"{file.name}: each task starts with [[task]], in double brackets.")
    return tables


def _name(table: Mapping[str, object], options: Collection[str]) -> str:
    if (name := table.get("name")) is None:
        _options(table, options)  # A misspelt key is the better explanation.
        raise InputError("it has no name.")
    if not isinstance(name, str):
        raise wrong_type("name", name, str, '"align"')
    if problem := _problem_with(_as_text(name)):
        raise InputError(problem)
    return name


def _as_text(name: str) -> str:
    """A task's name is UTF-8, whatever the locale."""
    return os.fsencode(name).decode(errors="surrogateescape")


def _problem_with(name: str) -> str | None:
    is_bad = not name.strip() or _CONTROL.search(name) or len(name) > MAX_NAME
    return f"a name is 1 to {MAX_NAME} printable characters, not {name[:60]!r}." if is_bad else None


def _options(table: Mapping[str, object], known: Collection[str]) -> dict[str, object]:
    options: dict[str, object] = {}
    for key, value in table.items():
        if key in _OWN_KEYS:
            continue
        if (option := key.replace("-", "_")) not in known:
            hint = _suggestion(option, [*_OWN_KEYS, *known])
            raise InputError(f"a task has no key {key!r}.{hint or _every_key(known)}")
        if option in options:
            raise InputError(f"{key} is given twice, with - and with _.")
        options[option] = value
    return options


def _every_key(options: Collection[str]) -> str:
    return f" Its keys are {', '.join([*_OWN_KEYS[:3], *options, *_SHEET_KEYS])}."


def _command(table: Mapping[str, object]) -> bytes:
    command = table.get("command", "")
    if not isinstance(command, str):
        raise wrong_type("command", command, str, '"sort a > b"')
    if not command.strip():
        raise InputError("it has no command.")
    if b"\0" in (encoded := os.fsencode(command)) or len(encoded) > MAX_LINE_BYTES:
        raise InputError(f"a command is at most {MAX_LINE_BYTES >> 20} MiB, with no NUL byte.")
    return encoded


def _sheet_of(table: Mapping[str, object]) -> tuple[str, SheetOptions] | None:
    path, sep, header = map(table.get, _SHEET_KEYS)
    if path is None:
        if (sep, header) != (None, None):
            raise InputError("sep and header describe the sheet of foreach, and it has none.")
        return None
    if not isinstance(path, str):
        raise wrong_type("foreach", path, str, '"samples.csv"')
    if not isinstance(sep, str | None):
        raise wrong_type("sep", sep, str, '";"')
    return path, SheetOptions.parse(sep, None if header is None else str(header), are_keys=True)


def _patterns_in(table: Mapping[str, object]) -> Iterator[str]:
    for key, given in table.items():
        values = list(given.values()) if isinstance(given, dict) else given
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, str) and key not in _SHEET_KEYS:
                yield value


def _after(table: Mapping[str, object]) -> list[str]:
    given = table.get("after", [])
    names = given if isinstance(given, list) else [given]
    for name in names:
        if not isinstance(name, str):
            raise wrong_type("after", name, "names of tasks", '["align", "index"]')
    return list(map(str, names))


def _suggestion(key: str, keys: Collection[str]) -> str:
    return _nearest(_COUNTERPARTS.get(key, key), keys)


def _nearest(word: str, words: Iterable[str]) -> str:
    spellings = {_loosely(one): one for one in words}
    near = difflib.get_close_matches(_loosely(word), spellings, 1)
    return f" Did you mean {spellings[near[0]]!r}?" if near else ""


def _loosely(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold()
