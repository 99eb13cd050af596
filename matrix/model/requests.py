"""Requests to a partition's home, each with the type of its answer."""

from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from msgspec import Meta, Struct

from matrix.model.job import CHUNK_TASKS, Adopted, Chunk, JobSpec, Limits, SpecId
from matrix.model.overrides import Bitmaps, Change, Overrides, RetryScope
from matrix.model.policies import BatchAnswer, BatchCall, Policy
from matrix.model.records import (
    Assignment,
    Cancels,
    ChunkCounts,
    Eligibility,
    Id,
    Job,
    Layout,
    Offset,
    Outline,
    Result,
    StartedOn,
    Summary,
    TaskRange,
)
from matrix.model.states import AfterState, FinalCode

SERVICE = 2
"""The number under which zht hosts homes."""
CATALOGUE = 0
"""The partition that assigns job ids, knows which clients are present, and has the policies."""
RESULTS_PER_REQUEST = 256
PRESENCE_S = 1.0
"""How often a client says that it is present."""
ABSENT_S = 4.0
"""A client that has been silent for this long counts as gone."""

A = TypeVar("A")
Position = Annotated[int, Meta(ge=0, lt=CHUNK_TASKS << 31)]


def home_of(job: int, chunk: int, partitions: int) -> int:
    """A chunk's partition. A job's own record lives with its chunk 0."""
    return (job + chunk) % partitions


class Request(Struct, Generic[A], frozen=True, array_like=True):
    answer: ClassVar[Any] = None
    once: ClassVar[bool] = False
    """Handling the request twice would do harm, so zht must deduplicate it."""


# To any partition.


class Get(Request[bytes | None], frozen=True, tag="Get"):
    answer = bytes | None
    key: bytes


class GetMany(Request[list[bytes | None]], frozen=True, tag="GetMany"):
    """The answer ends early if it would be larger than a page. Not in format 1."""

    answer = list[bytes | None]
    keys: list[bytes]


class Page(Struct, frozen=True, array_like=True):
    items: list[tuple[bytes, bytes]]
    next: bytes | None


class Scan(Request[Page], frozen=True, tag="Scan"):
    answer = Page
    prefix: bytes
    start: bytes = b""


class Erase(Request[None], frozen=True, tag="Erase"):
    job: Id
    only_blobs: bool = False


class PutBlob(Request[None], frozen=True, tag="PutBlob"):
    """Store one segment of a blob, which Get reads back. With None, remove the segment."""

    once = True
    job: Id
    name: bytes
    data: bytes | None


# To the catalogue.


class NewJob(Request[int], frozen=True, tag="NewJob"):
    answer = int
    once = True
    name: str | None
    is_open: bool = False
    is_durable: bool = False
    """A name has one such job, so the answer may be an id that was given out before."""
    outline: Outline | None = None
    """In place of PutOutlines, if it is known by now. Not in format 1."""


class PutOutlines(Request[None], frozen=True, tag="PutOutlines"):
    """Store outlines by job, except those of jobs that have been forgotten. Not in format 1."""

    outlines: dict[Id, Outline]


class SetSettled(Request[None], frozen=True, tag="SetSettled"):
    """From a job's home: all the job's tasks have succeeded, or some of those have been lost."""

    job: Id
    is_settled: bool = True


class ClientPresent(Request[bool], frozen=True, tag="Attend"):
    """The client is present, and follows its own job `owns`.

    False: the cluster is stopping, or the client's pilot is leaving.
    """

    answer = bool
    owns: Id | None = None
    pilot: str | None = None
    """The pilot of the client's own allocation, or the one that it is about to start."""
    only_watches: bool = False
    """It can do without the cluster, so idle allocations need not stay for it."""


class ClientLeaves(Request[bool | Literal["pilot"]], frozen=True, tag="Leave"):
    """The answer is True if the cluster stops now, and "pilot" if only the client's pilot goes."""

    answer = bool | Literal["pilot"]
    pilot: str | None = None


class PutHistory(Request[None], frozen=True, tag="Remember"):
    """Store, or with None remove, an entry of history, which Scan reads back."""

    once = True
    name: bytes
    entry: bytes | None


class GetFollowedJobs(Request[list[int]], frozen=True, tag="Owned"):
    answer = list[int]


class AddPolicy(Request[None], frozen=True, tag="AddPolicy"):
    once = True
    policy: Policy


class SetPolicy(Request[None], frozen=True, tag="SetPolicy"):
    """A policy is removed only when it is paused, and has no pending job."""

    once = True
    name: str
    change: Literal["pause", "resume", "remove"]


class Assigned(Struct, frozen=True, array_like=True):
    call: BatchCall | None
    now: float
    """The cluster's time."""
    is_settled: bool
    """The policies have done what they can for the work that there was at the agent's `since`."""
    has_work: bool
    """Some job that the agent's pilot may run is unfinished, or that is not known yet."""
    troubles: list[str]


