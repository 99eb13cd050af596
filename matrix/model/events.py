"""What a node notes in its event log. Times are Unix times, by that node's clock.

These are written to files and sent to clients: add fields at the end, with a default.
"""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from matrix.model.outcome import Reason
from matrix.model.records import Id, TaskRange
from matrix.model.requests import Request
from matrix.model.states import StateCode

StopReason = Literal["signal", "walltime", "request", "cluster", "no-majority"]
KillReason = Literal[
    "cancel",
    "timeout",
    "memory",
    "stop",
    "lease",
    "eviction",
    "gang",
    "holder-lost",
    "window",
    "node-memory",
]

_STOP_REASONS: dict[StopReason, str] = {
    "signal": "it got a signal",
    "walltime": "its allocation is ending",
    "request": "it was asked to",
    "cluster": "its cluster has no work or client left",
    "no-majority": "its cluster has had no majority for too long",
}
_HANDOVER_REASONS = {
    "drain": "this node is draining",
    "health-check": "a sample for a health check",
    "memory": "it needs more memory than this node has",
}
KILL_REASONS: dict[KillReason, str] = {
    "cancel": "cancelled",
    "timeout": "past the timeout",
    "memory": "more memory used than asked for",
    "stop": "the node is stopping",
    "lease": "the node's lease ran out",
    "eviction": "the node was evicted",
    "gang": "cancelled, or ended on another of the task's nodes",
    "holder-lost": "the node that held the task has left the cluster",
    "window": "the window of --fill has ended",
    "node-memory": "the node was running out of memory (--mem auto)",
}


class Span(Struct, frozen=True, array_like=True, gc=False):
    """Some tasks of one chunk."""

    chunk: int
    start: int
    stop: int
    bits: bytes = b""
    """Empty for all the tasks from `start` to `stop`. Otherwise a little-endian bit for each."""

    def has(self, offset: int) -> bool:
        if not self.start <= offset < self.stop:
            return False
        return not self.bits or bool(int.from_bytes(self.bits, "little") >> offset - self.start & 1)


