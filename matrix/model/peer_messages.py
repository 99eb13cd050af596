"""What nodes say to each other. Tags and the order of fields are fixed by the released wire."""

from typing import ClassVar, Literal, NamedTuple

from msgspec import Struct

from matrix.model.job import Chunk, JobSpec
from matrix.model.launcher_messages import Attempt
from matrix.model.outcome import Outcome, Stamps
from matrix.model.overrides import Overrides
from matrix.model.policies import Prospect
from matrix.model.records import Cancels, Eligibility, Id, TaskRange
from matrix.model.requests import SpecAndCancels
from matrix.model.resources import Amount, Count, Demand
from matrix.model.task_classes import TaskClass
from matrix.model.values import ValueFile


class PeerMessage(Struct, frozen=True, array_like=True):
    delivery: ClassVar[Literal["hint", "view", "lasting"]] = "view"
    """A hint may be lost. The others arrive once and in order: `view` unless a new view comes
    first, and `lasting` for as long as both nodes are members."""


class JobPrecedence(NamedTuple):
    """Work with a lower precedence goes first."""

    negated_priority: int
    job: int


LAST_PRECEDENCE = JobPrecedence(1 << 64, 0)


class TaskPrecedence(NamedTuple):
    negated_priority: int
    job: int
    position: int

    @property
    def of_job(self) -> JobPrecedence:
        return JobPrecedence(self.negated_priority, self.job)


class Grant(PeerMessage, frozen=True, tag="Grant"):
    """The receiver now holds these tasks, and the sender does not."""

    ranges: dict[Id, list[TaskRange]]
    is_stolen: bool = False
    inputs: Chunk | None = None
    """If all the ranges are from one chunk, its inputs may come along to save a round trip."""


class HeldTasks(PeerMessage, frozen=True, tag="Holdings"):
    """The tasks from the receiver's partitions that the sender held on installing this view."""

    ranges: dict[Id, list[TaskRange]]


class HeldTasksSent(PeerMessage, frozen=True, tag="Reported"):
    """For the coordinator: the sender has sent HeldTasks to these nodes, and to no others."""

    homes: tuple[str, ...]
    others: dict[str, tuple[str, ...]] = {}
    """From a relay: the `homes` of each of its members."""


class ExpectHeldTasks(PeerMessage, frozen=True, tag="Expect"):
    """From the coordinator: every member has reported, and these sent the receiver HeldTasks."""

    reporters: list[str]


class FetchSpec(PeerMessage, frozen=True, tag="FetchSpec"):
    """To the sender's relay: make a GetSpec for me."""

    id: int
    job: Id
    spec_id: int


class SpecFetched(PeerMessage, frozen=True, tag="SpecFetched"):
    id: int
    answer: SpecAndCancels | None


class Cancelled(PeerMessage, frozen=True, tag="Cancelled"):
    job: Id
    cancels: Cancels


class Widened(PeerMessage, frozen=True, tag="Widened"):
    job: Id
    eligibility: Eligibility


class Overridden(PeerMessage, frozen=True, tag="Overridden"):
    job: Id
    overrides: Overrides


class OverridesSeen(PeerMessage, frozen=True, tag="OverridesSeen"):
    """The answer to `Overridden`. It follows the PermitRequest that declares the sender's slots."""

    job: Id
    version: int


class Retried(PeerMessage, frozen=True, tag="Retried"):
    """The job's failures so far no longer count against --max-fails."""

    job: Id


class Halt(PeerMessage, frozen=True, tag="Halt"):
    """The cluster is stopping."""

    delivery = "lasting"


class Dismiss(PeerMessage, frozen=True, tag="Dismiss"):
    """From the catalogue: the receiver's pilot is no longer needed, and is to drain."""

    delivery = "lasting"


class NoHeir(PeerMessage, frozen=True, tag="NoHeir"):
    """The sender stops as one of the last. A node that is leaving must not wait for it."""

    delivery = "lasting"


class Halted(PeerMessage, frozen=True, tag="Halted"):
    """To the coordinator: the sender has nothing left to record. With `for_all`: no node has."""

    delivery = "lasting"
    for_all: bool = False


# Surveys, by which the catalogue learns what work there is.


class Survey(PeerMessage, frozen=True, tag="Survey"):
    round: int
    prospects: tuple[Prospect, ...]
    gives_up: bool = False
    """Fail the tasks that neither a present node nor any of the prospects could run."""


class GroupLoad(Struct, frozen=True, array_like=True):
    """The tasks of one group that a node holds."""

    job: int
    spec_id: int
    demand: Demand
    queued: int
    running: int
    seconds: float | None
    """The expected run time of a task that has no estimate."""
    upper_s: float | None
    """What history says that the next task takes at most."""
    timeout_s: float | None
    """None too if the tasks are restartable, and so start however little time is left."""
    max_running: int | None
    queued_classes: list[TaskClass] = []
    running_classes: list[TaskClass] = []
    """Both leave out tasks that have no estimate."""


class ActiveJob(Struct, frozen=True, array_like=True):
    """An unfinished job, as its home has it."""

    job: int
    eligibility: Eligibility
    has_ready: bool
    """Some of its tasks have a holder, or are on their way to one."""
    may_grow: bool
    """It is open, or has tasks that wait for others."""
    has_agent: bool = False
    """It ends with its executor, which until then makes the calls that the policies need."""


class Surveyed(PeerMessage, frozen=True, tag="Surveyed"):
    round: int
    groups: list[GroupLoad]
    jobs: list[ActiveJob] | None
    """Those that it is the home of. None if it has yet to open some of its partitions."""
    idle_s: float
    finished: int
    """How many tasks it has given a result."""