class NextCall(Request[Assigned], frozen=True, tag="NextCall"):
    """From an agent: how its last call on the batch system went, and is there another?"""

    answer = Assigned
    done: tuple[int, BatchAnswer] | None = None
    pilot: str | None = None
    is_on_node: bool = False
    """The agent runs in an allocation, from where some sites take no submissions."""
    since: float | None = None
    """Set by a command that waits until the policies are settled: a `now` that it was told.

    Until it has been told one, infinity.
    """
    submitted: str | None = None
    """The job that `done` was to submit, for a new primary that does not know the call."""


# To a job's home.


class Commit(Request[None], frozen=True, tag="Commit"):
    """Store the job's record, which makes the job exist and releases its chunks."""

    once = True
    job: Job
    layout: Layout
    only_chunk: Chunk | None = None
    """It has the same home as the record, so it needs no PutChunks. Not in format 1."""


class Attach(Request[Job], frozen=True, tag="Attach"):
    """Commit a durable job, or open it again. Refused unless its run follows the latest."""

    answer = Job
    once = True
    job: Job


class AddSpec(Request[int], frozen=True, tag="AddSpec"):
    """The id of an open job's spec, which is stored if it is new. Not in format 1."""

    answer = int
    job: Id
    spec: JobSpec


class Reserved(Struct, frozen=True, array_like=True):
    first: int
    earlier: list[int]


class ReserveChunks(Request[Reserved], frozen=True, tag="ReserveChunks"):
    """From a task: the first of CHILD_CHUNKS numbers, for the chunks of its children."""

    answer = Reserved
    once = True
    job: Id
    parent: Position
    family: Annotated[bytes, Meta(max_length=64)]
    """Equal for the tasks that repeat one call."""
    adopts: bool
    """The task takes over its family's earlier blocks of numbers, and is told the first of each."""


class AddInnerJob(Request[None], frozen=True, tag="AddInnerJob"):
    """A task has opened an executor, whose job is to be cancelled if the task cannot close it."""

    job: Id
    parent: Position | None
    """None unless the task is a call."""
    inner: Id


class CancelIfOpen(Request[None], frozen=True, tag="CancelIfOpen"):
    job: Id


class PutSpecs(Request[None], frozen=True, tag="PutKinds"):
    """Store specs by id. This must be answered before any chunk that uses them is released."""

    job: Id
    specs: dict[Id, JobSpec]


class SpecAndCancels(Struct, frozen=True, array_like=True):
    spec: JobSpec
    cancels: Cancels
    eligibility: Eligibility = Eligibility()
    overrides: Overrides = Overrides()


class GetSpec(Request[SpecAndCancels | None], frozen=True, tag="Describe"):
    answer = SpecAndCancels | None
    job: Id
    spec_id: Id


class Close(Request[None], frozen=True, tag="Close"):
    """End an open job. Every Append has been answered, and they came to `total` tasks."""

    job: Id
    total: int
    run: int = 0
    """Of a durable job. An earlier run cannot close it."""


class PollSummary(Request[Summary | None], frozen=True, tag="Await"):
    """A long poll for the job's summary. None: there is no such job.

    It is answered once the summary is newer than `version`, or after about a second.
    """

    answer = Summary | None
    job: Id
    version: int = -1


class Cancel(Request[None], frozen=True, tag="Cancel"):
    once = True
    job: Id
    position: int | None = None
    """The one task to cancel, as chunk * CHUNK_TASKS + offset. None cancels the whole job."""
    supersede: bool = False
    only_queued: bool = False
    """Let running tasks finish."""
    more: list[int] = []
    """Further tasks to cancel, with `position`. Format 1 has neither this nor the next."""
    spared: frozenset[int] = frozenset()
    """As in `Cancels`."""


class Retry(Request[None], frozen=True, tag="Retry"):
    """Format 1 has only `job`."""

    once = True
    job: Id
    only: Bitmaps | None = None
    failures_left: int = 0
    """These two are as in `RetryScope`."""
    limits: Limits = Limits()
    spec_ids: list[SpecId] = []
    """Those of the tasks that are to have `limits`, as the chunks' states have them."""


class Override(Request[None], frozen=True, tag="Override"):
    once = True
    job: Id
    change: Change


class PollOverrides(Request[bool], frozen=True, tag="PollOverrides"):
    """A long poll: does every node go by the job's overrides? False after about a second."""

    answer = bool
    job: Id


class CloseWindow(Request[None], frozen=True, tag="CloseWindow"):
    """Hold a `--fill` job whose window is over, unless that has been done."""

    job: Id


