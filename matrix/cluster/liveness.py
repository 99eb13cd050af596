"""Which of an epoch's processes are alive.

Unreachable is not down: a process on another host is dead only after its beat has stood still.
That is timed by the watcher's clock alone.
"""

import time

from matrix.cluster.recovery.private_parts import gather
from matrix.daemon.epoch import Epoch
from matrix.daemon.heartbeat import Beat
from zht.effects import Timing

POLL_S = 0.02

Beats = dict[str, Beat]


def living(epoch: Epoch) -> Beats:
    """The epoch's processes that may be alive, as far as one look can tell."""
    return {name: beat for name, beat in epoch.beats().items() if beat.may_be_alive}


def stays_silent(epoch: Epoch, seen: Beats, *, accept_loss: bool = False) -> bool:
    """Whether all that were `seen` are dead. Proving that of another host takes a lease.

    Of a node that is away it takes a visit, which brings its files home.
    """
    beating = _beating(seen)
    if any(beat.is_local for beat in beating.values()):
        return False
    if beating:
        timing = Timing(epoch.settings().lease_s)
        deadline = time.monotonic() + timing.silence_s
        while time.monotonic() < deadline:
            time.sleep(timing.ping_s / 10)
            if _beating(living(epoch)) != beating:
                return False
    return beating == seen or gather(epoch, accept_loss=accept_loss)


def _beating(seen: Beats) -> Beats:
    return {name: beat for name, beat in seen.items() if not beat.is_away}


class Vigil:
    """For a watcher that cannot stop to wait: each look builds on the ones before."""

    def __init__(self, silence_s: float) -> None:
        self._silence_s = silence_s
        self._first_seen: dict[Beat, float] = {}

    def not_silent(self, seen: Beats) -> Beats:
        now = time.monotonic()
        self._first_seen = {beat: self._first_seen.get(beat, now) for beat in seen.values()}
        return {
            name: beat
            for name, beat in seen.items()
            if beat.is_local or beat.is_away or now - self._first_seen[beat] < self._silence_s
        }
