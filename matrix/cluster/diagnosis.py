"""Tells a waiting client, from the directory alone, when its cluster cannot go on, and why."""

import math
import re
import time
from collections.abc import Collection
from contextlib import suppress

from matrix.cluster.directory import Directory
from matrix.cluster.liveness import Heartbeats, LivenessWatch, Patience, living
from matrix.daemon.epoch import Epoch
from matrix.formats.places import Place, by_number, spelled
from matrix.formats.wording import duration
from matrix.model.errors import ClusterError
from matrix.peers import place_of, places_in
from zht.view import View

ERRORS_SHOWN = 5
_NODE_NAME = re.compile(r"(?<=^node )\S+")
_ADVICE = "`matrix down` and then `matrix up` continue the work."


class Stopped(ClusterError):
    """The cluster has stopped, or is about to."""


class RecordsLost(ClusterError):
    """No copy of some records can be read. The cluster goes on if a store is put back."""


class Diagnosis:
    """For a cluster with no shared directory, which needs a majority and a copy of each partition.

    A node on another host counts as dead once its heartbeat has stood still for `silence_s`.
    """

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

    def on_progress(self) -> None:
        """A voter has told of a stall or a recovery. Neither brings a dead node back."""

    def check(self, view: View, *, is_silent: bool) -> None:
        """Raises if the cluster has stopped or cannot go on. `is_silent`: no voter answers.

        A surviving node may answer long polls for ever, so answers do not prove that it can go on.
        """
        seen = self._living()
        alive = _with_non_voters(view, self._watch.not_silent(seen), seen)
        if self._is_part or (reason := _why_stuck(view, alive)) is None:
            self._stuck_since = math.inf
        elif self._has_lasted():
            raise self._stuck(reason)

    def _living(self) -> Heartbeats:
        if not (seen := living(self._epoch)):
            raise self._stopped()
        return seen

    def _has_lasted(self) -> bool:
        """The nodes may be stopping one by one, or have agreed on a view that is not published."""
        self._stuck_since = min(self._stuck_since, time.monotonic())
        return time.monotonic() - self._stuck_since > self._lease_s

    def _stopped(self, how: str = "") -> Stopped:
        # Under a policy, `matrix up` would run the tasks on the login node.
        has_policy = Directory(self._epoch.cluster_dir).has_policy
        who = "`matrix wait JOB` has the policy continue" if has_policy else "`matrix up` continues"
        stopped = (
            f"the cluster in {self._epoch.cluster_dir} has stopped{how}. Finished work is kept: "
            f"{who} the rest."
        )
        return Stopped(with_logged_errors(stopped, self._epoch))

    def _stuck(self, reason: str) -> ClusterError:
        epoch = self._epoch
        stuck = f"the cluster in {epoch.cluster_dir} cannot go on: {reason}.\n{_ADVICE}"
        kind = Stopped if epoch.is_ordered_to_stop() else ClusterError
        return kind(with_logged_errors(stuck, epoch))

    def give_up(self, view: View) -> ClusterError:
        """The error for a request that has waited for as long as it may."""
        return self.unreachable(view)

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
        return ClusterError(f"{silent}. {self._advice_for_silence(view, where or 'none')}")

    def _advice_for_silence(self, view: View, alive: str) -> str:
        return (
            f"It needs a majority of {_voters(view)}, and a copy of every partition; still there "
            f"may be {alive}.\nIf the others are gone for good, {_ADVICE}"
        )

    def records_lost(self, view: View, errors: list[str]) -> RecordsLost:
        lines = [
            f"the cluster in {self._epoch.cluster_dir} cannot go on: it has lost "
            f"{stranded_on(view)}, and no copy of some of their records can be read:",
            *(f"  {error}" for error in errors),
            "If you put one of these stores back, the cluster goes on by itself. If they are gone "
            "for good, `matrix down` and then `matrix up --accept-loss` go on with what is left.",
        ]
        return RecordsLost("\n".join(lines))


class SharedDiagnosis(Diagnosis):
    """For a cluster whose survivors fail over and rescue. Each step of that gets `patience_s`."""

    def __init__(self, epoch: Epoch, patience_s: float) -> None:
        self._patience_s = patience_s
        self._state: tuple[int, Collection[str]] = (0, ())
        # Half, so that a cluster that has died is known as such before a request gives up.
        super().__init__(epoch, patience_s / 2)

    def forget(self) -> None:
        super().forget()
        self._patience = Patience(self._patience_s)
        self._reason: str | None = None

    def on_progress(self) -> None:
        self.forget()

    def check(self, view: View, *, is_silent: bool) -> None:
        seen = self._living()
        # After a death, the nodes that it has left without a lease begin to write heartbeats.
        if (state := (view.number, set(seen))) != self._state:
            self._state = state
            self.forget()
        beating = self._watch.not_silent(seen)
        if beating or not is_silent:
            self._stuck_since = math.inf
        elif self._has_lasted():
            last = _spelled(view, view.by_name)
            raise self._stopped(f": {last} gave no sign of life for {duration(self._silence_s)}")
        alive = _with_non_voters(view, beating, seen)
        if alive and view.by_name.keys().isdisjoint(alive):
            self._reason = f"no member is alive, and {_spelled(view, alive)} cannot go on alone"
        elif reason := _why_stuck(view, alive):
            self._reason = f"{reason}, and it has not recovered in {duration(self._patience_s)}"
        else:
            self._reason, self._patience = None, Patience(self._patience_s)
        if (reason := self._reason) and self._patience.has_run_out():
            raise self._stuck(reason)

    def give_up(self, view: View) -> ClusterError:
        return self._stuck(reason) if (reason := self._reason) else self.unreachable(view)

    def _advice_for_silence(self, view: View, alive: str) -> str:
        return (
            f"Of its nodes, still there may be {alive}.\n"
            f"If this host can reach them, and they are not suspended, {_ADVICE}"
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


def stranded_on(view: View) -> str:
    """The evicted nodes whose stores have the only copies of some records."""
    return _spelled(view, {name for partition in view.stranded for name in view.copies[partition]})


def _spelled(view: View, names: Collection[str]) -> str:
    known = places_in(view)
    return spelled(known.get(name, Place(name)) for name in sorted(names, key=by_number))


def _with_non_voters(view: View, beating: Heartbeats, seen: Heartbeats) -> Heartbeats:
    """A member with a lease writes no heartbeat. If it is dead, the voters will evict it."""
    quiet = view.by_name.keys() - view.voters.keys()
    return beating | {name: heartbeat for name, heartbeat in seen.items() if name in quiet}


def _voters(view: View) -> str:
    return f"its {len(view.voters)} {'voting ' * bool(view.council)}nodes"


def _why_stuck(view: View, alive: Heartbeats) -> str | None:
    """Why the cluster needs a failover or a rescue, if it does."""
    if not view.is_quorum(alive):
        dead = spelled(place_of(member) for member in view.members if member.name not in alive)
        return f"without {dead} it has no majority of {_voters(view)}"
    for copies in view.copies:
        if alive.keys().isdisjoint(copies):
            known = places_in(view)
            lost = " and ".join(str(known.get(name, name)) for name in copies)
            return f"it has lost {lost}, which had the only copies of some records"
    return None
