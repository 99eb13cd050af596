"""`--workflow`: the job that a workflow file and the command line's defaults describe."""

import os
from functools import lru_cache
from typing import Any, NamedTuple

import click
from msgspec.structs import replace

from matrix.cli.options.job_spec import Described, JobOptions, variable
from matrix.cli.render.terminal import standard_input
from matrix.client.submit.start_order import Wishes
from matrix.client.submit.submission import Kind
from matrix.formats.graphs import GraphTask, chunk_graph
from matrix.formats.lines import TextFile
from matrix.formats.placeholders import Columns, compile_pattern
from matrix.formats.sources import Sources
from matrix.formats.words import starts_mpi
from matrix.formats.workflows import WorkflowTask, about_task, read_workflow, wrong_type
from matrix.model.command import Command
from matrix.model.errors import InputError
from matrix.model.pattern import Pattern, Placeholder

MAX_WORKFLOW_KINDS = 10_000
"""Each kind is stored with a copy of the submitter's environment."""

_SETTINGS: dict[str, tuple[type, str]] = {
    "cpus": (int, '2 or cpus = "1-8"'),
    **dict.fromkeys(("ranks", "ranks_per_node", "nodes", "gpus"), (int, "2")),
    **dict.fromkeys(("retries", "priority"), (int, "2")),
    **dict.fromkeys(("timeout", "grace"), (str, '"90s"')),
    "mem": (str, '"4G"'),
    "launch": (str, '"once"'),
    **dict.fromkeys(("no_pipefail", "restartable"), (bool, "")),
}
"""Each one's type in TOML, and an example."""
_PATHS = ("cwd", "stdout", "stderr")
_OPTIONS = (*_SETTINGS, *_PATHS, "resource", "env")
_NAME = Columns(1, ("name",), "a workflow's")


def describe_workflow(defaults: JobOptions, path: str) -> Described:
    if defaults.words or defaults.sources() != Sources(allow_empty=defaults.allow_empty):
        raise InputError(
            "--workflow holds whole tasks, so no command or other source can be given."
        )
    if defaults.distribution != "steal":
        raise InputError(
            f"--distribution {defaults.distribution} is for tasks that are alike and independent, "
            "not for a workflow."
        )
    if defaults.feature:
        raise InputError(
            "--feature takes its numbers from values, and a workflow's tasks have none."
        )
    workflow = read_workflow(TextFile(path, standard_input()), _OPTIONS)
    builder = _Builder(defaults)
    tasks = []
    for index, task in enumerate(workflow.tasks, 1):
        try:
            tasks.append(builder.add(index, task))
        except InputError as error:
            raise about_task(workflow.origin, task.name, error) from None
    if not (tasks or defaults.allow_empty):
        raise InputError(
            f"there is no [[task]] in {workflow.origin}. If that is expected, add --allow-empty."
        )
    kinds = builder.kinds
    spec = kinds[0].spec if kinds else defaults.spec(Command(), _pattern, is_mpi=False)
    specs = [kind.spec for kind in kinds] or [spec]
    wishes = Wishes(specs, defaults.order, {}, has_parents=any(task.parents for task in tasks))
    return Described(spec, chunk_graph(tasks), wishes, kinds)


class _Shape(NamedTuple):
    """What makes a kind. Texts are a task's values, so they need no kind of their own."""

    settings: tuple[tuple[str, Any], ...]
    variables: tuple[str, ...]
    cwd: str | None
    stdout: str | None
    stderr: str | None
    is_mpi: bool


