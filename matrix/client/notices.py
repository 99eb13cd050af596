"""Tells the user which nodes the cluster has lost, and what it is waiting for."""

from collections.abc import Callable
from pathlib import Path

from matrix.client.log import log
from matrix.cluster.diagnosis import stranded_on
from matrix.formats.places import Place, by_number, spelled
from matrix.formats.wording import duration
from matrix.peers import place_of, places_in
from zht.messages import Health, Stall
from zht.view import Departure, View

FIRST_NOTICE_S = 3.0
"""A wait is told once it has lasted this long, and again each time that its length has doubled."""


class Notices:
    def __init__(self, cluster_dir: Path, *, is_shared: bool) -> None:
        self.tell: Callable[[str], None] = lambda notice: log.warning("matrix: %s", notice)
        self._cluster_dir = cluster_dir
        self._is_shared = is_shared
        self._told_stall: Stall | None = None
        self._told_failover = 0

    def on_view(self, before: View, view: View) -> None:
        """There may have been other views between the two."""
        lost = []
        for gone in view.departed:
            if gone.lost and before.has(gone.member.name, gone.member.incarnation):
                if notice := eviction_notice(gone, view):
                    self.tell(notice)
                else:
                    lost.append(gone.member)
        names = {member.name for member in lost}
        needs_rescue = self._is_shared and any(map(names.issuperset, before.copies))
        if lost and (needs_rescue or before.is_failover or before.failovers != view.failovers):
            was, its = ("were", "their") if lost[1:] else ("was", "its")
            stores = f" from {its} {'stores' if lost[1:] else 'store'}" * needs_rescue
            self.tell(
                f"{spelled(map(place_of, lost))} {was} lost. The cluster goes on{stores}, and "
                f"{its} tasks run again."
            )

    def on_health(self, view: View, health: Health) -> None:
        if view.is_failover and view.number != self._told_failover:
            self._told_failover = view.number
            self.tell(failover_notice(view))
        told, worst = self._told_stall, next(iter(health.worst.values()), None)
        if worst is None:
            # The voters hear of a rescue a little after the view that begins it.
            if told is not None and not view.stranded:
                self._told_stall = None
                self.tell("the wait is over, and the cluster goes on")
            return
        if worst.cause in ("rescue", "lost") and not view.stranded:
            return
        due_s = 0.0 if worst.cause in ("full", "lost") else FIRST_NOTICE_S
        if told is not None and told.cause == worst.cause:
            due_s = max(2 * told.seconds, 10 * FIRST_NOTICE_S)
        if worst.seconds >= due_s:
            self._told_stall = worst
            self.tell(self._describe(view, health, worst))

    def _describe(self, view: View, health: Health, worst: Stall) -> str:
        known, waited = places_in(view), duration(worst.seconds)
        names = (name for name, stall in health.worst.items() if stall.cause == worst.cause)
        places = [known.get(name, Place(name)) for name in names]
        match worst.cause:
            case "full":
                return (
                    f"the cluster is paused until there is space: {worst.detail}.\n"
                    "Nothing is lost. Delete some files, or a finished job with `matrix forget "
                    f"JOB`. Large output is under {self._cluster_dir / 'output'}, by job."
                )
            case "application":
                return f"{spelled(places[:1])} has waited {waited} to {worst.detail}"
            case "rescue":
                return f"copying the records of {stranded_on(view)} has taken {waited} so far"
            case "lost":
                return f"some records of {stranded_on(view)} cannot be read. Trying again."
        places.sort(key=lambda place: by_number(place.node))
        others = " and others" * (health.stalled > len(health.worst))
        return (
            f"waiting for the file system of {self._cluster_dir}, which has not answered "
            f"{spelled(places)}{others} for {waited}"
        )


def notices_of(view: View) -> list[str]:
    """What a list of a running cluster's nodes leaves unsaid."""
    latest = {gone.member.name: gone for gone in view.departed}
    absent = (gone for name, gone in latest.items() if name not in view.by_name)
    notices = [notice for gone in absent if (notice := eviction_notice(gone, view))]
    if view.is_failover:
        notices.append(failover_notice(view))
    if any(view.learners[partition] for partition in view.stranded):
        notices.append(f"the cluster has yet to copy some records of {stranded_on(view)}")
    return notices


def failover_notice(view: View) -> str:
    [voter] = view.voters.values()
    return (
        f"too many nodes are silent for a majority, so {place_of(voter)} goes on without one. "
        "Results wait until it has evicted those nodes."
    )


def eviction_notice(gone: Departure, view: View) -> str | None:
    """None, unless the node was evicted although it was alive."""
    if gone.is_hung:
        why, when = "its file system hung", "the file system answers"
    elif gone.apart_from:
        known = places_in(view)
        others = spelled(known.get(name, Place(name)) for name in gone.apart_from)
        why, when = f"it and {others} cannot reach each other", "they can"
    else:
        return None
    return (
        f"{place_of(gone.member)} was evicted because {why}. Its tasks run again on the other "
        f"nodes, and it joins again if {when}."
    )