def spans_of(ranges: Iterable[TaskRange]) -> tuple[Span, ...]:
    """One for each chunk, even if its tasks come one by one, as those of an ordered job do."""
    masks: dict[int, int] = {}
    for tasks in ranges:
        masks[tasks.chunk] = masks.get(tasks.chunk, 0) | (1 << tasks.stop) - (1 << tasks.start)
    spans = []
    for chunk, mask in masks.items():
        start, stop = max(0, (mask & -mask).bit_length() - 1), mask.bit_length()
        has_gaps = mask.bit_count() < stop - start
        bits = (mask >> start).to_bytes((stop - start + 7) // 8, "little") if has_gaps else b""
        spans.append(Span(chunk, start, stop, bits))
    return tuple(spans)


class _Event(Struct, frozen=True, array_like=True, gc=False):
    time: float


# About the node, or the cluster.


class ViewInstalled(_Event, frozen=True, tag="view"):
    number: int
    joined: tuple[str, ...]
    left: tuple[str, ...]
    evicted: tuple[str, ...]
    hung: tuple[str, ...] = ()
    """Those of the evicted whose file system did not answer."""
    failover_by: str | None = None
    breaks: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Those of the evicted that were at one end of a break, each with the other ends."""

    def __str__(self) -> str:
        changes = {"joined": self.joined, "left": self.left, "evicted": self.evicted}
        said = [f"{', '.join(names)} {what}" for what, names in changes.items() if names]
        said += [f"the file system hung on {', '.join(self.hung)}"] * bool(self.hung)
        said += [f"{a} and {', '.join(b)} cannot reach each other" for a, b in self.breaks]
        if self.failover_by:
            said.append(
                f"no majority was left, so {self.failover_by} decides who is in the cluster"
            )
        return f"view {self.number}" + (f": {'; '.join(said)}" if said else "")


class Evicted(_Event, frozen=True, tag="evicted"):
    rejoins: bool
    is_hung: bool = False
    apart_from: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.apart_from:
            return (
                f"was evicted because it and {', '.join(self.apart_from)} cannot reach each other, "
                "and its tasks rerun elsewhere" + "; joining again when they can" * self.rejoins
            )
        why = " because its file system hung" * self.is_hung
        return f"was evicted{why}, and its tasks rerun elsewhere" + "; joining again" * self.rejoins


class DiskStalled(_Event, frozen=True, tag="disk-stalled"):
    space_error: str | None

    def __str__(self) -> str:
        if self.space_error is None:
            return "is waiting for its store's file system"
        return f"is paused until there is space: {self.space_error}"


class DiskResumed(_Event, frozen=True, tag="disk-resumed"):
    seconds: float

    def __str__(self) -> str:
        return f"can write its store again, after {self.seconds:.0f}s"


class LauncherSilent(_Event, frozen=True, tag="launcher-silent"):
    seconds: float

    def __str__(self) -> str:
        return f"replaces a launcher that has not answered for {self.seconds:.0f}s; its tasks rerun"


class MajorityLost(_Event, frozen=True, tag="majority-lost"):
    may_fail_over: bool = False

    def __str__(self) -> str:
        lost = "cannot reach a majority of the cluster, so it runs no tasks. If the other nodes are"
        if self.may_fail_over:
            return f"{lost} dead, it goes on without them."
        return f"{lost} gone for good, run `matrix down` and then `matrix up`."


class MajorityRegained(_Event, frozen=True, tag="majority-regained"):
    def __str__(self) -> str:
        return "has reached a majority again"


class Draining(_Event, frozen=True, tag="draining"):
    def __str__(self) -> str:
        return "is draining"


class DrainCancelled(_Event, frozen=True, tag="drain-cancelled"):
    def __str__(self) -> str:
        return "is no longer draining, because no other node is left to do the work"


class Stopping(_Event, frozen=True, tag="stopping"):
    reason: StopReason
    hands_over: bool = False

    def __str__(self) -> str:
        what = "handing its work to other allocations" if self.hands_over else "stopping"
        return f"is {what}, because {_STOP_REASONS[self.reason]}"


class EventsDropped(_Event, frozen=True, tag="dropped"):
    count: int

    def __str__(self) -> str:
        return f"dropped {self.count:,} events, as it could not write them fast enough"


class Excluded(_Event, frozen=True, tag="excluded"):
    job: int
    peer: str

    def __str__(self) -> str:
        return f"is set aside for job {self.job}, whose tasks fail here and succeed on {self.peer}"


# About queued tasks. One event stands for any number of them.


class RangeEvent(_Event, frozen=True):
    job: int
    tasks: tuple[Span, ...]


class Received(RangeEvent, frozen=True, tag="received"):
    sender: str
    is_stolen: bool
    has_crashes: bool
    """A node or a launcher may have died under some of the tasks."""

    def __str__(self) -> str:
        return f"stolen from {self.sender}" if self.is_stolen else f"granted by {self.sender}"


class HandedOver(RangeEvent, frozen=True, tag="handed-over"):
    receiver: str
    why: Literal["drain", "health-check", "memory"]

    def __str__(self) -> str:
        return f"handed to {self.receiver}: {_HANDOVER_REASONS[self.why]}"


class Deferred(RangeEvent, frozen=True, tag="deferred"):
    def __str__(self) -> str:
        return "deferred: it may not finish in this allocation"


class LeftOut(RangeEvent, frozen=True, tag="left-out"):
    def __str__(self) -> str:
        return "left out by --fill, unless a later plan has room for it"


class Dequeued(RangeEvent, frozen=True, tag="dequeued"):
    """The tasks ended without another attempt."""

    code: StateCode

    def __str__(self) -> str:
        if self.code == StateCode.UNPLACEABLE:
            return "failed: it no longer fits the cluster"
        return "cancelled while it was queued"


# About one attempt. The end of a task's last attempt is in its Result, and has no event.


class AttemptEvent(_Event, frozen=True):
    job: int
    index: int
    attempt: int


class Started(AttemptEvent, frozen=True, tag="started"):
    """Only an attempt that is still running when its launcher next reports has this event."""

    nodes: tuple[str, ...]

    def __str__(self) -> str:
        where = f" on {', '.join(self.nodes)}" if len(self.nodes) > 1 else ""
        return f"attempt {self.attempt} started{where}"


class Killed(AttemptEvent, frozen=True, tag="killed"):
    reason: KillReason

    def __str__(self) -> str:
        return f"attempt {self.attempt} killed: {KILL_REASONS[self.reason]}"


class Retrying(AttemptEvent, frozen=True, tag="retrying"):
    reason: Reason
    exit_code: int | None

    def __str__(self) -> str:
        cause = f"exit {self.exit_code}" if self.reason == "exit" else self.reason
        return f"attempt {self.attempt} failed ({cause}), and will be retried"


class Lost(AttemptEvent, frozen=True, tag="lost"):
    is_final: bool

    def __str__(self) -> str:
        sequel = "the task is blamed, and fails" if self.is_final else "the task will run again"
        return f"attempt {self.attempt} lost with a launcher or a node; {sequel}"


NodeEvent = (
    Evicted
    | MajorityLost
    | MajorityRegained
    | Draining
    | DrainCancelled
    | Stopping
    | Excluded
    | EventsDropped
    | DiskStalled
    | DiskResumed
    | LauncherSilent
)
Event = (
    ViewInstalled
    | NodeEvent
    | Received
    | HandedOver
    | Deferred
    | LeftOut
    | Dequeued
    | Started
    | Killed
    | Retrying
    | Lost
)


class GetEvents(Request[list[Event]], frozen=True, tag="GetEvents"):
    """To a node: its latest events about itself and about one job. The first release refuses it.

    It is not with the other requests, so that only `matrix story` pays for importing this module.
    """

    answer = list[Event]
    job: Id
