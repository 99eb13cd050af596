"""What a node and its launchers say to each other.

A node gives a launcher *slots*: each is the resources for one task of a *group*, the tasks of one
job and spec. The node also hands over attempts, possibly more than there are slots. The surplus is
the group's *backlog*, which lets a slot pass from one short task to the next with no round trip.

Every attempt comes back exactly once, as ended or returned, and every slot as freed. A slot may be
freed before its last attempt is reported, if that has no ranks and only waits for its output.

A call that waits for other tasks *lends* its slot's cores to the node, and later *reclaims* them.
The node then *resumes* the slot, perhaps on other CPUs. A slot that is lent takes no further
attempt, and may be freed at any of those steps.

While a node has tasks of `--mem auto`, it has all its launchers *gauge* their tasks' memory, and
chooses from their readings which task to kill before the node runs out.
"""

from msgspec import Struct

from matrix.model.job import JobSpec, Limits
from matrix.model.live_output import Excerpt, OutputQuery
from matrix.model.outcome import Outcome, Stamps
from matrix.model.paths import FileQuery
from matrix.model.values import ValueFile

SLOTS_PER_LAUNCHER = 32
BACKLOG_S = 0.4
"""An attempt that has waited this long for a slot is returned, so that it can be stolen."""
REPORT_S = 0.1
"""The longest that a launcher delays reporting a start or an end."""
FUSE_S = 0.25
"""No fused call begins later than this after its attempt, so that progress is soon recorded."""
RAN_AGAIN = "ran again"
"""How `Caveats.worker` begins if the call was repeated, and not merely given a new worker."""


def in_memory(index: int) -> bytes:
    """In place of the value of an earlier call of the same attempt."""
    return b"\0%d" % index


class Slot(Struct, frozen=True, array_like=True, gc=False):
    id: int
    cores: int
    cpu_ids: tuple[int, ...] = ()
    """One for each core, or none if tasks are not pinned."""
    gpu_ids: tuple[str, ...] = ()
    memory_bytes: int = 0
    """What is reserved. It is above what the job asks for after an earlier attempt ran out."""
    gpu_share: int = 0
    """The parts that it has of its one GPU, or 0 if its GPUs are whole."""


class Piece(Struct, frozen=True, array_like=True):
    """The part of a task that runs on one node."""

    node: str
    host: str
    """The address at which other nodes reach that node."""
    ranks: int
    slurm_node: str | None = None


class RankMap(Struct, frozen=True, array_like=True):
    """Where the ranks of one attempt are. They are numbered piece by piece."""

    pieces: list[Piece]
    here: int
    """The index in `pieces` of the piece that runs on this node."""
    port: int
    """A port that is free on the first piece's host."""


class Attempt(Struct, frozen=True, array_like=True, gc=False):
    id: int
    """Unique on this node."""
    index: int
    number: int
    """Counts the task's attempts from 1."""
    values: list[bytes]
    rank_map: RankMap | None = None
    """Set if the task has ranks. An attempt of several pieces is fed alone, with its own slot."""
    limits: Limits | None = None
    parent_values: dict[int, bytes] | None = None
    """By position: the values of a call's parents that the table may not have yet."""
    fused: tuple["Attempt", ...] = ()
    """Calls to make after this one, until one fails or FUSE_S is over. They have its id.

    A value that a later one takes stays in the worker's memory, and is never stored.
    """
    position: int = 0
    """The task's, as chunk * CHUNK_TASKS + offset."""


class Define(Struct, frozen=True, array_like=True, tag="define"):
    """Gives a group its job and spec. It precedes the group's first Feed."""

    group: int
    job: int
    spec: JobSpec
    memory_bytes: int = 0
    """The launcher's part of the node's memory, or 0 if that is unknown."""


class Undefine(Struct, frozen=True, array_like=True, tag="undefine"):
    """Forgets a group. Sent only when the launcher has no slot or attempt of the group."""

    group: int


class Feed(Struct, frozen=True, array_like=True, tag="feed"):
    """More slots, more attempts, or both.

    A slot with no attempt to take it is freed at once. A backlog with no slot is returned at once.
    """

    group: int
    slots: list[Slot]
    attempts: list[Attempt]
    resumed: tuple[Slot, ...] = ()
    """Slots that were reclaimed. The launcher ignores one that it has freed meanwhile."""


class Kill(Struct, frozen=True, array_like=True, tag="kill"):
    """Return those of these attempts that have not started, and interrupt the rest.

    An interrupted attempt gets SIGTERM, and then SIGKILL after the job's grace. One whose start
    waits for the file system is returned when that answers.
    """

    attempts: list[int]
    at_once: bool = False
    """SIGKILL now, even during the grace of an earlier Kill."""


