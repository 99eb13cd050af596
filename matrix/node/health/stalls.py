"""Looks once a ping at what this node is waiting for: its store, launchers and tasks."""

from dataclasses import dataclass

from matrix.model import events as e
from matrix.model.launcher_messages import FileWait, Report
from matrix.node.events import EventLog
from matrix.node.local.launchers import Launchers
from matrix.node.local.waiting import WaitingTasks
from matrix.node.pending_reasons import resources_in_words
from matrix.node.queues.run_queues import RunQueues
from zht.effects import Effects
from zht.membership.stalls import Stalls
from zht.messages import Stall

SILENT_LEASES = 3
"""A launcher that has not answered for this long is killed, unless the store is stalled too."""
START_LEASES = 60
"""The same for its first answer: it may be importing from a file system that is merely slow."""


@dataclass
class _Launcher:
    has_started: bool = False
    silent_s: float = 0.0
    """Counted in pings, so that a pause of this node counts against nobody."""
    waiting: FileWait | None = None


class StallWatch:
    def __init__(
        self,
        effects: Effects,
        stalls: Stalls,
        events: EventLog,
        launchers: Launchers,
        queues: RunQueues,
        waiting: WaitingTasks,
    ) -> None:
        self._clock = effects.clock
        self._queues = queues
        self._waiting = waiting
        self._timing = effects.timing
        self._stalls = stalls
        self._events = events
        self._launchers = launchers
        self._watched = [_Launcher() for _ in range(launchers.count)]
        self._silent: tuple[int, ...] = ()
        self._logged: Stall | None = None
        """The latest sight of a stall of the store that is in the event log, and not over."""
        self._ticker = effects.clock.timer(self._tick)
        self._ticker.set(self._timing.ping_s)

    def on_report(self, launcher: int, report: Report) -> None:
        watched = self._watched[launcher]
        watched.has_started, watched.silent_s, watched.waiting = True, 0.0, report.waiting

    def on_replaced(self, launcher: int) -> None:
        self._watched[launcher] = _Launcher()

    def take_silent(self) -> tuple[int, ...]:
        silent, self._silent = self._silent, ()
        return silent

    def _tick(self) -> None:
        self._ticker.set(self._timing.ping_s)
        stall = self._stalls.of_store()
        self._log(stall)
        if self._launchers:
            # Tasks may be hanging on a file system to which this node has nothing to write.
            self._stalls.test_disk(if_idle_s=self._timing.lease_s - self._timing.ping_s)
        for number, watched in enumerate(self._watched):
            # Whatever holds up the store may be holding up the launcher's own program.
            is_excused = stall is not None and stall.cause == "store"
            watched.silent_s = 0.0 if is_excused else watched.silent_s + self._timing.ping_s
            self._check(number, watched)
        waits = filter(None, [*map(self._wait_of, self._watched), self._shut_out()])
        self._stalls.set_application(max(waits, key=lambda wait: wait.seconds, default=None))

    def _check(self, number: int, watched: _Launcher) -> None:
        leases = SILENT_LEASES if watched.has_started else START_LEASES
        if watched.silent_s >= leases * self._timing.lease_s:
            self._events.add(e.LauncherSilent(self._events.now, watched.silent_s))
            self._silent += (number,)
            self.on_replaced(number)
        elif watched.silent_s > self._timing.ping_s:
            self._launchers.repeat_lease(number)  # Without a renewal it has nothing to answer.

    def _wait_of(self, watched: _Launcher) -> Stall | None:
        if watched.silent_s >= self._timing.lease_s:
            what = "hear from its launcher" if watched.has_started else "start a launcher"
            return Stall("application", watched.silent_s, what)
        if wait := watched.waiting:
            return Stall(
                "application", wait.seconds, wait.what + ": the disk is full" * wait.is_full
            )
        return None

    def _shut_out(self) -> Stall | None:
        """Only another node can run such a task, and none may ever have room either."""
        for queue in self._queues.with_tasks() if self._waiting else ():
            if kept := self._waiting.shut_out(queue):
                what = (
                    f"start a task of job {queue.job}. Tasks that wait for other tasks keep their "
                    f"{resources_in_words(kept)}, and have left it too little. Ask for less in "
                    "those, or add a node."
                )
                return Stall("application", self._clock.now - queue.advanced_at, what)
        return None

    def _log(self, stall: Stall | None) -> None:
        logged, now = self._logged, self._events.now
        if stall and (stall.cause == "full" or stall.seconds >= self._timing.lease_s):
            if logged is None or logged.cause != stall.cause:
                self._events.add(e.DiskStalled(now, stall.detail or None))
            self._logged = stall
        elif logged:
            self._events.add(e.DiskResumed(now, logged.seconds))
            self._logged = None
