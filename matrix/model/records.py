"""The table's records of jobs. These are stored: add fields at the end, with a default."""

from collections.abc import Container, Iterator
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from matrix.model.job import CHUNK_TASKS, FIRST_CHILD_CHUNK, Adopted, Distribution, JobSpec, Limits
from matrix.model.outcome import Outcome, TaskOutput
from matrix.model.overrides import Overrides, RetryScope
from matrix.model.resources import Positive
from matrix.model.settings import Pilot
from matrix.model.states import UNFINISHED, AfterState, Crashes, FinalCode, NoLane, StateCode
from matrix.model.values import ValueFile

Id = Annotated[int, Meta(ge=0, lt=1 << 31)]
Offset = Annotated[int, Meta(ge=0, le=CHUNK_TASKS)]
ChunkId = tuple[int, int]
"""Job and chunk."""
NO_RESULT = -1
_NOT_WITHDRAWN = (StateCode.SUCCEEDED, *UNFINISHED)


class Cancels(Struct, frozen=True, array_like=True):
    """What was cancelled, as the highest generation that each cancel applies to."""

    job: int = -1
    queued: int = -1
    """Applies to the tasks that have not started. --max-fails sets it."""
    tasks: dict[int, int] = {}
    """By position: chunk * CHUNK_TASKS + offset. A later cancel drops the chunks that ended."""
    spared: frozenset[int] = frozenset()
    """The positions of tasks whose running attempts `job` leaves alone. They start no other."""

    def __or__(self, other: "Cancels") -> "Cancels":
        tasks = {p: max(g, self.tasks.get(p, g)) for p, g in other.tasks.items()}
        job = max(self.job, other.job)
        spared = frozenset.intersection(*(one.spared for one in (self, other) if one.job == job))
        return Cancels(job, max(self.queued, other.queued), self.tasks | tasks, spared)

    def first_generation(self, present: int) -> int:
        """That of the tasks that are appended now, which the cancels of earlier ones must spare."""
        return present if 0 <= max(self.job, self.queued) < present else 0

    def queued_in(self, chunk: int) -> int:
        """`queued` spares children, without which their running parents could not finish."""
        return self.queued if chunk < FIRST_CHILD_CHUNK else -1

    def stops_unstarted(self, chunk: int, offset: int, generation: int) -> bool:
        return generation <= self.queued_in(chunk) or self.stops(chunk, offset, generation)

    def stops(self, chunk: int, offset: int, generation: int) -> bool:
        """Whether the task must end even if it is running."""
        position = chunk * CHUNK_TASKS + offset
        whole = -1 if position in self.spared else self.job
        return generation <= max(whole, self.tasks.get(position, -1))


class Eligibility(Struct, frozen=True, array_like=True):
    """Which pilots may run a job. It only grows."""

    is_queued: bool = False
    """Its tasks wait for nodes that can run them, and no temporary pilot takes them unasked."""
    owner: str | None = None
    """The pilot of the allocation that submitted it. While that is there, others leave it alone."""
    helpers: tuple[str, ...] = ()
    """Pilots that share it."""

    def __or__(self, other: "Eligibility") -> "Eligibility":
        helpers = tuple(sorted({*self.helpers, *other.helpers}))
        return Eligibility(self.is_queued or other.is_queued, self.owner or other.owner, helpers)

    def admits(self, pilot: Pilot, job: int, present: Container[str | None]) -> bool:
        """`present` has the names of the pilots that take work."""
        if pilot.name == self.owner or pilot.name in self.helpers:
            return True
        if pilot.is_temporary and (self.is_queued or self.owner):
            return False
        return job >= pilot.paused_below and self.owner not in present


class Assignment(Struct, frozen=True, array_like=True):
    """How a job's tasks are divided among the nodes when they are released."""

    distribution: Distribution
    tasks: Positive
    lanes: Annotated[dict[str, Positive], Meta(min_length=1)]
    """How many of the tasks each node could run at once, when the job was committed."""


