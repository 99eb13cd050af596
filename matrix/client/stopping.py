"""Waits for the daemons of a cluster that has been told to stop, or of a pilot that is leaving."""

import os
import signal
import time
from contextlib import suppress

from matrix.client.log import log
from matrix.client.session import Session
from matrix.cluster.liveness import POLL_S, Heartbeats, Patience, living, stays_silent
from matrix.daemon.epoch import Epoch
from matrix.formats.wording import first_few
from matrix.model.errors import ClusterError
from matrix.model.node_requests import Leave, Stop
from matrix.model.requests import CATALOGUE, Get
from matrix.model.settings import Pilot

STOP_S = 120.0
BRIEF_S = 3600.0
"""How long others wait for a cluster that is up only while commands write."""
_SLOW_STOP_S = 5.0


def await_stop(epoch: Epoch) -> None:
    patience, is_slow = Patience(STOP_S), False
    while not stays_silent(epoch, seen := living(epoch)):
        if patience.has_run_out():
            raise ClusterError(f"these daemons have not stopped: {_listed(seen)}")
        if not is_slow and patience.waited_s > _SLOW_STOP_S:
            is_slow = True
            if waiting := _kill_hung(epoch, seen):
                log.warning("matrix: waiting for these daemons to stop: %s", _listed(waiting))
        time.sleep(POLL_S / 4 + patience.waited_s / 50)


def await_brief(epoch: Epoch) -> None:
    patience, is_slow = Patience(BRIEF_S), False
    while not stays_silent(epoch, seen := living(epoch)):
        if patience.has_run_out():
            raise ClusterError(f"a command has kept {epoch.cluster_dir} to itself: {_listed(seen)}")
        if not is_slow and patience.waited_s > _SLOW_STOP_S:
            is_slow = True
            log.warning("matrix: waiting for other commands to finish writing: %s", _listed(seen))
        time.sleep(POLL_S + min(patience.waited_s / 50, 1))


def retire(session: Session, pilot: Pilot) -> None:
    """End the pilot as SIGTERM to its daemons would, and wait until they have gone."""
    session.ask_nodes(Leave(), nodes=session.nodes_of(pilot) & session.view.by_name.keys())
    await_departure(session, pilot)


def await_departure(session: Session, pilot: Pilot) -> None:
    """A daemon on another host that was killed never says so. Its eviction has to do."""
    nodes, patience = session.nodes_of(pilot), Patience(STOP_S)
    while seen := {name: one for name, one in living(session.epoch).items() if name in nodes}:
        lost = {gone.member.name for gone in session.view.departed if gone.lost}
        if all(name in lost - session.view.by_name.keys() for name in seen):
            return
        if patience.has_run_out():
            raise ClusterError(f"these daemons have not stopped: {_listed(seen)}")
        with suppress(ClusterError):  # An answer brings the latest view with it.
            session.send(CATALOGUE, Get(b""), 5 * POLL_S).result()
        time.sleep(POLL_S + patience.waited_s / 20)


def await_silence(session: Session) -> None:
    """To `await_stop`, a daemon on another host whose file system hangs seems to have stopped."""
    patience = Patience(STOP_S)
    while (seen := living(session.epoch)) and session.hears_from(seen):
        if patience.has_run_out():
            raise ClusterError(f"some of these daemons have not stopped: {_listed(seen)}")
        session.ask_nodes(Stop())
        time.sleep(POLL_S)


def _kill_hung(epoch: Epoch, seen: Heartbeats) -> Heartbeats:
    """Returns the rest. A node that was evicted as hung is deaf, and has no task or record."""
    rest = dict(seen)
    if view := epoch.view():
        hung = {gone.member.name for gone in view.departed if gone.is_hung} - view.by_name.keys()
        for name in hung & seen.keys():
            if seen[name].is_local and seen[name].owns_process:
                log.warning("matrix: killing %s, whose file system still hangs", name)
                with suppress(ProcessLookupError):
                    os.kill(rest.pop(name).pid, signal.SIGKILL)
    return rest


def _listed(seen: Heartbeats) -> str:
    return first_few([f"{name} ({heartbeat})" for name, heartbeat in seen.items()])
