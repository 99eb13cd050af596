"""Which of an epoch's processes are alive.

Unreachable is not down: a process on another host is dead only after its heartbeat has stood still.
That is timed by the observer's clock alone. A member that is no voter rewrites its heartbeat only
while it has no fresh lease, so its silence shows nothing unless the voters are silent too.
"""

import time

from matrix.daemon.epoch import Epoch
from matrix.daemon.heartbeat import Heartbeat
from zht.effects import Timing

POLL_S = 0.02
START_S = 120.0
"""How long a start may take."""
_LONGEST_STEP_S = 2.0

Heartbeats = dict[str, Heartbeat]


class Patience:
    """A deadline against which a stall of the file system, or a suspension, counts for little."""

    def __init__(self, seconds: float) -> None:
        self.waited_s = 0.0
        self._limit_s = seconds
        self._asked_at = time.monotonic()

    def has_run_out(self) -> bool:
        before, self._asked_at = self._asked_at, time.monotonic()
        self.waited_s += min(self._asked_at - before, _LONGEST_STEP_S)
        return self.waited_s >= self._limit_s


def living(epoch: Epoch) -> Heartbeats:
    """The epoch's processes that may be alive, as far as one reading of their heartbeats shows."""
    return {
        name: heartbeat for name, heartbeat in epoch.heartbeats().items() if heartbeat.may_be_alive
    }


def stays_silent(epoch: Epoch, seen: Heartbeats, *, accept_loss: bool = False) -> bool:
    """Whether all the processes in `seen` are dead. For one on another host this takes a lease.

    For a node with a private part it takes an ssh fetch, which also brings the node's files back.
    """
    from matrix.cluster.recovery.private_parts import fetch_private_parts

    shared = _in_shared_directory(seen)
    if any(heartbeat.is_local for heartbeat in shared.values()):
        return False
    if shared:
        timing = Timing(epoch.settings().lease_s)
        patience = Patience(timing.silence_s)
        while not patience.has_run_out():
            time.sleep(timing.ping_s / 10)
            if _in_shared_directory(living(epoch)) != shared:
                return False
    return shared == seen or fetch_private_parts(epoch, accept_loss=accept_loss)


def _in_shared_directory(seen: Heartbeats) -> Heartbeats:
    return {name: heartbeat for name, heartbeat in seen.items() if not heartbeat.has_private_part}


class LivenessWatch:
    """Like `stays_silent`, for a caller that cannot wait: each call builds on the earlier ones."""

    def __init__(self, silence_s: float) -> None:
        self._silence_s = silence_s
        self._first_seen: dict[Heartbeat, float] = {}

    def not_silent(self, seen: Heartbeats) -> Heartbeats:
        now = time.monotonic()
        self._first_seen = {
            heartbeat: self._first_seen.get(heartbeat, now) for heartbeat in seen.values()
        }
        return {
            name: heartbeat
            for name, heartbeat in seen.items()
            if heartbeat.is_local
            or heartbeat.has_private_part
            or now - self._first_seen[heartbeat] < self._silence_s
        }