class FromPiece(Struct, frozen=True, array_like=True, tag="relayed"):
    """Bytes from the launcher of another piece: in order, and never before the attempt's Feed."""

    attempt: int
    piece: int
    data: bytes


class Lease(Struct, frozen=True, array_like=True, tag="lease"):
    """Run tasks until this reading of CLOCK_BOOTTIME; then SIGKILL them and start no more.

    The launcher answers each with a Report, even an empty one, to show that it is running.
    """

    until: float


class Stamp(Struct, frozen=True, array_like=True, tag="stamp"):
    """Look at files for a client. The fields are those of the request, `StampFiles`."""

    check: int
    batch: int
    queries: list[FileQuery]


class ReadExcerpts(Struct, frozen=True, array_like=True, tag="quote"):
    """Read running attempts' output for a client. All but the last field are `ReadOutput`'s."""

    client: int
    number: int
    query: OutputQuery
    most_bytes: int


class Retire(Struct, frozen=True, array_like=True, tag="retire"):
    """Have the job's workers exit once they are idle, and report when none is left."""

    job: int


class Gauge(Struct, frozen=True, array_like=True, tag="gauge"):
    """Report the memory of all tasks, the more often the nearer their sum is to `room_bytes`.

    That is what the other launchers' tasks leave of the node. A launcher whose tasks pass it does
    not wait for a Shed, as its daemon may be blocked. None ends the gauging.
    """

    room_bytes: int | None


class Shed(Struct, frozen=True, array_like=True, tag="shed"):
    """SIGKILL this attempt, if it still runs, and report it as ended for `memory`."""

    attempt: int


LauncherOrder = (
    Define
    | Undefine
    | Feed
    | Kill
    | FromPiece
    | Lease
    | Stamp
    | ReadExcerpts
    | Retire
    | Gauge
    | Shed
)


class MemoryReading(Struct, frozen=True, array_like=True, gc=False):
    """Of an attempt's processes, or a worker's."""

    attempt: int
    slot: int
    used_bytes: int
    reserved_bytes: int
    is_auto: bool
    """It is a task of `--mem auto`, and so may be shed."""
    core_s: float = 0.0
    """The work that its death would lose."""
    rise_bytes: int = 0
    """What it would add, at its present pace, before a later reading could stop it."""

    @property
    def excess_bytes(self) -> int:
        return max(0, self.used_bytes - self.reserved_bytes)


class Gauged(Struct, frozen=True, array_like=True):
    """It replaces the launcher's earlier readings, and leaves out tasks that were killed before."""

    readings: list[MemoryReading]
    host_bytes: int | None = None
    """What the whole machine had available, if that is known."""
    shed: int | None = None
    """An attempt among the readings that the launcher has shed for them, with no order."""


class Ended(Struct, frozen=True, array_like=True, gc=False):
    """Every process of the attempt is dead, or its call has returned to a worker that lives on.

    Other hosts can read its output.
    """

    attempt: int
    outcome: Outcome
    interrupted: bool = False
    """A Kill or the lease ended it, so its exit status says nothing about the task."""
    read: tuple[ValueFile, ...] = ()
    """The files of a call's function and arguments."""
    fused: tuple[Outcome, ...] = ()
    """Of the fused calls that were made. A success whose value a later one took has no value."""


class FileWait(Struct, frozen=True, array_like=True):
    """A call on the file system that a launcher is waiting for."""

    seconds: float
    what: str
    """Completes "waiting to ...", as in "open '/scratch/7.out'"."""
    is_full: bool = False
    """The call was refused for want of space, and is being repeated."""


class Report(Struct, array_like=True):
    started: list[tuple[int, float]] = []
    """Attempts that began since the last report and still run, with the Unix time."""
    ended: list[Ended] = []
    returned: list[int] = []
    """Attempts that never started."""
    freed: list[int] = []
    starved: bool = False
    """A start failed for want of descriptors, processes or memory: feed less for a while."""
    to_forward: list[tuple[int, int, bytes]] = []
    """Each is an attempt, another of its pieces, and bytes for that piece. Read before `ended`."""
    waiting: FileWait | None = None
    """The launcher's longest wait at this moment, if that has lasted a second."""
    inputs: dict[int, Stamps] = {}
    """For those in `started` that have inputs."""
    stamped: list[tuple[int, int, list[int]]] = []
    """Each is a Stamp's check and batch, and a stamp for each of its queries."""
    excerpts: list[tuple[int, int, list[Excerpt]]] = []
    """Each is a ReadExcerpts' client and number, and an excerpt of each stream that it covers."""
    lent: list[tuple[int, int]] = []
    """Each is a slot and its attempt. Read before `reclaimed`, `ended` and `freed`."""
    reclaimed: list[int] = []
    retired: list[int] = []
    """The job of each Retire that is done."""
    gauged: Gauged | None = None
    """Read before `ended`."""
