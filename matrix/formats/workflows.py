"""Reading a workflow file: named tasks, their options, and what each comes after."""

import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from matrix.formats.graphs import MAX_GRAPH_TASKS, Cycle, running_order
from matrix.formats.lines import MAX_LINE_BYTES, TextFile
from matrix.model.errors import InputError

MAX_NAME = 200
_OWN_KEYS = ("name", "command", "after")
_CYCLE_SHOWN = 12
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_COUNTERPARTS = {
    **dict.fromkeys(("deps", "depends", "depends_on", "dependencies", "needs"), "after"),
    **dict.fromkeys(("cmd", "run", "script", "shell"), "command"),
    **dict.fromkeys(("cores", "threads"), "cpus"),
}
_TYPES = {str: "a string", int: "a whole number", bool: "true or false", list: "a list"}


class WorkflowTask(NamedTuple):
    name: str
    command: bytes
    parents: list[int]
    """The parents' places in the file, from 0."""
    options: dict[str, object]
    """The values as TOML has them, by the options' names with underscores."""


@dataclass(frozen=True)
class Workflow:
    origin: str
    tasks: list[WorkflowTask]


def read_workflow(file: TextFile, options: Collection[str]) -> Workflow:
    """`options` are the keys that a task may have besides name, command and after."""
    tables = _task_tables(file)
    places: dict[str, int] = {}
    for place, table in enumerate(tables):
        try:
            name = _name(table, options)
        except InputError as error:
            raise InputError(f"{file.name}, task {place + 1}: {error}") from None
        if (first := places.setdefault(name, place)) != place:
            raise InputError(f"{file.name}: tasks {first + 1} and {place + 1} are both {name!r}.")
    tasks = []
    for name, table in zip(places, tables, strict=True):
        try:
            given = _options(table, options)
            tasks.append(WorkflowTask(name, _command(table), _parents(table, places), given))
        except InputError as error:
            raise about_task(file.name, name, error) from None
    try:
        running_order([task.parents for task in tasks])
    except Cycle as cycle:
        names = [repr(tasks[place].name) for place in cycle.places]
        if len(names) > _CYCLE_SHOWN:
            names[_CYCLE_SHOWN - 1 : -1] = [f"{len(names) - _CYCLE_SHOWN:,} more"]
        shown = " after ".join([*names, names[0]])
        raise InputError(f"{file.name} has a cycle, which could never start: {shown}.") from None
    return Workflow(file.name, tasks)


def about_task(origin: str, name: str, problem: object) -> InputError:
    return InputError(f"{origin}, task {name!r}: {problem}")


def wrong_type(key: str, value: object, wanted: type | str, example: str = "") -> InputError:
    described = wanted if isinstance(wanted, str) else _TYPES[wanted]
    hint = f", as in {key} = {example}" if example else ""
    return InputError(f"{key} takes {described}{hint}, not {str(value)[:60]!r}.")


def _task_tables(file: TextFile) -> list[dict[str, object]]:
    try:
        document = tomllib.loads(b"\n".join(file.lines()).decode())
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
    if len(tables) > MAX_GRAPH_TASKS:
        raise InputError(f"{file.name} has more than the limit of {MAX_GRAPH_TASKS:,} tasks.")
    return tables


def _name(table: Mapping[str, object], options: Collection[str]) -> str:
    if (name := table.get("name")) is None:
        _options(table, options)  # A misspelt key is the better explanation.
        raise InputError("it has no name.")
    if not isinstance(name, str):
        raise wrong_type("name", name, str, '"align"')
    if not name.strip() or _CONTROL.search(name) or len(name) > MAX_NAME:
        raise InputError(f"a name is 1 to {MAX_NAME} printable characters, not {name[:60]!r}.")
    return name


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
    return f" Its keys are {', '.join([*_OWN_KEYS, *options])}."


def _command(table: Mapping[str, object]) -> bytes:
    command = table.get("command", "")
    if not isinstance(command, str):
        raise wrong_type("command", command, str, '"sort a > b"')
    if not command.strip():
        raise InputError("it has no command.")
    if b"\0" in (encoded := os.fsencode(command)) or len(encoded) > MAX_LINE_BYTES:
        raise InputError(f"a command is at most {MAX_LINE_BYTES >> 20} MiB, with no NUL byte.")
    return encoded


def _parents(table: Mapping[str, object], places: Mapping[str, int]) -> list[int]:
    after = table.get("after", [])
    parents: dict[int, None] = {}
    for name in after if isinstance(after, list) else [after]:
        if not isinstance(name, str):
            raise wrong_type("after", name, "names of tasks", '["align", "index"]')
        if name not in places:
            hint = _nearest(name, places.keys() - {str(table["name"])})
            raise InputError(f"it comes after {name!r}, and no task has that name.{hint}")
        parents[places[name]] = None
    return list(parents)


def _suggestion(key: str, keys: Collection[str]) -> str:
    return _nearest(_COUNTERPARTS.get(key, key), keys)


def _nearest(word: str, words: Iterable[str]) -> str:
    spellings = {_loosely(one): one for one in words}
    near = difflib.get_close_matches(_loosely(word), spellings, 1)
    return f" Did you mean {spellings[near[0]]!r}?" if near else ""


def _loosely(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold()
