"""What the table holds about jobs. These are stored: add fields at the end, with a default."""

from collections.abc import Iterator
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, field

from matrix.model.job import CHUNK_TASKS, Distribution, JobSpec
from matrix.model.outcome import Outcome, Output
from matrix.model.resources import Positive
from matrix.model.states import Crashes, FinalCode, Gate, NoLane, StateCode

Id = Annotated[int, Meta(ge=0, lt=1 << 31)]
Offset = Annotated[int, Meta(ge=0, le=CHUNK_TASKS)]


class Cancels(Struct, frozen=True, array_like=True):
    """What was cancelled, as the highest generation that each order applies to. It only grows."""

    job: int = -1
    queued: int = -1
    """Tasks that have not started; set by --max-fails."""
    tasks: dict[int, int] = {}
    """By position: chunk * CHUNK_TASKS + offset."""

    def __or__(self, other: "Cancels") -> "Cancels":
        tasks = {p: max(g, self.tasks.get(p, g)) for p, g in other.tasks.items()}
        return Cancels(max(self.job, other.job), max(self.queued, other.queued), self.tasks | tasks)

    def stops(self, chunk: int, offset: int, generation: int) -> bool:
        """Whether the task must end even if it is running."""
        return generation <= max(self.job, self.tasks.get(chunk * CHUNK_TASKS + offset, -1))


class Assignment(Struct, frozen=True, array_like=True):
    """How a job's tasks are shared out when they are released."""

    distribution: Distribution
    tasks: Positive
    lanes: Annotated[dict[str, Positive], Meta(min_length=1)]
    """How many of them each node could run at once, when the job was committed."""


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: Id
    spec: JobSpec
    chunks: Id
    submitted: float
    generation: int = 0
    """Raised by each retry."""
    cancels: Cancels = Cancels()
    superseded: bool = False
    """A resumed job has taken its tasks over."""
    revision: int = 0
    """Raised by each change that chunks must hear of."""
    gate: Gate = "open"
    has_parents: bool = False
    """Some of its tasks may wait for others."""
    open_in_epoch: int | None = field(default=None, name="grows_in")
    """The epoch in which a client appends chunks to it. `chunks` and its layout stay empty."""
    excluded_nodes: tuple[str, ...] = field(default=(), name="set_aside")
    """Nodes on which its tasks failed at once, while the like of them succeeded elsewhere."""
    assignment: Assignment | None = field(default=None, name="deal")
    excluded_hosts: tuple[str, ...] = field(default=(), name="set_aside_hosts")
    """The host of each of `excluded_nodes`. One that is empty or missing was not recorded."""


class Layout(Struct, frozen=True, array_like=True):
    """Each chunk's first index and number of tasks."""

    starts: list[int]
    sizes: list[Offset]
    cores: dict[str, int] = {}
    """Those of each node that took work when the job was committed."""
    hosts: dict[str, str] = {}
    """The host of each of those nodes, if it was recorded."""


class ChunkCounts(Struct, frozen=True, array_like=True):
    """A chunk's counts. They are cumulative, so the highest version says everything."""

    chunk: Id
    version: int = 0
    generation: int = 0
    batches: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    stamp: int = 0
    """The version of the job's summary that first included this tally."""
    skipped: int = 0
    waiting: int = 0
    first: int = 0
    """The index of its first task."""
    size: int = 0


class Summary(Struct, frozen=True, array_like=True):
    total: int
    version: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    behind: int = 0
    """Chunks that have yet to answer the latest retry."""
    skipped: int = 0
    waiting: int = 0
    is_open: bool = False
    """More chunks may be appended."""
    counted: int = 0
    """The tasks of the chunks that have sent a tally. In an open job, `total` follows it."""

    @property
    def done(self) -> int:
        return self.succeeded + self.failed + self.cancelled + self.skipped

    @property
    def is_finished(self) -> bool:
        return self.done == self.total and not (self.behind or self.is_open)


class TaskRange(Struct, frozen=True, array_like=True, gc=False):
    """Neighbouring tasks of one chunk with the same history: what queues hold and thieves take."""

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
    """That of its first task, which the others follow; 0 in a job without turns."""
    lane: int = NoLane.ANY_SLOT
    """A worker's tasks run one at a time, and are not stolen."""
    overflows: int = 0
    """Attempts that ran out of memory."""

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def has_lane(self) -> bool:
        return self.lane >= 0

    def part(self, start: int, stop: int) -> "TaskRange":
        history = self.generation, self.attempts, self.failures, self.crashes
        start_order = self.start_order and self.start_order + start - self.start
        return TaskRange(
            self.chunk, start, stop, *history, self.spec_id, start_order, self.lane, self.overflows
        )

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
    more_output: tuple[tuple[Output, Output], ...] = ()
    """Standard output and error of the pieces after the first."""
    origin: tuple[int, int] | None = None
    """The job and index under which it ran, if a resumed job inherited it."""
    steals: int = 0
    """Its holder's, for this job, since the holder's previous result; as is the next."""
    backoffs: int = 0
    widths: tuple[int, ...] = ()
    """The cores on each of `nodes`, if there are several."""
    hosts: tuple[str, ...] = ()
    """The host of each of `nodes`, or none if they were not recorded.

    Node names start again in each epoch, so no view can tell a result's hosts later.
    """


class StartedOn(NamedTuple):
    """The daemon that started a task."""

    epoch: int
    node: str
    incarnation: int


class ChunkState(Struct, array_like=True):
    codes: bytearray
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
    is_lost: bool = False
    """Its inputs were lost with every copy, so no retry can run it."""
    first: int = 0
    spec_id: int = 0
    has_parents: bool = False
    places: list[int] | None = None
    """In an appended chunk: where each result is, as batch * CHUNK_TASKS + its place in that."""
    has_start_order: bool = False

    @property
    def is_finished(self) -> bool:
        return StateCode.PENDING not in self.codes and StateCode.WAITING not in self.codes

    def chunk_counts(self, chunk: int) -> ChunkCounts:
        count = self.codes.count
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
        )
