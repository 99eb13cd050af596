"""`--workflow`: the job that a workflow file and the command line's defaults describe."""

import os
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from matrix.cli.options.by_row import Settings, add_task, converter
from matrix.cli.options.job_spec import JobOptions, glob_pattern, variable
from matrix.cli.options.validation import check_header
from matrix.cli.options.workflow_files import WorkflowFiles
from matrix.cli.render.terminal import say, standard_input
from matrix.client.submit.description import JobDescription, Requirements
from matrix.client.submit.size_classes import SpecTable
from matrix.client.submit.start_order import OrderingOptions
from matrix.client.submit.submission import NamedSpec
from matrix.formats.checks import check_integer
from matrix.formats.commands import Compiled, compile_command
from matrix.formats.foreach import Foreach, Row
from matrix.formats.graphs import GraphTask, chunk_graph
from matrix.formats.lines import TextFile
from matrix.formats.placeholders import Columns, compile_pattern
from matrix.formats.sources import Sources
from matrix.formats.words import starts_mpi
from matrix.formats.workflows import Workflow, WorkflowTask, read_workflow, wrong_type
from matrix.model.command import Command
from matrix.model.errors import InputError
from matrix.model.job import Limits
from matrix.model.pattern import Pattern, Placeholder


class _Setting(NamedTuple):
    toml_type: type
    example: str = ""


_SETTINGS = {
    "cpus": _Setting(int, '2 or cpus = "1-8"'),
    **dict.fromkeys(("ranks", "ranks_per_node", "nodes"), _Setting(int, "2")),
    "gpus": _Setting(int, "2, or a share, as in gpus = 0.25"),
    **dict.fromkeys(("retries", "priority"), _Setting(int, "2")),
    **dict.fromkeys(("timeout", "grace"), _Setting(str, '"90s"')),
    "mem": _Setting(str, '"4G" or mem = "auto"'),
    "launch": _Setting(str, '"once"'),
    "kind": _Setting(str, '"align"'),
    **dict.fromkeys(("no_pipefail", "restartable"), _Setting(bool)),
}
_PATHS = ("cwd", "stdout", "stderr")
_OPTIONS = (*_SETTINGS, *_PATHS, "resource", "env", "inputs", "outputs")
_NAME = Columns(1, ("name",), "a workflow's")


def describe_workflow(defaults: JobOptions, path: str) -> JobDescription:
    if (defaults.sep, defaults.header) != (None, None):
        raise InputError(
            "--sep and --header apply to --csv. In a workflow, write them beside foreach, as in "
            'sep = ";" and header = 2.'
        )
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
    file = TextFile(path, standard_input(), say=say)
    workflow = read_workflow(file, _OPTIONS, allow_empty=defaults.allow_empty)
    tasks, specs, files = _build(defaults, workflow)
    if read := files.streams_that_are_read():
        # They are outputs, so that their tasks run again if they are gone.
        for place, stream in read:
            options = workflow.tasks[place].options
            to, outputs = options.get(stream, getattr(defaults, stream)), _files("outputs", options)
            options["outputs"] = outputs if to in outputs else [*outputs, to]
        tasks, specs, files = _build(defaults, workflow)
    if not (tasks or defaults.allow_empty):
        raise InputError(
            f"there is no [[task]] in {workflow.origin}. If that is expected, add --allow-empty."
        )
    sources = files.link()
    requirements = Requirements(
        lambda index: _subject(workflow.tasks[index - 1]), lambda index: sources.get(index, [])
    )
    bare = replace(defaults, inputs=(), outputs=())
    spec = specs[0].spec if specs else bare.spec(Command(), _pattern, is_mpi=False)
    has_parents = any(task.parents for task in tasks)
    ordering = OrderingOptions(
        [one.spec for one in specs] or [spec], defaults.order, {}, has_parents
    )
    version_of = [os.path.relpath(path), defaults.cwd or "", *sorted(defaults.env)]
    key = os.fsencode("\0".join(version_of))
    return JobDescription(spec, chunk_graph(tasks), ordering, specs, requirements, key)