class Lineage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What `--resume` and `report` need to know of how a job came about. Only clients read it."""

    root: bytes | None = None
    """The folder that held the cluster directory, if the job was submitted from inside it."""
    workflow: bytes | None = None
    """Equal for the versions of one workflow: its file, and the command line's --env and --cwd."""
    generations: tuple[int, ...] = ()
    """Those of the jobs of `after_any`, at submission."""
    is_resumed: bool = False
    has_stale: bool = False
    """Some task that it did not inherit has an earlier success, which did not count just then."""
    redo: tuple[tuple[int, int], ...] = ()
    """The indexes of --redo, as ascending (start, stop) ranges."""
    campaign: tuple[int, ...] = ()
    """The jobs whose unfinished work it carries on, directly or not."""
    left_behind: tuple[bytes, ...] = ()
    """Outputs of tasks that have left the workflow, which its inputs still take in."""


class ScriptRun(Struct, frozen=True, array_like=True):
    """One run of the script of a durable job."""

    number: Positive
    program: str
    host: str
    process: tuple[int, int]
    """Its id, and the clock tick at which it started."""
    max_running: Positive | None = None


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: Id
    spec: JobSpec
    chunks: Id
    submitted: float
    """The job's home sets it to the cluster's time. One of the first release keeps the client's."""
    generation: int = 0
    """Raised by each retry."""
    cancels: Cancels = Cancels()
    superseded: bool = False
    """A resumed job has taken over this job's tasks."""
    revision: int = 0
    """Raised by each change that the chunks' homes must be sent in a Release."""
    after_state: AfterState = field(default="open", name="gate")
    """Whether --after and --after-any let the job run."""
    has_parents: bool = False
    """Some of its tasks may wait for others."""
    open_in_epoch: int | None = field(default=None, name="grows_in")
    """For an open job, the epoch in which its client appends chunks; otherwise None.

    An open job's `chunks` stays 0, and its layout stays empty.
    """
    excluded_nodes: tuple[str, ...] = field(default=(), name="set_aside")
    """Nodes on which the job's tasks failed at once, while similar ones succeeded elsewhere."""
    assignment: Assignment | None = field(default=None, name="deal")
    excluded_hosts: tuple[str, ...] = field(default=(), name="set_aside_hosts")
    """The host of each of `excluded_nodes`. One that is empty or missing was not recorded."""
    eligibility: Eligibility = Eligibility()
    is_widened: bool = False
    """Its eligibility has changed, so nodes may have an older one."""
    lineage: Lineage = Lineage()
    adopted: dict[int, Adopted] = {}
    """By position. If that attempt succeeds, its result is the task's. Otherwise the task runs."""
    epoch: int | None = None
    """The one in which it was committed. The first release does not record it."""
    has_every_attempt: bool = False
    """It was cancelled before any node had gone, so a task with no recorded attempt never began."""
    overrides: Overrides = Overrides()
    retry_scope: RetryScope = RetryScope()
    """Of the retry that began the present generation."""
    run: ScriptRun | None = None
    """The latest, of a durable job: an open one that outlives its client and its epoch."""

    @property
    def max_running(self) -> int | None:
        return self.overrides.max_running or self.spec.max_running

    @property
    def needed_jobs(self) -> set[int]:
        """The jobs that it comes after, or has adopted tasks of."""
        return self.spec.earlier_jobs | {task.job for task in self.adopted.values()}


class Template(Struct, frozen=True, gc=False):
    """What all the tasks of a job have in common."""

    directory: bytes | None
    """Where they run. None if that depends on the task."""
    head: bytes
    """What their command lines begin with."""
    tail: bytes
    """What their command lines end with."""

    def may_meet(self, other: "Template") -> bool:
        """Whether one task could fit both."""
        return (
            (self.directory == other.directory or None in (self.directory, other.directory))
            and (self.head.startswith(other.head) or other.head.startswith(self.head))
            and (self.tail.endswith(other.tail) or other.tail.endswith(self.tail))
        )


class Outline(Struct, frozen=True, array_like=True, gc=False):
    """What the catalogue keeps of a job, so that clients can tell which jobs they need not read.

    It is a hint: any job may lack one. An open job's is empty, as `--resume` ignores that job.
    """

    sketch: list[int] | Template = []
    """A *mark*, which is a short hash, of each task. Of many tasks, what they have in common."""
    tasks: int = 0
    digest: bytes = b""
    """Outlines with the same digest cover the same tasks."""
    earlier_jobs: list[int] = []
    is_settled: bool = False
    """`--resume` has nothing to cancel: the job has succeeded, or is superseded and has ended."""
    root: bytes | None = None
    workflow: bytes | None = None
    """These two are as in `Lineage`."""
    has_outputs: bool = False