class _Builder:
    def __init__(self, defaults: JobOptions) -> None:
        self._defaults = defaults
        self._params = {one.name: one for one in click.get_current_context().command.params}
        self._variables = dict(map(variable, defaults.env))
        self._directory = defaults.directory()
        self._numbers: dict[_Shape, int] = {}
        self._writers: dict[bytes, str] = {}
        self.kinds: list[Kind] = []

    def add(self, index: int, task: WorkflowTask) -> GraphTask:
        values = [task.command]

        def placeholder(text: str) -> str:
            """Makes the text a value, and returns that value's column."""
            values.append(_pattern(text).fill(index, [os.fsencode(task.name)]))
            return str(len(values))

        variables = self._variables | dict(map(variable, _pairs("env", task.options)))
        paths: list[str | None] = []
        for key in _PATHS:
            path = task.options.get(key, getattr(self._defaults, key))
            if not isinstance(path, str | None):
                raise wrong_type(key, path, str)
            is_text = path is not None and (key == "cwd" or path not in ("", "none"))
            paths.append(placeholder(path) if path is not None and is_text else path)
            if is_text and key != "cwd":
                self._claim(values[-1], task.name)
        cwd, stdout, stderr = paths
        slots = tuple(f"{name}={placeholder(text)}" for name, text in sorted(variables.items()))
        shape = _Shape(self._settings(task), slots, cwd, stdout, stderr, starts_mpi(task.command))
        if shape not in self._numbers:
            self._add_kind(shape, task.name)
        return GraphTask(task.parents, values, self._numbers[shape], task.name)

    def _settings(self, task: WorkflowTask) -> tuple[tuple[str, Any], ...]:
        """Those that differ from the command line's."""
        settings = {}
        for key in sorted(task.options.keys() & _SETTINGS.keys()):
            wanted, example = _SETTINGS[key]
            value = task.options[key]
            is_range = key == "cpus" and isinstance(value, str) and "-" in value
            if type(value) is not wanted and not is_range:
                raise wrong_type(key, value, wanted, example)
            settings[key] = self._convert(key, value)
        if pairs := [self._convert("resource", one) for one in _pairs("resource", task.options)]:
            settings["resource"] = tuple(dict([*self._defaults.resource, *pairs]).items())
        return tuple(one for one in settings.items() if one[1] != getattr(self._defaults, one[0]))

    def _convert(self, key: str, value: object) -> Any:
        try:
            return self._params[key].type.convert(value, None, None)
        except click.BadParameter as error:
            raise InputError(f"{key}: {error.message}") from None

    def _claim(self, file: bytes, name: str) -> None:
        path = os.path.normpath(os.path.join(self._directory, file))
        if (writer := self._writers.setdefault(path, name)) != name and path != b"/dev/null":
            raise InputError(
                f"it and task {writer!r} would both write to {os.fsdecode(path)}.\n"
                "Add {name} to the pattern of stdout or stderr."
            )

    def _add_kind(self, shape: _Shape, name: str) -> None:
        if len(self.kinds) == MAX_WORKFLOW_KINDS:
            raise InputError(
                f"a workflow has at most {MAX_WORKFLOW_KINDS:,} different sets of options."
            )
        options = replace(
            self._defaults,
            env=shape.variables,
            cwd=shape.cwd,
            stdout=shape.stdout,
            stderr=shape.stderr,
            **dict(shape.settings),
        )
        command = Command(script=_column("1"), pipefail=not options.no_pipefail)
        self._numbers[shape] = len(self.kinds)
        self.kinds.append(Kind(options.spec(command, _column, is_mpi=shape.is_mpi), name))


def _column(number: str) -> Pattern:
    return Pattern((Placeholder(int(number)),))


@lru_cache(maxsize=256)
def _pattern(text: str) -> Pattern:
    return compile_pattern(os.fsencode(text), _NAME)


def _pairs(key: str, options: dict[str, object]) -> list[str]:
    """NAME=VALUE, from a table, a list or one string."""
    given = options.get(key, [])
    if isinstance(given, dict) and all(type(value) in (str, int) for value in given.values()):
        return [f"{name}={value}" for name, value in given.items()]
    pairs = given if isinstance(given, list) else [given]
    if not all(isinstance(pair, str) for pair in pairs):
        raise wrong_type(key, given, "strings or whole numbers by name", "{ NAME = 2 }")
    return list(map(str, pairs))