def _build(
    defaults: JobOptions, workflow: Workflow
) -> tuple[list[GraphTask], list[NamedSpec], WorkflowFiles]:
    builder, files, tasks = _SpecBuilder(defaults), WorkflowFiles(workflow), []
    for place, task in enumerate(workflow.tasks):
        try:
            tasks.append(built := builder.add(place + 1, task))
            files.add(place, builder.specs[built.spec_id].spec, built.values)
        except InputError as error:
            raise workflow.about(task, error) from None
    return tasks, builder.specs, files


def _subject(task: WorkflowTask) -> str:
    return f"task {task.name!r}{task.where}"


class _Texts(NamedTuple):
    """A task's options that are patterns, with the command line's. They are as in `JobOptions`."""

    env: tuple[str, ...]
    cwd: str | None
    stdout: str | None
    stderr: str | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class _Template(NamedTuple):
    """What the tasks of one [[task]] with `foreach` have in common."""

    texts: _Texts
    settings: Settings
    by_row: dict[str, Pattern]
    resources: list[Pattern]
    compiled: Compiled
    is_mpi: bool
    spec_id: int | None = None
    limits: Limits | None = None
    """These two are set once the first row has shown that the others need no closer look."""


class _SpecBuilder:
    def __init__(self, defaults: JobOptions) -> None:
        self._defaults = defaults
        self._convert = converter()
        self._variables = dict(map(variable, defaults.env))
        self._templates: dict[Foreach, _Template] = {}
        self._table = SpecTable()
        self.specs = self._table.specs

    def add(self, index: int, task: WorkflowTask) -> GraphTask:
        return self._add_row(task, task.row) if task.row else self._add_plain(index, task)

    def _add_plain(self, index: int, task: WorkflowTask) -> GraphTask:
        """Its command, paths and variables become its values, so it needs no spec of its own."""
        values, name = [task.command], [task.name.encode()]

        def column(pattern: Pattern) -> str:
            values.append(pattern.fill(index, name))
            return str(len(values))

        typed = self._texts(task)
        stdout, stderr = (
            to if to in (None, "", "none") else column(_pattern(to))
            for to in (typed.stdout, typed.stderr)
        )
        texts = _Texts(
            tuple(f"{key}={column(_pattern(text))}" for key, text in map(variable, typed.env)),
            None if typed.cwd is None else column(_pattern(typed.cwd)),
            stdout,
            stderr,
            tuple(column(glob_pattern(text, _pattern)) for text in typed.inputs),
            tuple(column(glob_pattern(text, _pattern)) for text in typed.outputs),
        )
        settings, by_row = self._settings(task)
        for key, text in by_row.items():
            raise InputError(
                f"--{key} {text} is for tasks with foreach. Give this one its own {key}."
            )
        settings |= self._resources(_pairs("resource", task.options))
        is_mpi = starts_mpi(task.command)

        def make() -> NamedSpec:
            options = replace(self._defaults, **texts._asdict(), **settings)
            command = Command(script=_column("1"), pipefail=not options.no_pipefail)
            spec = options.spec(command, _column, is_mpi=is_mpi)
            # These values are globs already.
            inputs, outputs = (tuple(map(_column, some)) for some in (texts.inputs, texts.outputs))
            return NamedSpec(replace(spec, inputs=inputs, outputs=outputs), _subject(task))

        spec_id, limits = add_task(self._table, (texts, is_mpi), settings, make)
        return GraphTask(task.parents, values, spec_id, task.name, limits)

    def _add_row(self, task: WorkflowTask, row: Row) -> GraphTask:
        foreach, _, values = row
        if (template := self._templates.get(foreach)) is None:
            template = self._templates[foreach] = self._template(task, foreach)
        if template.spec_id is not None:
            return GraphTask(task.parents, values, template.spec_id, task.name, template.limits)
        for placeholder in template.compiled.integers:
            check_integer(foreach.column_of(placeholder).fill(0, values), "it")
        settings = dict(template.settings)
        for key, pattern in template.by_row.items():
            settings[key] = self._convert(key, os.fsdecode(pattern.fill(0, values)))
        if template.resources:
            settings |= self._resources(
                os.fsdecode(one.fill(0, values)) for one in template.resources
            )

        def make() -> NamedSpec:
            options = replace(self._defaults, **template.texts._asdict(), **settings)
            typed = template.compiled.command
            script, shown = (one and foreach.numbered(one) for one in (typed.script, typed.shown))
            command = Command(script=script, shown=shown, pipefail=not options.no_pipefail)
            spec = options.spec(command, foreach.pattern, is_mpi=template.is_mpi)
            return NamedSpec(replace(spec, columns=foreach.columns.stored_names), _subject(task))

        spec_id, limits = add_task(self._table, foreach, settings, make)
        if not (template.by_row or template.resources or template.compiled.integers):
            self._templates[foreach] = template._replace(spec_id=spec_id, limits=limits)
        return GraphTask(task.parents, values, spec_id, task.name, limits)

    def _template(self, task: WorkflowTask, foreach: Foreach) -> _Template:
        settings, by_row = self._settings(task)
        texts = self._texts(task)
        typed = [foreach.name, os.fsdecode(task.command), *by_row.values()]
        typed += (
            one for some in texts for one in ([some] if isinstance(some, str) else some or ())
        )
        check_header(foreach.sheet.columns, typed)
        return _Template(
            texts,
            settings,
            {key: foreach.pattern(text) for key, text in by_row.items()},
            list(map(foreach.pattern, _pairs("resource", task.options))),
            compile_command(
                [task.command], foreach.columns, append=False, pipefail=True, environment={}
            ),
            starts_mpi(task.command),
        )

    def _texts(self, task: WorkflowTask) -> _Texts:
        defaults, options = self._defaults, task.options
        variables = self._variables | dict(map(variable, _pairs("env", options)))
        paths: list[str | None] = []
        for key in _PATHS:
            if not isinstance(path := options.get(key, getattr(defaults, key)), str | None):
                raise wrong_type(key, path, str)
            paths.append(path)
        cwd, stdout, stderr = paths
        env = tuple(map("=".join, sorted(variables.items())))
        inputs = (*defaults.inputs, *_files("inputs", options))
        outputs = (*defaults.outputs, *_files("outputs", options))
        return _Texts(env, cwd, stdout, stderr, inputs, outputs)

    def _settings(self, task: WorkflowTask) -> tuple[dict[str, Any], dict[str, str]]:
        """The settings that differ from the command line's, and those that come from a row."""
        settings = {}
        by_row = {key: one for key, one in self._defaults.by_row.items() if key not in task.options}
        for key in sorted(task.options.keys() & _SETTINGS.keys()):
            wanted, example = _SETTINGS[key]
            value = task.options[key]
            is_range = key == "cpus" and isinstance(value, str) and "-" in value
            is_share = key == "gpus" and (type(value) is float or "/" in str(value))
            if task.row and isinstance(value, str) and "{" in value:
                by_row[key] = value
            elif type(value) is not wanted and not (is_range or is_share):
                raise wrong_type(key, value, wanted, example)
            elif (setting := self._convert(key, value)) != getattr(self._defaults, key):
                settings[key] = setting
        return settings, by_row

    def _resources(self, typed: Iterable[str]) -> Settings:
        pairs = [self._convert("resource", one) for one in typed]
        merged = tuple(dict([*self._defaults.resource, *pairs]).items())
        return {"resource": merged} if pairs and merged != self._defaults.resource else {}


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


def _files(key: str, options: dict[str, object]) -> list[str]:
    given = options.get(key, [])
    paths = given if isinstance(given, list) else [given]
    if not all(isinstance(path, str) for path in paths):
        raise wrong_type(key, given, "a path or a list of paths", '["ref.fa", "reads/*.fq"]')
    return list(map(str, paths))
