"""Chooses a new epoch's time, and finds where each host's boot clock stands in it."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from matrix.daemon.clock import NOTEWORTHY_S, ClusterClock, measure_lead
from matrix.daemon.epoch import Epoch
from matrix.formats.wording import duration, first_few, offset

MAX_LEAD_S = 2 * 86400.0
"""Beyond any mistake of time zone. One start under an absurd date must not set all later ones."""
_AT_ONCE = 8
"""More threads would wait for each other, and so lengthen the round trips."""


def choose_clock(last: Epoch | None, say: Callable[[str], None]) -> ClusterClock:
    """This host's wall clock, unless that would put the new epoch before the end of `last`."""
    clock = ClusterClock.of_wall_clock()
    heartbeats = last.heartbeats().values() if last else ()
    latest = max(heartbeats, key=lambda heartbeat: heartbeat.time, default=None)
    if last is None or latest is None or (behind_s := latest.time - clock.now) <= 0:
        return clock
    what = f"this host's clock is {duration(behind_s)} behind the time of the last cluster here"
    if behind_s > MAX_LEAD_S:
        say(f"{what}. MATRIX goes by this host's, so a continued job's times will be out of order.")
        return clock
    if behind_s > NOTEWORTHY_S:
        say(f"{what}. MATRIX's times go on from that, so that they stay in order.")
    # A daemon that crashed had run on after its last heartbeat.
    unseen_s = 0.0 if latest.has_stopped else last.settings().lease_s
    return ClusterClock.showing(latest.time + unseen_s)


class HostClock(NamedTuple):
    host: str
    own_boot_time: float
    """By the host's wall clock."""
    read: Callable[[], float]
    """Asks the host for its boot clock, or raises OSError."""


def boot_times(
    clock: ClusterClock, hosts: Mapping[str, HostClock], say: Callable[[str], None]
) -> dict[str, float]:
    """By node, its `NodeSettings.boot_time`."""
    ours = ClusterClock.of_wall_clock().boot_time
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        errors = dict(zip(hosts, threads.map(partial(_error_s, ours), hosts.values()), strict=True))
    if unread := [hosts[name].host for name, error_s in errors.items() if error_s is None]:
        say(f"cannot read the clock of {first_few(unread)}, so it is taken to be right.")
    if wrong := [
        f"{hosts[name].host} is {offset(error_s)}"
        for name, error_s in errors.items()
        if error_s and abs(error_s) > NOTEWORTHY_S
    ]:
        say(f"some clocks differ from this host's, and MATRIX allows for it: {first_few(wrong)}")
    return {
        name: host.own_boot_time - (errors[name] or 0) + (clock.boot_time - ours)
        for name, host in hosts.items()
    }


def _error_s(our_boot_time: float, host: HostClock) -> float | None:
    """How far the host's wall clock is ahead of ours."""
    expected_s = our_boot_time - host.own_boot_time
    try:
        return measure_lead(host.read, expected_s) - expected_s
    except OSError:
        return None