# Dependencies.


class WatchChunk(PeerMessage, frozen=True, tag="Watch"):
    """Send me this chunk's state codes, now and after each change. Without `is_wanted`: stop."""

    job: Id
    chunk: Id
    is_wanted: bool = True


class ChunkCodes(PeerMessage, frozen=True, tag="Codes"):
    job: Id
    chunk: Id
    generation: int
    codes: bytes | None
    """None if there is no such chunk."""
    value_files: dict[int, ValueFile] = {}
    """As in `ChunkState`."""


class ParentsFinished(PeerMessage, frozen=True, tag="ParentsFinished"):
    """To a chunk's home: the sender holds these successes, which have pipelined dependants."""

    job: Id
    chunk: Id
    files: dict[int, ValueFile | None]
    """By offset."""


class RecordParents(PeerMessage, frozen=True, tag="RecordParents"):
    """From a chunk's home: a task that will run on another node waits for these results."""

    job: Id
    chunk: Id
    offsets: list[int]


# Work stealing.


class StealRequest(Struct, frozen=True, array_like=True):
    """What a thief wants."""

    only_before: JobPrecedence | None
    """If set, the thief has enough work of this precedence, and wants only what goes before it."""
    spare: Amount
    queued: dict[int, Count]
    """How many tasks of each group it has waiting."""
    unwanted: tuple[int, ...]
    """Groups of which it wants no more."""
    out_of_time: tuple[int, ...] = ()
    """Groups of `--fill` of which it wants only tasks that are known to fit its time."""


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
    """To its idle registry: the sender has this to spare, until its next notice or a StealHint."""

    spare: Amount


class WorkNotice(PeerMessage, frozen=True, tag="Advert"):
    """To an idle registry: the sender has tasks to spare."""

    delivery = "hint"
    demand: Demand
    priority: int
    tasks: Count


class StealHint(PeerMessage, frozen=True, tag="Referral"):
    """`victim` has tasks that the receiver can run."""

    victim: str
    priority: int
    tasks: Count


# Permits, for jobs with a limit on running tasks.


class PermitRequest(PeerMessage, frozen=True, tag="Borrow"):
    job: Id
    limit: int
    wanted: int
    usable: int
    """How many of `wanted` are in use, or could be at once."""
    change: int
    """Negative to give permits back. Positive for permits in use since an earlier view."""


class PermitGrant(PeerMessage, frozen=True, tag="Lend"):
    job: Id
    limit: int
    permits: Count


class PermitRecall(PeerMessage, frozen=True, tag="Recall"):
    """Give back the permits that you cannot use now."""

    job: Id


# Resource stealing. A gang is named by its holder and a number.

PieceEnding = Literal["finished", "interrupted", "lost"]
Pressure = Literal["none", "wanted", "outranked"]
"""Whether other work waits for a gang's cores, and whether that work should go first."""


class GangMessage(PeerMessage, frozen=True):
    delivery = "lasting"
    gang: int


class Reserve(GangMessage, frozen=True, tag="Reserve"):
    round: int
    precedence: TaskPrecedence
    definition: int
    """As in `RunQueue`."""
    demand: Demand


class Offer(GangMessage, frozen=True, tag="Offer"):
    round: int
    ranks: Count
    """Reserved until a StartPiece or an Unreserve."""
    attainable: Count
    """The ranks that a claim would get in the end."""
    wait_s: float
    """By running tasks' timeouts, the longest that `attainable` can take; 0 if that is unknown."""
    free_cores: int
    port: int


class Unreserve(GangMessage, frozen=True, tag="Unreserve"):
    claim: Count = 0
    """Keep the cores for this many ranks as they come free."""
    horizon_s: float = 0.0
    """The gang may not be complete for this long, so shorter tasks may use those cores."""


class ClaimReady(GangMessage, frozen=True, tag="Vacant"):
    """All that the gang has claimed on the sender is free."""


class StartPiece(GangMessage, frozen=True, tag="Start"):
    attempt: Attempt
    spec: JobSpec | None
    """Only with the gang's first attempt."""


class AbortPiece(GangMessage, frozen=True, tag="Abort"):
    pass


class PieceToPiece(GangMessage, frozen=True, tag="Relay"):
    """Bytes between two pieces' launchers. They go through the holder, behind its StartPiece."""

    source: Count
    target: Count
    data: bytes
    to_holder: bool


class PieceEnded(GangMessage, frozen=True, tag="PieceEnded"):
    piece: Count
    ending: PieceEnding
    outcome: Outcome | None
    pressure: Pressure


class PieceStarted(GangMessage, frozen=True, tag="PieceStarted"):
    started: float
    inputs: Stamps | None = None


ToHolder = Offer | ClaimReady | PieceStarted | PieceEnded
FromHolder = Reserve | Unreserve | StartPiece | AbortPiece
Stealing = Probe | Load | Steal | IdleNotice | WorkNotice | StealHint
AnyPeerMessage = (
    Grant
    | HeldTasks
    | HeldTasksSent
    | ExpectHeldTasks
    | FetchSpec
    | SpecFetched
    | Cancelled
    | WatchChunk
    | ChunkCodes
    | ParentsFinished
    | RecordParents
    | Halt
    | Halted
    | Dismiss
    | NoHeir
    | Widened
    | Overridden
    | OverridesSeen
    | Survey
    | Surveyed
    | Stealing
    | PermitRequest
    | PermitGrant
    | PermitRecall
    | Retried
    | PieceToPiece
    | ToHolder
    | FromHolder
)
