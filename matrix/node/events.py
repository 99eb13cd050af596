"""The node's event log: its latest events, of which the shell also writes a copy to a file.

A grant or a steal is one event for any number of tasks. A short task that succeeds adds nothing
more, as its Result says when and where it ran.
"""

from collections import deque
from collections.abc import Callable

from matrix.model.events import AttemptEvent, Event, Killed, KillReason, RangeEvent, ViewInstalled
from matrix.model.launcher_messages import Ended
from zht.view import View

MAX_SIZE = 16_384
"""An event counts for one, and for one more with each chunk that it names."""


class EventLog:
    def __init__(self, unix_time: Callable[[], float]) -> None:
        self._unix_time = unix_time
        self._events: deque[Event] = deque()
        self._size = 0
        self._new: list[Event] = []

    @property
    def now(self) -> float:
        """The Unix time."""
        return self._unix_time()

    def add(self, event: Event) -> None:
        self._new.append(event)
        self._events.append(event)
        self._size += _size(event)
        while self._size > MAX_SIZE:
            self._size -= _size(self._events.popleft())

    def add_view(self, before: View, view: View) -> None:
        departed = [d for d in view.departed if before.has(d.member.name, d.member.incarnation)]
        joined = tuple(m.name for m in view.members if not before.has(m.name, m.incarnation))
        left = tuple(d.member.name for d in departed if not d.lost)
        evicted = tuple(d.member.name for d in departed if d.lost)
        hung = tuple(d.member.name for d in departed if d.is_hung)
        failover_by = view.council[0] if view.is_failover else None
        breaks = tuple((d.member.name, d.apart_from) for d in departed if d.apart_from)
        self.add(
            ViewInstalled(self.now, view.number, joined, left, evicted, hung, failover_by, breaks)
        )

    def add_if_killed(
        self,
        job: int,
        index: int,
        attempt: int,
        ended: Ended,
        ordered: KillReason | None,
        *,
        is_memory_auto: bool = False,
    ) -> None:
        """`ordered` is why this node told the launcher to kill the attempt, if it did."""
        reason: KillReason
        # Once a node is stopping, not even an attempt that ends by itself counts.
        if ended.interrupted or ordered == "stop":
            reason = ordered or "lease"
        elif ended.outcome.reason == "memory" and is_memory_auto:
            reason = "node-memory"
        elif ended.outcome.reason == "timeout" or ended.outcome.reason == "memory":
            reason = ended.outcome.reason
        else:
            return
        self.add(Killed(ended.outcome.ended, job, index, attempt, reason))

    def take_new(self) -> list[Event]:
        new, self._new = self._new, []
        return new

    def concerning(self, job: int) -> list[Event]:
        """All but those about the tasks of other jobs."""
        return [
            event
            for event in self._events
            if not isinstance(event, RangeEvent | AttemptEvent) or event.job == job
        ]


def _size(event: Event) -> int:
    return 1 + len(event.tasks) if isinstance(event, RangeEvent) else 1
