"""Tells a waiting client, from the directory alone, when its cluster cannot go on, and why."""

import math
import re
import time
from contextlib import suppress

from matrix.cluster.liveness import Heartbeats, LivenessWatch, living
from matrix.daemon.epoch import Epoch
from matrix.formats.places import spelled
from matrix.model.errors import ClusterError
from matrix.peers import place_of, places_in
from zht.view import View

ERRORS_SHOWN = 5
_NODE_NAME = re.compile(r"(?<=^node )\S+")
_ADVICE = "`matrix down` and then `matrix up` continue the work."


class Stopped(ClusterError):
    """The cluster has stopped, or is about to."""


class Diagnosis:
    """A node on another host counts as dead once its heartbeat has stood still for `silence_s`."""

    def __init__(self, epoch: Epoch, silence_s: float) -> None:
        self._epoch = epoch
        self._lease_s = epoch.settings().lease_s
        self._is_part = epoch.is_part
        self._silence_s = silence_s
        self.forget()

    def forget(self) -> None:
        """The cluster has been heard from. On a full disk, heartbeats stand still all the same."""
        self._watch = LivenessWatch(self._silence_s)
        self._stuck_since = math.inf

    def check(self, view: View) -> None:
        """Raises if the cluster has stopped or cannot go on.

        A surviving node may answer long polls for ever, so answers do not prove that it can go on.
        """
        epoch = self._epoch
        if not (seen := living(epoch)):
            stopped = (
                f"the cluster in {epoch.cluster_dir} has stopped. Finished work is kept: "
                "`matrix up` continues the rest."
            )
            raise Stopped(with_logged_errors(stopped, epoch))
        # A member with a lease writes no heartbeat. If it is dead, the voters will evict it.
        alive = self._watch.not_silent(seen) | {
            name: heartbeat
            for name, heartbeat in seen.items()
            if name in view.by_name and name not in view.voters
        }
        if self._is_part or (reason := _why_stuck(view, alive)) is None:
            self._stuck_since = math.inf
            return
        # The nodes may be stopping one by one, or have agreed on a view that is not published yet.
        self._stuck_since = min(self._stuck_since, time.monotonic())
        if time.monotonic() - self._stuck_since > self._lease_s:
            stuck = f"the cluster in {epoch.cluster_dir} cannot go on: {reason}.\n{_ADVICE}"
            raise (Stopped if epoch.is_ordered_to_stop() else ClusterError)(
                with_logged_errors(stuck, epoch)
            )

    def unreachable(self, view: View) -> ClusterError:
        seen = living(self._epoch)
        alive = {name: heartbeat for name, heartbeat in seen.items() if name in view.by_name}
        silent = f"the cluster in {self._epoch.cluster_dir} does not answer"
        is_elsewhere = alive and not any(heartbeat.is_local for heartbeat in alive.values())
        if is_elsewhere and view.members[0].address.startswith("tcp://127."):
            return ClusterError(
                f"{silent}: it listens only to its own host, {view.members[0].host}. Use it from "
                "there, or start it with `matrix up --listen ADDRESS`."
            )
        where = ", ".join(f"{name} ({heartbeat})" for name, heartbeat in alive.items())
        return ClusterError(
            f"{silent}. It needs a majority of {_voters(view)}, and a copy of every "
            f"partition; still there may be {where or 'none'}.\n"
            f"If the others are gone for good, {_ADVICE}"
        )


def with_logged_errors(message: str, epoch: Epoch) -> str:
    """The message, followed by the errors that failed daemons have logged."""
    errors = epoch.logged_errors()[:ERRORS_SHOWN]
    with suppress(ClusterError):  # A damaged view may be what the errors are about.
        if errors and (view := epoch.view()):
            known = places_in(view)
            errors = [
                _NODE_NAME.sub(lambda node: str(known.get(node[0], node[0])), s) for s in errors
            ]
    return "\n  ".join([message, *errors])


def _voters(view: View) -> str:
    return f"its {len(view.voters)} {'voting ' * bool(view.council)}nodes"


def _why_stuck(view: View, alive: Heartbeats) -> str | None:
    """Why the cluster is stuck, if it is. That is final: no dead node returns within its epoch."""
    if not view.is_quorum(alive):
        dead = spelled(place_of(member) for member in view.members if member.name not in alive)
        return f"without {dead} it has no majority of {_voters(view)}"
    for copies in view.copies:
        if alive.keys().isdisjoint(copies):
            known = places_in(view)
            lost = " and ".join(str(known.get(name, name)) for name in copies)
            return f"it has lost {lost}, which had the only copies of some records"
    return None
