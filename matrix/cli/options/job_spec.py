"""The job that the options of `run` and `submit` describe."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Self

import click
from msgspec import Struct
from msgspec.structs import replace

from matrix.cli.options import common as o
from matrix.cli.options import validation
from matrix.cli.options import values as v
from matrix.cli.options.by_row import Settings, Unfilled, with_own_resources
from matrix.cli.render.terminal import say, standard_input
from matrix.client.submit import submitter
from matrix.client.submit.description import EarlierWork, JobDescription, Requirements
from matrix.client.submit.start_order import OrderingOptions
from matrix.client.submit.submission import NamedSpec
from matrix.formats.chunking import read_ahead
from matrix.formats.collisions import distinct_outputs
from matrix.formats.lists import SEPARATORS
from matrix.formats.placeholders import as_glob
from matrix.formats.sources import Sources, read_work
from matrix.formats.words import starts_mpi
from matrix.model.command import Command, Pattern
from matrix.model.errors import InputError
from matrix.model.job import (
    MAX_PATHS,
    Chunk,
    Destination,
    Distribution,
    JobSpec,
    Order,
    unfit_as_name,
)
from matrix.model.quoting import quote
from matrix.model.resources import Amount, Demand, Launch, Memory

if TYPE_CHECKING:
    from fractions import Fraction

MAX_FEATURES = 8
_UNSET = {"cpus": (1, None), "gpus": 0, "grace": 10.0}
"""The values of options that are not given. Click would have to parse a default."""
_FEATURE_NAME = re.compile(r"[\w.-]{1,40}")


class JobOptions(Struct, frozen=True):
    """The values of the options in `job_flags`, by name."""

    words: tuple[str, ...]
    each: tuple[str, ...]
    null: bool
    file: str | None
    array: str | None
    csv: str | None
    sep: str | None
    header: str | None
    files: str | None
    workflow: str | None
    script: str | None
    allow_empty: bool
    resume: bool
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    redo: tuple[str, ...]
    cpus: tuple[int, int | None]
    ranks: int | None
    launch: Launch | None
    ranks_per_node: int | None
    nodes: int | None
    mem: Memory | None
    gpus: "int | Fraction"
    resource: tuple[tuple[str, int], ...]
    timeout: float | None
    grace: float
    retries: int
    restartable: bool
    fill: float | None
    order: Order | None
    distribution: Distribution
    batch: int | None
    kind: str | None
    feature: tuple[str, ...]
    jobs: int | None
    priority: int
    max_fails: int | None
    name: str | None
    after: tuple[str, ...]
    after_any: tuple[str, ...]
    after_each: tuple[str, ...]
    cwd: str | None
    env: tuple[str, ...]
    stdout: str | None
    stderr: str | None
    append: bool
    no_pipefail: bool
    dry_run: bool
    why: bool
    by_row: dict[str, str] = {}
    """The options that have a placeholder, as typed. Their own fields have their defaults."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        by_row = {key: one.text for key, one in given.items() if isinstance(one, Unfilled)}
        unset = {key: _UNSET.get(key) for key in given if given[key] is None or key in by_row}
        settings: dict[str, Any] = {**given, **unset}
        options = cls(**settings, by_row=by_row)
        if options.script is not None and options.workflow is not None:
            raise InputError("--script and --workflow both say what to run. Use one of them.")
        if options.redo and not options.resume:
            raise InputError("--redo goes with --resume. Without that, every task runs.")
        if options.why and not (options.dry_run and options.resume):
            raise InputError("--why goes with --dry-run --resume.")
        if options.fill and (options.order or options.distribution != "steal"):
            raise InputError(
                "--fill chooses the order itself. Leave out --order and --distribution."
            )
        if by_row and options.distribution != "steal":
            raise InputError(f"--distribution {options.distribution} is for tasks that are alike.")
        return options

    @property
    def has_earlier_jobs(self) -> bool:
        return bool(self.after or self.after_any or self.after_each)

    @property
    def earlier_work(self) -> EarlierWork:
        return EarlierWork(*(getattr(self, name) for name in EarlierWork._fields))

    def sources(self) -> Sources:
        return Sources(**{name: getattr(self, name) for name in Sources.__struct_fields__})

    def describe(self) -> JobDescription:
        return self._describe_tasks()._replace(window_s=self.fill or math.inf)

    def _describe_tasks(self) -> JobDescription:
        if self.workflow is not None:
            from matrix.cli.options.workflow import describe_workflow

            return describe_workflow(self, self.workflow)
        if self.script is not None:
            from matrix.cli.options.script import describe_script

            return describe_script(self, self.script)
        self.directory()
        sources = self.sources()
        options = click.get_current_context().command.params
        validation.check_words(self.words, sources, {flag for one in options for flag in one.opts})
        patterns = [*self.env, *self.feature, *self.inputs, *self.outputs, *self.by_row.values()]
        patterns += filter(None, (self.cwd, self.stdout, self.stderr))
        work = read_work(
            self.words,
            sources,
            pipefail=not self.no_pipefail,
            environment=os.environb,
            stdin=standard_input(),
            patterns=patterns,
            say=say,
        )
        validation.check_header(work.columns, [*self.words, *patterns])
        is_mpi = starts_mpi(_as_line(self.words))

        def make(settings: Settings) -> JobSpec:
            spec = replace(self, **settings).spec(
                work.command, work.pattern, is_mpi=is_mpi, max_running=work.max_running
            )
            return replace(spec, columns=work.columns.stored_names)

        chunks: Iterator[Chunk] = work.chunks
        specs: list[NamedSpec] = []
        if by_row := {key: work.pattern(text) for key, text in self.by_row.items()}:
            listed, specs = with_own_resources(chunks, by_row, make, work.name_of)
            chunks = iter(listed)
        spec = specs[0].spec if specs else make({"ranks": 1} if "ranks" in by_row else {})
        # An earlier job may be the one to build the program.
        if not (self.dry_run or self.has_earlier_jobs):
            validation.refuse_missing_program(spec, work.columns)
        written = *spec.emptied, *map(work.pattern, self.outputs)
        chunks = distinct_outputs(chunks, *written, name_of=work.name_of if spec.columns else None)
        all_specs = [one.spec for one in specs] or [spec]
        return JobDescription(
            spec,
            read_ahead(chunks) or iter(()),
            OrderingOptions(all_specs, self.order, self.features(work.pattern)),
            specs,
            Requirements(work.name_of),
            resource_columns=frozenset(
                p.column for one in by_row.values() for p in one.placeholders()
            ),
        )

    def spec(
        self,
        command: Command,
        pattern: Callable[[str], Pattern],
        *,
        is_mpi: bool,
        max_running: int | None = None,
    ) -> JobSpec:
        """Builds the spec, except for the jobs of `--after`, which only a cluster can look up."""
        if self.batch and self.distribution != "self":
            raise InputError("--batch is the tasks per message of --distribution self. Add that.")
        if max(len(self.inputs), len(self.outputs)) > MAX_PATHS:
            raise InputError(
                f"a task has at most {MAX_PATHS:,} inputs, and as many outputs. "
                "Name a directory or a glob."
            )
        return JobSpec(
            command=command,
            directory=self.directory(),
            environment=submitter.environment(),
            process=submitter.process_state(),
            name=self._name(),
            demand=self._demand(is_mpi=is_mpi),
            timeout_s=self.timeout,
            grace_s=self.grace,
            retries=self.retries,
            priority=self.priority,
            max_running=min(filter(None, (self.jobs, max_running)), default=None),
            max_fails=self.max_fails,
            cwd=None if self.cwd is None else pattern(self.cwd),
            env={os.fsencode(name): pattern(text) for name, text in map(variable, self.env)},
            stdout=_destination(self.stdout, pattern),
            stderr=_destination(self.stderr, pattern),
            append=self.append,
            restartable=self.restartable,
            fill_until=math.inf if self.fill else None,
            order=self.order or "given",
            distribution=self.distribution,
            batch=self.batch or 1,
            kind=self.kind,
            inputs=tuple(glob_pattern(text, pattern) for text in self.inputs),
            outputs=tuple(glob_pattern(text, pattern) for text in self.outputs),
        )

    @staticmethod
    def directory() -> bytes:
        try:
            return os.getcwdb()
        except FileNotFoundError:
            raise o.deleted_directory() from None

    def features(self, pattern: Callable[[str], Pattern]) -> dict[str, Pattern]:
        features: dict[str, Pattern] = {}
        for typed in self.feature:
            name, _, text = typed.partition("=")
            if not (_FEATURE_NAME.fullmatch(name) and text):
                raise InputError(f"--feature takes NAME={{column}}, not {typed!r}.")
            if name in features:
                raise InputError(f"--feature {name} is given twice.")
            features[name] = pattern(text)
        if len(features) > MAX_FEATURES:
            raise InputError(f"a job has at most {MAX_FEATURES} features.")
        return features

    def _name(self) -> str | None:
        if self.name is not None and (problem := unfit_as_name(self.name)):
            raise InputError(problem)
        return self.name

    def _demand(self, *, is_mpi: bool) -> Demand:
        ranks, each, nodes = self.ranks, self.ranks_per_node, self.nodes
        if each and not (ranks or nodes):
            raise InputError(
                "--ranks-per-node needs --ranks or --nodes, to say how many there are."
            )
        if nodes:
            from matrix.formats.units import ranks_on

            ranks = ranks_on(nodes, ranks, each)
        if ranks and ranks > v.MAX_COUNT:
            raise InputError(f"a task cannot have {ranks} ranks.")
        if self.launch and not ranks:
            raise InputError("--launch needs --ranks or --nodes.")
        cpus, max_cpus = self.cpus
        if max_cpus and ranks:
            raise InputError("a range of --cpus is for one process, not for --ranks or --nodes.")
        return Demand(
            cpus=cpus,
            max_cpus=max_cpus,
            memory_bytes=self.mem if isinstance(self.mem, int) else 0,
            is_memory_auto=self.mem == "auto",
            per_node=Amount(dict(self.resource)) + Amount.of_gpus(self.gpus),
            ranks=ranks,
            ranks_per_node=each,
            whole_nodes=nodes,
            launch=self.launch or ("once" if ranks and is_mpi else "rank"),
        )


def _as_line(words: Sequence[str]) -> bytes:
    """The command as it was typed, up to its lists of values."""
    command = list(map(os.fsencode, takewhile(lambda word: word not in SEPARATORS, words)))
    return command[0] if len(command) == 1 else b" ".join(map(quote, command))


def variable(setting: str) -> tuple[str, str]:
    name, equals, value = setting.partition("=")
    if not (equals and name.isascii() and name.isidentifier()):
        raise InputError(
            f"--env takes NAME=VALUE, not {setting!r}. Tasks inherit your environment."
        )
    return name, value


def glob_pattern(typed: str, pattern: Callable[[str], Pattern]) -> Pattern:
    if not typed:
        raise InputError("an input or output is empty. Is it a variable that is not set?")
    return as_glob(pattern(os.path.expanduser(typed)))


def _destination(typed: str | None, pattern: Callable[[str], Pattern]) -> Destination:
    if typed == "":
        raise InputError("--stdout and --stderr take a file's name, or none.")
    return "keep" if typed is None else "none" if typed == "none" else pattern(typed)
