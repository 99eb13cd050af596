"""Requests to a partition's home, and to a node itself, each with the type of its answer."""

from typing import Any, ClassVar, Generic, TypeVar

from msgspec import Struct

from matrix.model.job import Chunk
from matrix.model.records import (
    FinalCode,
    Id,
    Job,
    Layout,
    Lot,
    Mark,
    Result,
    Summary,
    Tally,
)

SERVICE = 2
"""The number under which zht hosts homes."""
CATALOGUE = 0
"""The partition that assigns job ids and knows which clients are present."""

A = TypeVar("A")


def home_of(job: int, chunk: int, partitions: int) -> int:
    """A chunk's partition. A job's own record lives with its chunk 0."""
    return (job + chunk) % partitions


class Request(Struct, Generic[A], frozen=True, array_like=True, tag=True):
    answer: ClassVar[Any] = None
    once: ClassVar[bool] = False
    """Repeating it would do harm, so zht must deduplicate it."""


# To any partition.


class Get(Request[bytes | None], frozen=True):
    answer = bytes | None
    key: bytes


class Page(Struct, frozen=True, array_like=True):
    items: list[tuple[bytes, bytes]]
    next: bytes | None


class Scan(Request[Page], frozen=True):
    answer = Page
    prefix: bytes
    start: bytes = b""


class Erase(Request[None], frozen=True):
    job: Id


# To the catalogue.


class NewJob(Request[int], frozen=True):
    answer = int
    once = True
    name: str | None


class Attend(Request[bool], frozen=True):
    """A client is present, and perhaps follows a job of its own. False: the cluster is stopping."""

    answer = bool
    owns: Id | None = None


class Leave(Request[bool], frozen=True):
    """True if the cluster stops now."""

    answer = bool


class Owned(Request[list[int]], frozen=True):
    answer = list[int]


# To a job's home.


class Commit(Request[None], frozen=True):
    once = True
    job: Job
    layout: Layout


class Await(Request[Summary | None], frozen=True):
    """The summary once it is newer than `version`, or after about a second. None: no such job."""

    answer = Summary | None
    job: Id
    version: int = -1


class Cancel(Request[None], frozen=True):
    once = True
    job: Id
    position: int | None = None
    supersede: bool = False


class Retry(Request[None], frozen=True):
    once = True
    job: Id


class Forget(Request[None], frozen=True):
    job: Id


class Tallies(Request[None], frozen=True):
    job: Id
    tallies: list[Tally]


# To a chunk's home.


class PutChunks(Request[None], frozen=True):
    job: Id
    chunks: dict[Id, Chunk]


class Release(Request[None], frozen=True):
    """Run the job's chunks in this partition; in a later generation, whatever did not succeed."""

    job: Id
    generation: int
    entry: str | None


class Starting(Request[None], frozen=True):
    once = True
    job: Id
    lot: Lot
    mark: Mark


class Record(Request[None], frozen=True):
    job: Id
    chunk: Id
    results: list[Result]
    closed: list[tuple[Lot, FinalCode]] = []
    """Tasks that ended without an attempt to show for it."""


JobRequest = Commit | Await | Cancel | Retry | Forget | Tallies
ChunkRequest = PutChunks | Release | Starting | Record
HomeRequest = Get | Scan | Erase | NewJob | Attend | Leave | Owned | JobRequest | ChunkRequest


# To a node.


class Running(Struct, frozen=True, array_like=True):
    job: int
    chunk: int
    offset: int
    attempt: int
    started: float
    nodes: tuple[str, ...]
    cpus: int


class Queued(Struct, frozen=True, array_like=True):
    job: int
    lots: list[Lot]
    reason: str
    """What they are waiting for, in words."""


class Counters(Struct):
    parcels: int = 0
    steals: int = 0
    backoffs: int = 0


class NodeStatus(Struct, frozen=True):
    has_lease: bool
    running: list[Running]
    queued: list[Queued]
    counters: Counters


class Inspect(Request[NodeStatus], frozen=True):
    answer = NodeStatus
    queue_of: Id | None = None


class Stop(Request[None], frozen=True):
    pass


class Drain(Request[None], frozen=True):
    pass


class Compact(Request[None], frozen=True):
    pass


NodeRequest = Inspect | Stop | Drain | Compact
