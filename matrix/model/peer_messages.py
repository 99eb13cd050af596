"""What nodes say to each other. Unless it is marked lasting, a new view voids it."""

from typing import ClassVar, Literal

from msgspec import Struct

from matrix.model.job import Chunk, JobSpec
from matrix.model.launcher_messages import Attempt
from matrix.model.outcome import Outcome
from matrix.model.records import Cancels, Id, Lot
from matrix.model.resources import Amount, Count, Demand


class Parcel(Struct, frozen=True, array_like=True):
    delivery: ClassVar[Literal["hint", "view", "lasting"]] = "view"


class Grant(Parcel, frozen=True, tag="Grant"):
    """The receiver now holds these tasks, and the sender does not."""

    lots: dict[Id, list[Lot]]
    is_loot: bool = False
    inputs: Chunk | None = None
    """Those of the one chunk that all the lots are from, to save a round trip."""


class Holdings(Parcel, frozen=True, tag="Holdings"):
    """What the sender held, of the receiver's partitions, when it installed this view."""

    lots: dict[Id, list[Lot]]


class Reported(Parcel, frozen=True, tag="Reported"):
    """To the collector: the sender has sent its holdings to these nodes, and has no others."""

    homes: tuple[str, ...]


class Expect(Parcel, frozen=True, tag="Expect"):
    """From the collector: every member has reported, and these did so to the receiver."""

    reporters: list[str]


class Cancelled(Parcel, frozen=True, tag="Cancelled"):
    job: Id
    cancels: Cancels


class Retried(Parcel, frozen=True, tag="Retried"):
    """The job's failures so far no longer count against --max-fails."""

    job: Id


class Halt(Parcel, frozen=True, tag="Halt"):
    """The cluster is stopping."""

    delivery = "lasting"


class Halted(Parcel, frozen=True, tag="Halted"):
    """To the collector: the sender has nothing left to record. From it: no node has."""

    delivery = "lasting"
    for_all: bool = False


# Dependencies.


class Watch(Parcel, frozen=True, tag="Watch"):
    """Send me this chunk's codes, now and after each change; or no longer."""

    job: Id
    chunk: Id
    is_wanted: bool = True


class Codes(Parcel, frozen=True, tag="Codes"):
    job: Id
    chunk: Id
    generation: int
    codes: bytes | None
    """None if there is no such chunk."""


# Work stealing.


class Appetite(Struct, frozen=True, array_like=True):
    floor: tuple[int, int] | None
    """If set, the thief has enough work of this rank, and wants only what goes before it."""
    spare: Amount
    queued: dict[int, Count]
    """How many tasks of each group it has waiting."""
    sated: tuple[int, ...]
    """Groups of which it wants no more."""


class Probe(Parcel, frozen=True, tag="Probe"):
    delivery = "hint"
    appetite: Appetite


class Load(Parcel, frozen=True, tag="Load"):
    """What a Steal would get: the answer to a Probe, or a wake-up call."""

    delivery = "hint"
    priority: int
    tasks: int
    free_cores: int


class Steal(Parcel, frozen=True, tag="Steal"):
    appetite: Appetite


class Vacancy(Parcel, frozen=True, tag="Vacancy"):
    """To the board: the sender has this to spare, until it says otherwise or gets a Referral."""

    spare: Amount


class Advert(Parcel, frozen=True, tag="Advert"):
    """To the board: the sender has tasks to spare."""

    delivery = "hint"
    demand: Demand
    priority: int
    tasks: Count


class Referral(Parcel, frozen=True, tag="Referral"):
    """This node has tasks that the receiver can run."""

    victim: str
    priority: int
    tasks: Count


# Permits, for jobs with a limit on running tasks.


class Borrow(Parcel, frozen=True, tag="Borrow"):
    job: Id
    limit: int
    wanted: int
    usable: int
    """Of those, the ones that are in use or have room to start now."""
    change: int
    """Negative when repaying; positive for permits in use since an earlier view."""


class Lend(Parcel, frozen=True, tag="Lend"):
    job: Id
    limit: int
    permits: Count


class Recall(Parcel, frozen=True, tag="Recall"):
    """Repay what you cannot use now."""

    job: Id


# Resource stealing. A gang is named by its holder and a number.

Rank = tuple[int, int, int]
"""Lower goes first: minus the priority, the job, the task's position."""


class GangParcel(Parcel, frozen=True):
    delivery = "lasting"
    gang: int


class Reserve(GangParcel, frozen=True, tag="Reserve"):
    round: int
    rank: Rank
    group: int
    demand: Demand


class Offer(GangParcel, frozen=True, tag="Offer"):
    round: int
    ranks: Count
    """Reserved until a Start or an Unreserve."""
    attainable: Count
    """The ranks that a claim would get in the end."""
    wait_s: float
    """When running tasks' timeouts free those at the latest; 0 if that is unknown."""
    free_cores: int
    port: int


class Unreserve(GangParcel, frozen=True, tag="Unreserve"):
    claim: Count = 0
    """Keep room for this many ranks as it comes free."""
    horizon_s: float = 0.0
    """The gang may not be complete for this long, so shorter tasks may use that room."""


class Vacant(GangParcel, frozen=True, tag="Vacant"):
    """The claimed room is there."""


class Start(GangParcel, frozen=True, tag="Start"):
    attempt: Attempt
    spec: JobSpec | None
    """Only with the gang's first attempt."""


class Abort(GangParcel, frozen=True, tag="Abort"):
    pass


class Relay(GangParcel, frozen=True, tag="Relay"):
    """Bytes between two pieces' launchers. They go through the holder, and so follow its Start."""

    source: Count
    target: Count
    data: bytes
    to_holder: bool


class PieceEnded(GangParcel, frozen=True, tag="PieceEnded"):
    piece: Count
    ending: Literal["finished", "interrupted", "lost"]
    outcome: Outcome | None
    pressure: Literal["none", "wanted", "outranked"]
    """Whether other work waits for these cores."""


class PieceStarted(GangParcel, frozen=True, tag="PieceStarted"):
    started: float


ToHolder = Offer | Vacant | PieceStarted | PieceEnded
ToHost = Reserve | Unreserve | Start | Abort
Stealing = Probe | Load | Steal | Vacancy | Advert | Referral
AnyParcel = (
    Grant
    | Holdings
    | Reported
    | Expect
    | Cancelled
    | Watch
    | Codes
    | Halt
    | Halted
    | Stealing
    | Borrow
    | Lend
    | Recall
    | Retried
    | Relay
    | ToHolder
    | ToHost
)