class Widen(Request[None], frozen=True, tag="Widen"):
    """Add this to the job's eligibility."""

    job: Id
    eligibility: Eligibility


class Forget(Request[None], frozen=True, tag="Forget"):
    job: Id


class ExcludeNode(Request[None], frozen=True, tag="SetAside"):
    job: Id
    node: str
    host: str = ""


class PutCounts(Request[None], frozen=True, tag="Tallies"):
    job: Id
    counts: list[ChunkCounts]


# To a chunk's home.


class PutChunks(Request[None], frozen=True, tag="PutChunks"):
    """Store chunks by number. They are inert until the job is committed."""

    job: Id
    chunks: dict[Id, Chunk]


class Release(Request[None], frozen=True, tag="Release"):
    """Run the job's chunks in this partition; in a later generation, whatever did not succeed."""

    job: Id
    revision: int = 0
    generation: int = 0
    entry: str | None = None
    after_state: AfterState = "open"
    cancels: Cancels = Cancels()
    assignment: Assignment | None = None
    adopted: dict[int, Adopted] = {}
    retry_scope: RetryScope = RetryScope()
    """These two are as in `Job`, for the chunks in this partition."""
    run: int = 0
    """The latest of a durable job."""


class Append(Request[None], frozen=True, tag="Append"):
    """Store a chunk of an open job, and release it."""

    job: Id
    number: Id
    chunk: Chunk
    run: int | None = None
    """From the script of a durable job. It is refused once a later run's Release has come."""


class MarkOutdated(Request[None], frozen=True, tag="MarkOutdated"):
    """Change `ChunkState.outdated`."""

    once = True
    job: Id
    chunk: Id
    add: list[Offset]
    remove: list[Offset]


class NewResults(Struct, frozen=True, array_like=True):
    version: int
    batches: list[bytes]
    """Each batch is an encoded list of results."""
    codes: bytes | None
    """None if more batches follow, or the chunk is not there."""


class PollResults(Request[NewResults], frozen=True, tag="Collect"):
    """A long poll for a chunk's codes, and its results from `first_batch` on.

    It is answered once the chunk is newer than `version`, or after about a second.
    """

    answer = NewResults
    job: Id
    chunk: Id
    version: int
    first_batch: Id


class PeekResult(Request[bytes | None], frozen=True, tag="Glimpse"):
    """A long poll for a chunk's first batch of results, answered before that is committed.

    The answer is None if there is no result after about a second.
    """

    answer = bytes | None
    job: Id
    chunk: Id


class GetResults(Request[list[Result | None]], frozen=True, tag="Fetch"):
    """The latest results of some tasks of a chunk."""

    answer = list[Result | None]
    job: Id
    chunk: Id
    offsets: Annotated[list[Offset], Meta(max_length=RESULTS_PER_REQUEST)]


class CancelWaiting(Request[int | None], frozen=True, tag="Dismiss"):
    """Cancel a task if it is waiting. The answer is its code, or None if there is no such task."""

    answer = int | None
    job: Id
    chunk: Id
    offset: Offset


class RecordStart(Request[None], frozen=True, tag="Starting"):
    """Note where recovered tasks are about to start, in case that node is lost too."""

    once = True
    job: Id
    task_range: TaskRange
    started_on: StartedOn


class RecordResults(Request[None], frozen=True, tag="Record"):
    job: Id
    chunk: Id
    results: list[Result]
    closed: list[tuple[TaskRange, FinalCode]] = []
    """Tasks that ended without an attempt to show for it."""
    unfinished: list[Result] = []
    """Attempts that printed something, and after which their tasks were queued again."""

    @property
    def is_of_first_task(self) -> bool:
        """Whether it reports only the task at offset 0, as after a speculative start."""
        stops = [result.offset + 1 for result in self.results]
        return stops + [task_range.stop for task_range, _ in self.closed] == [1]


CatalogueRequest = (
    NewJob
    | PutOutlines
    | SetSettled
    | ClientPresent
    | ClientLeaves
    | GetFollowedJobs
    | PutHistory
    | AddPolicy
    | SetPolicy
    | NextCall
)
JobRequest = (
    Commit
    | Attach
    | AddSpec
    | ReserveChunks
    | AddInnerJob
    | CancelIfOpen
    | PutSpecs
    | GetSpec
    | Close
    | PollSummary
    | Cancel
    | Retry
    | Override
    | PollOverrides
    | CloseWindow
    | Widen
    | Forget
    | ExcludeNode
    | PutCounts
)
ChunkRequest = (
    PutChunks
    | Release
    | Append
    | MarkOutdated
    | PollResults
    | PeekResult
    | GetResults
    | CancelWaiting
    | RecordStart
    | RecordResults
)
HomeRequest = Get | GetMany | Scan | Erase | PutBlob | CatalogueRequest | JobRequest | ChunkRequest