class Layout(Struct, frozen=True, array_like=True):
    """Each chunk's first index and number of tasks."""

    starts: list[int]
    sizes: list[Offset]
    cores: dict[str, int] = {}
    """The cores of each node that took work when the job was committed."""
    hosts: dict[str, str] = {}
    """The host of each of those nodes, if it was recorded."""


class ChunkCounts(Struct, frozen=True, array_like=True):
    """A chunk's counts. They are cumulative, so the highest version replaces all others."""

    chunk: Id
    version: int = 0
    generation: int = 0
    batches: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    stamp: int = 0
    """The version of the job's summary that first included these counts."""
    skipped: int = 0
    waiting: int = 0
    first: int = 0
    """The index of the chunk's first task."""
    size: int = 0
    with_killed: int = 0
    with_unmet: int = 0
    """How many of its results, of any generation, have each of the two `Caveats`."""
    withdrawn: int = 0
    """Its tasks that are outdated, and have ended without success. They are in no other count."""
    with_shed: int = 0
    """How many of its results, of any generation, have a `times_shed`."""

    @property
    def done(self) -> int:
        return self.succeeded + self.failed + self.cancelled + self.skipped + self.withdrawn


class Summary(Struct, frozen=True, array_like=True):
    """The sum of a job's chunk counts. Each change raises `version`."""

    total: int
    version: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    behind: int = 0
    """How many chunks have not yet sent their counts for the latest retry."""
    skipped: int = 0
    waiting: int = 0
    is_open: bool = False
    """More chunks may be appended."""
    counted: int = 0
    """The tasks of the chunks that have sent counts. In an open job, `total` rises with this."""
    children: int = 0
    """The tasks that tasks have submitted. They are in `total`, and not in `counted`."""
    withdrawn: int = 0
    """As in `ChunkCounts`. They are not in `total`."""

    def expecting(self, tasks: int) -> "Summary":
        """With a total that has room for so many tasks of the job's clients."""
        return replace(self, total=max(self.total, tasks + self.children - self.withdrawn))

    @property
    def done(self) -> int:
        return self.succeeded + self.failed + self.cancelled + self.skipped

    @property
    def has_succeeded(self) -> bool:
        return self.succeeded == self.total

    @property
    def is_finished(self) -> bool:
        return self.done == self.total and not (self.behind or self.is_open)


class Shortage(Struct, frozen=True, array_like=True, gc=False):
    """What is known of a task of `--mem auto` that was shed: killed as its node would run out."""

    times: int
    least_bytes: int
    """What its next attempt reserves at least, if the node has that much."""
    most_cpus: Positive
    """A moldable task gets no wider than this, as it might then need yet more."""


class TaskRange(Struct, frozen=True, array_like=True, gc=False):
    """Adjacent tasks of one chunk with the same history: the unit of queues, grants and steals."""

    chunk: Id
    start: Offset
    stop: Offset
    generation: int = 0
    attempts: int = 0
    failures: int = 0
    """Attempts that count against --retries."""
    crashes: Crashes = Crashes.NONE
    spec_id: int = 0
    start_order: int = 0
    """The start order of the first task, which the others follow; 0 if the job has none.

    A plan of `--fill` replaces it with a negative one.
    """
    lane: int = NoLane.ANY_SLOT
    """The tasks of one lane run one at a time, and are not stolen."""
    overflows: int = 0
    """Attempts that passed their memory limit."""
    input_files: tuple[ValueFile, ...] = ()
    """Only of a single task: the largest of its parents' value files."""
    shortage: Shortage | None = None

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def has_lane(self) -> bool:
        return self.lane >= 0

    def part(self, start: int, stop: int) -> "TaskRange":
        start_order = self.start_order and self.start_order + start - self.start
        return replace(self, start=start, stop=stop, start_order=start_order)

    def tasks(self) -> Iterator["TaskRange"]:
        return (self.part(offset, offset + 1) for offset in range(self.start, self.stop))


