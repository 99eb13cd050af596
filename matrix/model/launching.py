"""What a node and its launchers say to each other.

A node lends a launcher *seats*: each is the resources for one task of one job. It also hands over
attempts, possibly more than there are seats. The surplus is the job's *backlog*, which lets a seat
pass from one short task to the next with no round trip to the node.

Every attempt comes back exactly once, as ended or returned, and every seat as freed.
"""

from msgspec import Struct

from matrix.model.job import JobSpec
from matrix.model.outcome import Outcome

SEATS_PER_LAUNCHER = 32
BACKLOG_S = 0.1
"""An attempt that has waited this long for a seat is returned, so that it can be stolen."""
REPORT_S = 0.02
"""The longest that a launcher sits on news."""


class Attempt(Struct, frozen=True, array_like=True, gc=False):
    id: int
    """Unique on this node."""
    index: int
    number: int
    """Counts the task's attempts from 1."""
    values: list[bytes]


class Define(Struct, frozen=True, array_like=True, tag="define"):
    """Precedes a job's first Feed."""

    job: int
    spec: JobSpec


class Undefine(Struct, frozen=True, array_like=True, tag="undefine"):
    """Sent only when the launcher holds nothing of the job."""

    job: int


class Feed(Struct, frozen=True, array_like=True, tag="feed"):
    """More seats, more attempts, or both.

    A seat with no attempt to take it is freed at once; so is a backlog with no seat returned.
    """

    job: int
    seats: list[int]
    attempts: list[Attempt]


class Kill(Struct, frozen=True, array_like=True, tag="kill"):
    """Return these attempts, or interrupt them: SIGTERM, then SIGKILL after the job's grace."""

    attempts: list[int]


class Lease(Struct, frozen=True, array_like=True, tag="lease"):
    """Run tasks until this reading of CLOCK_BOOTTIME; then SIGKILL them and start no more."""

    until: float


Order = Define | Undefine | Feed | Kill | Lease


class Ended(Struct, frozen=True, array_like=True, gc=False):
    """Every process of the attempt is dead."""

    attempt: int
    outcome: Outcome
    interrupted: bool = False
    """A Kill or the lease ended it, so its exit status says nothing about the task."""


class Report(Struct, array_like=True):
    started: list[tuple[int, float]] = []
    """Attempts that began since the last report and still run, with the Unix time."""
    ended: list[Ended] = []
    returned: list[int] = []
    """Attempts that never started."""
    freed: list[int] = []
    starved: bool = False
    """A start failed for want of descriptors, processes or memory: feed less for a while."""
