"""What nodes say to each other. Unless it is marked lasting, a new view voids it."""

from typing import ClassVar, Literal

from msgspec import Struct

from matrix.model.job import Chunk, JobSpec
from matrix.model.launcher_messages import Attempt
from matrix.model.outcome import Outcome
from matrix.model.records import Cancels, Id, TaskRange
from matrix.model.resources import Amount, Count, Demand


class PeerMessage(Struct, frozen=True, array_like=True):
    delivery: ClassVar[Literal["hint", "view", "lasting"]] = "view"


class Grant(PeerMessage, frozen=True, tag="Grant"):
    """The receiver now holds these tasks, and the sender does not."""

    ranges: dict[Id, list[TaskRange]]
    is_stolen: bool = False
    inputs: Chunk | None = None
    """Those of the one chunk that all the ranges are from, to save a round trip."""


class HeldTasks(PeerMessage, frozen=True, tag="Holdings"):
    """What the sender held, of the receiver's partitions, when it installed this view."""

    ranges: dict[Id, list[TaskRange]]


class HeldTasksSent(PeerMessage, frozen=True, tag="Reported"):
    """To the collector: the sender has sent its holdings to these nodes, and has no others."""

    homes: tuple[str, ...]


class ExpectHeldTasks(PeerMessage, frozen=True, tag="Expect"):
    """From the collector: every member has reported, and these did so to the receiver."""

    reporters: list[str]


class Cancelled(PeerMessage, frozen=True, tag="Cancelled"):
    job: Id
    cancels: Cancels


class Retried(PeerMessage, frozen=True, tag="Retried"):
    """The job's failures so far no longer count against --max-fails."""

    job: Id


class Halt(PeerMessage, frozen=True, tag="Halt"):
    """The cluster is stopping."""

    delivery = "lasting"


class Halted(PeerMessage, frozen=True, tag="Halted"):
    """To the collector: the sender has nothing left to record. From it: no node has."""

    delivery = "lasting"
    for_all: bool = False


# Dependencies.


class WatchChunk(PeerMessage, frozen=True, tag="Watch"):
    """Send me this chunk's codes, now and after each change; or no longer."""

    job: Id
    chunk: Id
    is_wanted: bool = True


class ChunkCodes(PeerMessage, frozen=True, tag="Codes"):
    job: Id
    chunk: Id
    generation: int
    codes: bytes | None
    """None if there is no such chunk."""


# Work stealing.


class StealRequest(Struct, frozen=True, array_like=True):
    floor: tuple[int, int] | None
    """If set, the thief has enough work of this rank, and wants only what goes before it."""
    spare: Amount
    queued: dict[int, Count]
    """How many tasks of each group it has waiting."""
    unwanted: tuple[int, ...]
    """Groups of which it wants no more."""


class Probe(PeerMessage, frozen=True, tag="Probe"):
    delivery = "hint"
    request: StealRequest


class Load(PeerMessage, frozen=True, tag="Load"):
    """What a Steal would get: the answer to a Probe, or a wake-up call."""

    delivery = "hint"
    priority: int
    tasks: int
    free_cores: int


class Steal(PeerMessage, frozen=True, tag="Steal"):
    request: StealRequest


class IdleNotice(PeerMessage, frozen=True, tag="Vacancy"):
    """To the board: the sender has this to spare, until it says otherwise or gets a StealHint."""

    spare: Amount


class WorkNotice(PeerMessage, frozen=True, tag="Advert"):
    """To the board: the sender has tasks to spare."""

    delivery = "hint"
    demand: Demand
    priority: int
    tasks: Count


class StealHint(PeerMessage, frozen=True, tag="Referral"):
    """This node has tasks that the receiver can run."""

    victim: str
    priority: int
    tasks: Count


# Permits, for jobs with a limit on running tasks.


class PermitRequest(PeerMessage, frozen=True, tag="Borrow"):
    job: Id
    limit: int
    wanted: int
    usable: int
    """Of those, the ones that are in use or have room to start now."""
    change: int
    """Negative when repaying; positive for permits in use since an earlier view."""


class PermitGrant(PeerMessage, frozen=True, tag="Lend"):
    job: Id
    limit: int
    permits: Count


class PermitRecall(PeerMessage, frozen=True, tag="Recall"):
    """Repay what you cannot use now."""

    job: Id


# Resource stealing. A gang is named by its holder and a number.

Precedence = tuple[int, int, int]
"""Lower goes first: minus the priority, the job, the task's position."""


class GangMessage(PeerMessage, frozen=True):
    delivery = "lasting"
    gang: int


class Reserve(GangMessage, frozen=True, tag="Reserve"):
    round: int
    precedence: Precedence
    group: int
    demand: Demand


class Offer(GangMessage, frozen=True, tag="Offer"):
    round: int
    ranks: Count
    """Reserved until a StartPiece or an Unreserve."""
    attainable: Count
    """The ranks that a claim would get in the end."""
    wait_s: float
    """When running tasks' timeouts free those at the latest; 0 if that is unknown."""
    free_cores: int
    port: int


class Unreserve(GangMessage, frozen=True, tag="Unreserve"):
    claim: Count = 0
    """Keep room for this many ranks as it comes free."""
    horizon_s: float = 0.0
    """The gang may not be complete for this long, so shorter tasks may use that room."""


class ClaimReady(GangMessage, frozen=True, tag="Vacant"):
    """The claimed room is there."""


class StartPiece(GangMessage, frozen=True, tag="Start"):
    attempt: Attempt
    spec: JobSpec | None
    """Only with the gang's first attempt."""


class AbortPiece(GangMessage, frozen=True, tag="Abort"):
    pass


class Relay(GangMessage, frozen=True, tag="Relay"):
    """Bytes between two pieces' launchers. They go through the holder, and so follow its
    StartPiece.
    """

    source: Count
    target: Count
    data: bytes
    to_holder: bool


class PieceEnded(GangMessage, frozen=True, tag="PieceEnded"):
    piece: Count
    ending: Literal["finished", "interrupted", "lost"]
    outcome: Outcome | None
    pressure: Literal["none", "wanted", "outranked"]
    """Whether other work waits for these cores."""


class PieceStarted(GangMessage, frozen=True, tag="PieceStarted"):
    started: float


ToHolder = Offer | ClaimReady | PieceStarted | PieceEnded
ToHost = Reserve | Unreserve | StartPiece | AbortPiece
Stealing = Probe | Load | Steal | IdleNotice | WorkNotice | StealHint
AnyPeerMessage = (
    Grant
    | HeldTasks
    | HeldTasksSent
    | ExpectHeldTasks
    | Cancelled
    | WatchChunk
    | ChunkCodes
    | Halt
    | Halted
    | Stealing
    | PermitRequest
    | PermitGrant
    | PermitRecall
    | Retried
    | Relay
    | ToHolder
    | ToHost
)
