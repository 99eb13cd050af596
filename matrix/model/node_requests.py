"""Requests to a node itself, each with the type of its answer."""

from typing import Literal

from msgspec import Struct, field

from matrix.model.live_output import Excerpt, OutputQuery
from matrix.model.outcome import Stamps
from matrix.model.paths import FileQuery
from matrix.model.records import Id, Offset, TaskRange
from matrix.model.requests import Request


class Running(Struct, frozen=True, array_like=True):
    job: int
    chunk: int
    offset: int
    attempt: int
    started: float
    nodes: tuple[str, ...]
    cpus: int
    hosts: tuple[str, ...] = ()
    inputs: Stamps | None = None


class Queued(Struct, frozen=True, array_like=True):
    job: int
    ranges: list[TaskRange]
    reason: str
    """What the tasks are waiting for, in words."""
    is_out_of_time: bool = False
    """The next task would not finish before the end of any node that may run it."""


class Counters(Struct):
    messages: int = field(default=0, name="parcels")
    steals: int = 0
    backoffs: int = 0
    stolen: int = 0
    """How many tasks the node's steals brought."""
    finished: int = 0
    """How many tasks the node gave a result, good or bad."""
    moved_bytes: int = 0
    """The size of the value files that it has read, and had neither written nor read before."""


class NodeStatus(Struct, frozen=True):
    has_lease: bool
    running: list[Running]
    queued: list[Queued]
    counters: Counters
    free_cores: int = 0
    # The lengths of the node's three queues.
    waiting: int = 0
    ready: int = 0
    complete: int = 0
    time: float | None = None
    """The cluster's Unix time at the answer. The first release does not tell it."""


class GetStatus(Request[NodeStatus], frozen=True, tag="Inspect"):
    answer = NodeStatus
    queue_of: Id | None = None


class CancelQueued(
    Request[Literal["withdrawn", "running", "unknown"]], frozen=True, tag="Withdraw"
):
    """Cancel a task if it is in this node's queue."""

    answer = Literal["withdrawn", "running", "unknown"]
    job: Id
    chunk: Id
    offset: Offset


Unanswered = Literal["busy", "unknown"]
"""The launchers have the question; or they have not, and the client must put it again."""
Stamped = list[int] | Unanswered
Quoted = list[Excerpt] | Unanswered


class StampFiles(Request[Stamped], frozen=True, tag="StampFiles"):
    """Ask with the queries, and then without them until the answer is a stamp for each.

    The batches of one `check`, which is a random number, may share the listings of directories.
    """

    answer = Stamped
    check: int
    batch: int
    queries: list[FileQuery] | None = None


class ReadOutput(Request[Quoted], frozen=True, tag="ReadOutput"):
    """It is asked as `StampFiles` is. `client` is a random number."""

    answer = Quoted
    client: int
    number: int
    query: OutputQuery | None = None


class EndWorkers(Request[list[None] | Unanswered], frozen=True, tag="EndWorkers"):
    """Have a finished job's workers exit in order. Ask until the answer is an empty list."""

    answer = list[None] | Unanswered
    job: Id


class Stop(Request[None], frozen=True, tag="Stop"):
    pass


class Drain(Request[None], frozen=True, tag="Drain"):
    pass


class Leave(Request[None], frozen=True, tag="LeaveNow"):
    """As SIGTERM to the daemon: its allocation is ending."""


class Compact(Request[None], frozen=True, tag="Compact"):
    pass


NodeRequest = (
    GetStatus | CancelQueued | StampFiles | ReadOutput | Stop | Drain | Leave | Compact | EndWorkers
)
