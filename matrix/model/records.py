"""What the table holds about jobs. These are stored: add fields at the end, with a default."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from matrix.model.job import CHUNK_TASKS, Distribution, JobSpec
from matrix.model.outcome import Outcome, Output
from matrix.model.resources import Positive

Id = Annotated[int, Meta(ge=0, lt=1 << 31)]
Offset = Annotated[int, Meta(ge=0, le=CHUNK_TASKS)]
State = Literal["waiting", "ready", "running", "succeeded", "failed", "cancelled", "skipped"]

# A task's byte in its chunk's `codes`. From CANCELLED on, no result need go with it.
PENDING, SUCCEEDED, FAILED, CANCELLED, UNPLACEABLE, NODE_LOST, SKIPPED, WAITING = range(8)
UNFINISHED = (PENDING, WAITING)
"""A pending task has a holder. A waiting one has none, and its home decides its fate."""
Gate = Literal["open", "closed", "failed"]
"""What the jobs that a job comes after say about it."""
FinalCode = Annotated[int, Meta(ge=SUCCEEDED, le=NODE_LOST)]

# A task's caution: how likely it is to be what took a node or a launcher down.
TRUSTED, RECOVERED, SUSPECT = range(3)

# In place of a lot's worker. It would not finish in its node's term; it is part of a node's trial;
# any core of any node may run it.
PARKED, SAMPLE, ANYONE = range(-3, 0)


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


class Deal(Struct, frozen=True, array_like=True):
    """How a job's tasks are shared out when they are released."""

    distribution: Distribution
    tasks: Positive
    workers: Annotated[dict[str, Positive], Meta(min_length=1)]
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
    grows_in: int | None = None
    """The epoch in which a client appends chunks to it. `chunks` and its layout stay empty."""
    set_aside: tuple[str, ...] = ()
    """Nodes on which its tasks failed at once, while the like of them succeeded elsewhere."""
    deal: Deal | None = None
    set_aside_hosts: tuple[str, ...] = ()
    """The host of each of `set_aside`. One that is empty or missing was not recorded."""


class Layout(Struct, frozen=True, array_like=True):
    """Each chunk's first index and number of tasks."""

    starts: list[int]
    sizes: list[Offset]
    cores: dict[str, int] = {}
    """Those of each node that took work when the job was committed."""
    hosts: dict[str, str] = {}
    """The host of each of those nodes, if it was recorded."""


class Tally(Struct, frozen=True, array_like=True):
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
    told: int = 0
    """The tasks of the chunks that have sent a tally. In a job that grows, `total` follows it."""

    @property
    def done(self) -> int:
        return self.succeeded + self.failed + self.cancelled + self.skipped

    @property
    def is_finished(self) -> bool:
        return self.done == self.total and not (self.behind or self.is_open)


class Lot(Struct, frozen=True, array_like=True, gc=False):
    """Neighbouring tasks of one chunk with the same history: what queues hold and thieves take."""

    chunk: Id
    start: Offset
    stop: Offset
    generation: int = 0
    attempts: int = 0
    failures: int = 0
    """Attempts that count against --retries."""
    caution: int = TRUSTED
    kind: int = 0
    turn: int = 0
    """That of its first task, which the others follow; 0 in a job without turns."""
    worker: int = ANYONE
    """A worker's tasks run one at a time, and are not stolen."""
    overflows: int = 0
    """Attempts that ran out of memory."""

    def __len__(self) -> int:
        return self.stop - self.start

    def part(self, start: int, stop: int) -> "Lot":
        history = self.generation, self.attempts, self.failures, self.caution
        turn = self.turn and self.turn + start - self.start
        return Lot(self.chunk, start, stop, *history, self.kind, turn, self.worker, self.overflows)

    def tasks(self) -> Iterator["Lot"]:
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


Mark = tuple[int, str, int]
"""Where a task was started: epoch, node and incarnation."""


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
    marks: dict[int, Mark] = {}
    """By offset, for recovered tasks that may be running."""
    suspects: set[int] = set()
    is_lost: bool = False
    """Its inputs were lost with every copy, so no retry can run it."""
    first: int = 0
    kind: int = 0
    has_parents: bool = False
    places: list[int] | None = None
    """In an appended chunk: where each result is, as batch * CHUNK_TASKS + its place in that."""
    has_turns: bool = False

    @property
    def is_finished(self) -> bool:
        return PENDING not in self.codes and WAITING not in self.codes

    def tally(self, chunk: int) -> Tally:
        count = self.codes.count
        return Tally(
            chunk,
            self.version,
            max(self.generation, 0),
            self.batches,
            count(SUCCEEDED),
            count(FAILED) + count(UNPLACEABLE) + count(NODE_LOST),
            count(CANCELLED),
            skipped=count(SKIPPED),
            waiting=count(WAITING),
            first=self.first,
            size=len(self.codes),
        )