class Result(Struct, frozen=True, array_like=True, gc=False):
    """A task's last attempt."""

    offset: Offset
    generation: int
    code: FinalCode
    attempts: int
    nodes: tuple[str, ...]
    cpus: int
    outcome: Outcome
    more_output: tuple[tuple[TaskOutput, TaskOutput], ...] = ()
    """Standard output and error of the pieces after the first."""
    origin: tuple[int, int] | None = None
    """The job and index under which it ran, if a resumed job inherited it."""
    steals: int = 0
    """How many times the node stole work for this job since its previous result."""
    backoffs: int = 0
    """How many times the node backed off from reserving cores, over the same period."""
    widths: tuple[int, ...] = ()
    """The cores on each of `nodes`, if there are several."""
    hosts: tuple[str, ...] = ()
    """The host of each of `nodes`, or none if they were not recorded.

    Node names start again in each epoch, so no view can tell a result's hosts later.
    """
    limits: Limits | None = None
    """Those that `update` or `retry` had put in place of the submitted ones."""
    moved_bytes: int = 0
    """The size of the value files that it read, and that its node had neither written nor read."""
    times_shed: int = 0
    """How many earlier attempts were killed under `--mem auto`, as their node would run out."""
    cpu_model: str = ""
    """That of its nodes, if they share one. A very short attempt saves the bytes, and has none."""

    @property
    def has_output(self) -> bool:
        return bool(self.outcome.stdout or self.outcome.stderr or any(map(any, self.more_output)))


class StartedOn(NamedTuple):
    """The daemon that started a task."""

    epoch: int
    node: str
    incarnation: int


class ChunkState(Struct, array_like=True):
    codes: bytearray
    """Each task's StateCode, by offset."""
    generation: int = -1
    """The job's generation at the last release; -1 while the chunk is inert."""
    version: int = 0
    batches: int = 0
    """How many lists of results are stored."""
    generations: dict[int, int] = {}
    """By offset, for tasks that a retry revived."""
    attempts: dict[int, int] = {}
    """By offset, for tasks that ended without success."""
    started_on: dict[int, StartedOn] = {}
    """By offset, for recovered tasks that may be running."""
    poison: set[int] = set()
    """The offsets of poison tasks."""
    is_lost: bool = False
    """The chunk's inputs were lost with every copy, so no retry can run it."""
    first: int = 0
    spec_id: int = 0
    has_parents: bool = False
    result_positions: list[int] | None = None
    """Only in an appended chunk: where each task's result is stored, or NO_RESULT.

    A position is batch * CHUNK_TASKS + the result's place in that batch.
    """
    has_start_order: bool = False
    spec_ids: list[int] | None = None
    """As in `Chunk`, until a retry gives some tasks the variant of a spec."""
    with_killed: int = 0
    with_unmet: int = 0
    """As in `ChunkCounts`."""
    value_files: dict[int, ValueFile] = {}
    """By offset, for the results that have one."""
    outdated: set[int] = set()
    """The offsets of calls that a rerun has replaced, or no longer makes. No retry revives them."""
    with_shed: int = 0
    """As in `ChunkCounts`."""

    @property
    def is_inert(self) -> bool:
        """The chunk is stored, but no Release has come: its job may never be committed."""
        return self.generation < 0

    @property
    def is_appended(self) -> bool:
        """The chunk belongs to an open job."""
        return self.result_positions is not None

    @property
    def is_finished(self) -> bool:
        return StateCode.PROCESSING not in self.codes and StateCode.WAITING not in self.codes

    def spec_id_at(self, offset: int) -> int:
        return self.spec_ids[offset] if self.spec_ids else self.spec_id

    def is_withdrawn(self, offset: int) -> bool:
        """Such a task is no longer one of its job's, for users."""
        return offset in self.outdated and self.codes[offset] not in _NOT_WITHDRAWN

    def chunk_counts(self, chunk: int) -> ChunkCounts:
        codes = self.codes
        if self.outdated:
            codes = bytearray(code for at, code in enumerate(codes) if not self.is_withdrawn(at))
        count = codes.count
        return ChunkCounts(
            chunk,
            self.version,
            max(self.generation, 0),
            self.batches,
            count(StateCode.SUCCEEDED),
            count(StateCode.FAILED) + count(StateCode.UNPLACEABLE) + count(StateCode.NODE_LOST),
            count(StateCode.CANCELLED),
            skipped=count(StateCode.SKIPPED),
            waiting=count(StateCode.WAITING),
            first=self.first,
            size=len(self.codes),
            with_killed=self.with_killed,
            with_unmet=self.with_unmet,
            withdrawn=len(self.codes) - len(codes),
            with_shed=self.with_shed,
        )
