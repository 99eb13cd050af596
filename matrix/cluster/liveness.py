"""Which of an epoch's processes are alive.

Unreachable is not down: a process on another host is dead only after its heartbeat has stood still.
That is timed by the watcher's clock alone.
"""

import time

from matrix.cluster.recovery.private_parts import gather
from matrix.daemon.epoch import Epoch
from matrix.daemon.heartbeat import Heartbeat
from zht.effects import Timing

POLL_S = 0.02

Heartbeats = dict[str, Heartbeat]


def living(epoch: Epoch) -> Heartbeats:
    """The epoch's processes that may be alive, as far as one look can tell."""
    return {
        name: heartbeat for name, heartbeat in epoch.heartbeats().items() if heartbeat.may_be_alive
    }


def stays_silent(epoch: Epoch, seen: Heartbeats, *, accept_loss: bool = False) -> bool:
    """Whether all that were `seen` are dead. Proving that of another host takes a lease.

    Of a node that is away it takes a visit, which brings its files home.
    """
    beating = _beating(seen)
    if any(heartbeat.is_local for heartbeat in beating.values()):
        return False
    if beating:
        timing = Timing(epoch.settings().lease_s)
        deadline = time.monotonic() + timing.silence_s
        while time.monotonic() < deadline:
            time.sleep(timing.ping_s / 10)
            if _beating(living(epoch)) != beating:
                return False
    return beating == seen or gather(epoch, accept_loss=accept_loss)


def _beating(seen: Heartbeats) -> Heartbeats:
    return {name: heartbeat for name, heartbeat in seen.items() if not heartbeat.is_away}


class LivenessWatch:
    """For a watcher that cannot stop to wait: each look builds on the ones before."""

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
            or heartbeat.is_away
            or now - self._first_seen[heartbeat] < self._silence_s
        }
