"""The options of `run` and `submit`, and the job that they describe."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, get_args

import click
from click.shell_completion import CompletionItem

from matrix.cli import doubts
from matrix.cli import options as o
from matrix.client.arranging import Wishes
from matrix.client.submission import Kind
from matrix.formats.chunking import read_ahead
from matrix.formats.collisions import distinct_outputs
from matrix.formats.sources import Sources, read_work
from matrix.formats.units import parse_cpus
from matrix.model.command import Command, Pattern
from matrix.model.errors import InputError
from matrix.model.job import Chunk, Destination, Distribution, JobSpec, Order
from matrix.model.resources import GPUS, Amount, Demand, Launch

MAX_FEATURES = 8
_FEATURE_NAME = re.compile(r"[\w.-]{1,40}")
_MPI_LAUNCHER = re.compile(rb"(?:\S*/)?(?:mpirun|mpiexec|orterun)(?:\.\w+)?(?:\s|$)")


def _only_one(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> str | None:
    if len(given) > 1:
        raise InputError(f"{option.opts[0]} is given twice, and a job has one. Join the two.")
    return given[0] if given else None


def _source(flag: str, metavar: str, text: str) -> o.Decorator:
    """Click would keep the last of several, and drop the others' tasks without a word."""
    return click.option(
        flag, type=_PATH, multiple=True, callback=_only_one, metavar=metavar, help=text
    )


_PATH = click.Path(readable=False)
job_options = o.options(
    click.argument(
        "words",
        nargs=-1,
        type=click.UNPROCESSED,
        metavar="[COMMAND] [::: VALUES]...",
        shell_complete=lambda _, __, typed: [CompletionItem(typed, type="file")],
    ),
    click.option(
        "--each",
        multiple=True,
        type=_PATH,
        metavar="FILE",
        help="A task per line; - is standard input.",
    ),
    click.option("-0", "--null", is_flag=True, help="Lines end in NUL."),
    _source("--file", "FILE", "A shell command per line."),
    _source("--array", "RANGES", "A task per index, as in 1,3,5-99:2%4."),
    _source("--csv", "FILE", "A task per row; {column} by header."),
    _source("--files", "DIR_OR_GLOB", "A task per regular file."),
    _source("--workflow", "FILE", "Named tasks with dependencies, in TOML."),
    click.option("--allow-empty", is_flag=True, help="No tasks is no error."),
    click.option("--resume", is_flag=True, help="Skip tasks that have succeeded before."),
    click.option(
        "-c",
        "--cpus",
        type=o.Parsed("N", parse_cpus),
        default="1",
        metavar="N|MIN-MAX",
        help="Cores on one node, per rank; of a range, MATRIX chooses.",
    ),
    o.ranks,
    click.option("--ranks-per-node", type=o.POSITIVE, metavar="N", help="With --ranks or --nodes."),
    click.option("--nodes", type=o.POSITIVE, metavar="N", help="Whole nodes."),
    click.option("--mem", type=o.SIZE, help="Memory per rank, as in 4G; enforced."),
    click.option("--gpus", type=o.COUNT, default=0, metavar="N", help="GPUs per node."),
    click.option("--resource", type=o.RESOURCE, multiple=True, help="A named resource, per node."),
    click.option("--timeout", type=o.POSITIVE_DURATION, help="Per attempt, as in 90s."),
    click.option(
        "--grace",
        type=o.DURATION,
        default="10s",
        show_default=True,
        help="Between SIGTERM and SIGKILL.",
    ),
    click.option("--retries", type=o.COUNT, default=0, metavar="N", help="Extra attempts."),
    click.option("--restartable", is_flag=True, help="Start however little time the node has."),
    click.option(
        "--order",
        type=click.Choice(get_args(Order)),
        help="Which tasks start first: size is the largest input, longest is by history.",
    ),
    click.option(
        "--distribution",
        type=click.Choice(get_args(Distribution)),
        default="steal",
        show_default=True,
        help="How tasks reach the cores.",
    ),
    click.option(
        "--feature",
        multiple=True,
        metavar="NAME=PATTERN",
        help="A number that run time depends on, as in events={events}.",
    ),
    click.option("--batch", type=o.POSITIVE, metavar="N", help="Tasks per message, for self."),
    click.option(
        "-j",
        "--jobs",
        type=o.POSITIVE,
        metavar="N",
        help="At most N tasks at once, across the cluster.",
    ),
    click.option(
        "--priority",
        type=o.whole(-o.MAX_COUNT),
        default=0,
        metavar="N",
        help="Higher runs first.",
    ),
    click.option(
        "--max-fails", type=o.POSITIVE, metavar="N", help="Start no more tasks after N have failed."
    ),
    click.option("--name", metavar="NAME", help="Stands for the job's id."),
    click.option(
        "--after", multiple=True, metavar="JOB", help="When all its tasks have succeeded."
    ),
    click.option(
        "--after-any", multiple=True, metavar="JOB", help="When all its tasks have ended."
    ),
    click.option("--after-each", multiple=True, metavar="JOB", help="Task i after its task i."),
    click.option("--cwd", metavar="PATTERN", help="Each task's directory."),
    click.option("--env", multiple=True, metavar="NAME=PATTERN", help="A variable for each task."),
    click.option("--stdout", metavar="PATTERN", help="A file per task, or none."),
    click.option("--stderr", metavar="PATTERN", help="A file per task, or none."),
    click.option("--no-pipefail", is_flag=True, help="A pipeline's status is its last command's."),
    click.option("--dry-run", is_flag=True, help="Print the commands and run nothing."),
)


