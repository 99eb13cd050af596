"""`--workflow`: the job that a workflow file and the command line's defaults describe."""

import os
from functools import lru_cache
from typing import Any, NamedTuple

import click
from msgspec.structs import replace

from matrix.cli.options.job_spec import JobDescription, JobOptions, variable
from matrix.cli.render.terminal import standard_input
from matrix.client.submit.start_order import OrderingOptions
from matrix.client.submit.submission import NamedSpec
from matrix.formats.graphs import GraphTask, chunk_graph
from matrix.formats.lines import TextFile
from matrix.formats.placeholders import Columns, compile_pattern
from matrix.formats.sources import Sources
from matrix.formats.words import starts_mpi
from matrix.formats.workflows import WorkflowTask, about_task, read_workflow, wrong_type
from matrix.model.command import Command
from matrix.model.errors import InputError
from matrix.model.pattern import Pattern, Placeholder

MAX_WORKFLOW_SPECS = 10_000
"""Each spec is stored with a copy of the submitter's environment."""


class _Setting(NamedTuple):
    toml_type: type
    example: str = ""


_SETTINGS = {
    "cpus": _Setting(int, '2 or cpus = "1-8"'),
    **dict.fromkeys(("ranks", "ranks_per_node", "nodes", "gpus"), _Setting(int, "2")),
    **dict.fromkeys(("retries", "priority"), _Setting(int, "2")),
    **dict.fromkeys(("timeout", "grace"), _Setting(str, '"90s"')),
    "mem": _Setting(str, '"4G"'),
    "launch": _Setting(str, '"once"'),
    **dict.fromkeys(("no_pipefail", "restartable"), _Setting(bool)),
}
_PATHS = ("cwd", "stdout", "stderr")
_OPTIONS = (*_SETTINGS, *_PATHS, "resource", "env")
_NAME = Columns(1, ("name",), "a workflow's")


def describe_workflow(defaults: JobOptions, path: str) -> JobDescription:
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
    builder = _GraphBuilder(defaults)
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
    specs = builder.specs
    spec = specs[0].spec if specs else defaults.spec(Command(), _pattern, is_mpi=False)
    has_parents = any(task.parents for task in tasks)
    ordering = OrderingOptions(
        [one.spec for one in specs] or [spec], defaults.order, {}, has_parents
    )
    return JobDescription(spec, chunk_graph(tasks), ordering, specs)


class _SpecKey(NamedTuple):
    """Tasks with equal keys share a spec.

    A task's command, paths and variables become its values, so they need no spec of their own.
    """

    settings: tuple[tuple[str, Any], ...]
    variables: tuple[str, ...]
    cwd: str | None
    stdout: str | None
    stderr: str | None
    is_mpi: bool


class _GraphBuilder:
    def __init__(self, defaults: JobOptions) -> None:
        self._defaults = defaults
        self._params = {one.name: one for one in click.get_current_context().command.params}
        self._variables = dict(map(variable, defaults.env))
        self._directory = defaults.directory()
        self._spec_ids: dict[_SpecKey, int] = {}
        self._writers: dict[bytes, str] = {}
        self.specs: list[NamedSpec] = []

    def add(self, index: int, task: WorkflowTask) -> GraphTask:
        values = [task.command]

        def placeholder(text: str) -> str:
            """Appends the text to the task's values, and returns that value's column."""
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
                self._refuse_shared_file(values[-1], task.name)
        cwd, stdout, stderr = paths
        env = tuple(f"{name}={placeholder(text)}" for name, text in sorted(variables.items()))
        spec_key = _SpecKey(
            self._settings(task), env, cwd, stdout, stderr, starts_mpi(task.command)
        )
        if spec_key not in self._spec_ids:
            self._add_spec(spec_key, task.name)
        return GraphTask(task.parents, values, self._spec_ids[spec_key], task.name)

    def _settings(self, task: WorkflowTask) -> tuple[tuple[str, Any], ...]:
        """Returns the task's settings that differ from the command line's."""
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

    def _refuse_shared_file(self, file: bytes, name: str) -> None:
        path = os.path.normpath(os.path.join(self._directory, file))
        if (writer := self._writers.setdefault(path, name)) != name and path != b"/dev/null":
            raise InputError(
                f"it and task {writer!r} would both write to {os.fsdecode(path)}.\n"
                "Add {name} to the pattern of stdout or stderr."
            )

    def _add_spec(self, spec_key: _SpecKey, name: str) -> None:
        if len(self.specs) == MAX_WORKFLOW_SPECS:
            raise InputError(
                f"a workflow has at most {MAX_WORKFLOW_SPECS:,} different sets of options."
            )
        options = replace(
            self._defaults,
            env=spec_key.variables,
            cwd=spec_key.cwd,
            stdout=spec_key.stdout,
            stderr=spec_key.stderr,
            **dict(spec_key.settings),
        )
        command = Command(script=_column("1"), pipefail=not options.no_pipefail)
        self._spec_ids[spec_key] = len(self.specs)
        self.specs.append(NamedSpec(options.spec(command, _column, is_mpi=spec_key.is_mpi), name))


def _column(number: str) -> Pattern:
    return Pattern((Placeholder(int(number)),))


@lru_cache(maxsize=256)
def _pattern(text: str) -> Pattern:
    return compile_pattern(os.fsencode(text), _NAME)


def _pairs(key: str, options: dict[str, object]) -> list[str]:
    """Returns NAME=VALUE strings, from a TOML table, a list or one string."""
    given = options.get(key, [])
    if isinstance(given, dict) and all(type(value) in (str, int) for value in given.values()):
        return [f"{name}={value}" for name, value in given.items()]
    pairs = given if isinstance(given, list) else [given]
    if not all(isinstance(pair, str) for pair in pairs):
        raise wrong_type(key, given, "strings or whole numbers by name", "{ NAME = 2 }")
    return list(map(str, pairs))