class Described(NamedTuple):
    spec: JobSpec
    chunks: Iterator[Chunk]
    wishes: Wishes
    kinds: Sequence[Kind] = ()


@dataclass(frozen=True)
class JobOptions:
    words: tuple[str, ...]
    each: tuple[str, ...]
    null: bool
    file: str | None
    array: str | None
    csv: str | None
    files: str | None
    workflow: str | None
    allow_empty: bool
    resume: bool
    cpus: tuple[int, int | None]
    ranks: int | None
    launch: Launch | None
    ranks_per_node: int | None
    nodes: int | None
    mem: int | None
    gpus: int
    resource: tuple[tuple[str, int], ...]
    timeout: float | None
    grace: float
    retries: int
    restartable: bool
    order: Order | None
    distribution: Distribution
    batch: int | None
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
    no_pipefail: bool
    dry_run: bool

    def sources(self) -> Sources:
        return Sources(
            self.each, self.file, self.array, self.csv, self.files, self.null, self.allow_empty
        )

    def describe(self) -> Described:
        self.directory()
        sources = self.sources()
        options = click.get_current_context().command.params
        doubts.check_words(self.words, sources, {flag for one in options for flag in one.opts})
        work = read_work(
            self.words,
            sources,
            pipefail=not self.no_pipefail,
            environment=os.environb,
            stdin=standard_input(),
        )
        patterns = (*self.words, *self.env, *self.feature, self.cwd, self.stdout, self.stderr)
        doubts.check_header(work.columns, list(filter(None, patterns)))
        is_mpi = starts_mpi(work.command.program() or os.fsencode("".join(self.words[:1])))
        spec = self.spec(work.command, work.pattern, is_mpi=is_mpi, max_running=work.max_running)
        # An earlier job may be the one to build the program.
        if not (self.dry_run or self.after or self.after_any or self.after_each):
            doubts.refuse_missing_program(spec, work.columns)
        chunks = read_ahead(distinct_outputs(work.chunks, spec.stdout, spec.stderr))
        wishes = Wishes([spec], self.order, self._features(work.pattern))
        return Described(spec, chunks or iter(()), wishes)

    def spec(
        self,
        command: Command,
        pattern: Callable[[str], Pattern],
        *,
        is_mpi: bool,
        max_running: int | None = None,
    ) -> JobSpec:
        """Without the jobs that it comes after, which only a cluster can look up."""
        if self.batch and self.distribution != "self":
            raise InputError("--batch is the tasks per message of --distribution self. Add that.")
        return JobSpec(
            command=command,
            directory=self.directory(),
            environment=dict(os.environb),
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
            restartable=self.restartable,
            order=self.order or "given",
            distribution=self.distribution,
            batch=self.batch or 1,
        )

    @staticmethod
    def directory() -> bytes:
        try:
            return os.getcwdb()
        except FileNotFoundError:
            raise o.deleted_directory() from None

    def _features(self, pattern: Callable[[str], Pattern]) -> dict[str, Pattern]:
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
        name = self.name
        if name is not None and (name in ("", "last") or name.isdecimal()):
            raise InputError(f"{name!r} cannot name a job: it would be taken for another's id.")
        if name is not None and not (name.isprintable() and len(name) <= 200):
            raise InputError("a job's name is at most 200 printable characters.")
        return name

    def _demand(self, *, is_mpi: bool) -> Demand:
        ranks, each, nodes = self.ranks, self.ranks_per_node, self.nodes
        if each and not (ranks or nodes):
            raise InputError(
                "--ranks-per-node needs --ranks or --nodes, to say how many there are."
            )
        if nodes:
            ranks = ranks or nodes * (each or 1)
            if ranks < nodes or (each and -(-ranks // each) != nodes):
                placed = f" at {each} per node" if each else ""
                raise InputError(f"{ranks} ranks{placed} do not make {nodes} nodes.")
        if ranks and ranks > o.MAX_COUNT:
            raise InputError(f"a task cannot have {ranks} ranks.")
        if self.launch and not ranks:
            raise InputError("--launch needs --ranks or --nodes.")
        cpus, max_cpus = self.cpus
        if max_cpus and ranks:
            raise InputError("a range of --cpus is for one process, not for --ranks or --nodes.")
        return Demand(
            cpus=cpus,
            max_cpus=max_cpus,
            memory_bytes=self.mem or 0,
            per_node=Amount(dict(self.resource) | ({GPUS: self.gpus} if self.gpus else {})),
            ranks=ranks,
            ranks_per_node=each,
            whole_nodes=nodes,
            launch=self.launch or ("once" if ranks and is_mpi else "rank"),
        )


def standard_input() -> BinaryIO | None:
    return None if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer


def starts_mpi(command: bytes) -> bool:
    return _MPI_LAUNCHER.match(command) is not None


def variable(setting: str) -> tuple[str, str]:
    name, equals, value = setting.partition("=")
    if not (equals and name.isascii() and name.isidentifier()):
        raise InputError(
            f"--env takes NAME=VALUE, not {setting!r}. Tasks inherit your environment."
        )
    return name, value


def _destination(typed: str | None, pattern: Callable[[str], Pattern]) -> Destination:
    if typed == "":
        raise InputError("--stdout and --stderr take a file's name, or none.")
    return "keep" if typed is None else "none" if typed == "none" else pattern(typed)
