"""Asks the voters how the cluster is, and tells the user what it is waiting for.

Liveness travels over the network: while a voter has a lease, a client has no reason to look at the
cluster directory, which may be what everybody is waiting for.
"""

import logging
import math
from pathlib import Path

from msgspec import msgpack

from matrix.formats.places import Place, by_number, spelled
from matrix.formats.wording import duration
from matrix.peers import place_of, places_in
from zht.clock import Clock
from zht.messages import HEALTH, Health, Stall
from zht.net.calls import Answer, Caller
from zht.view import Member, View

ASK_S = 0.5
ANSWER_S = 1.0
FIRST_NOTICE_S = 3.0
"""A wait is told once it has lasted this long, and again each time that its length has doubled."""

log = logging.getLogger("matrix.client")
"""Notices for the user. Python prints them to standard error unless a program says otherwise."""


class HealthWatch:
    """Runs on a connection's thread. Any thread may read its two flags."""

    def __init__(self, clock: Clock, caller: Caller, view: View, cluster_dir: Path) -> None:
        self.is_in_doubt = False
        """The last voter asked did not answer, has no lease, or a partition has no home."""
        self.is_stalled = False
        """Some store waits for its file system, or for space. Requests may then take any time."""
        self._clock = clock
        self._caller = caller
        self._view = view
        self._cluster_dir = cluster_dir
        self._timer = clock.timer(self._ask)
        self._until = -math.inf
        self._is_asking = False
        self._failures = 0
        self._told: Stall | None = None

    def watch_for(self, seconds: float) -> None:
        self._until = max(self._until, self._clock.now + seconds)
        if not self._is_asking:
            self._ask()

    def _ask(self) -> None:
        self._is_asking = self._clock.now < self._until
        if self._is_asking:
            voters = list(self._view.voters)
            voter = voters[self._failures % len(voters)]
            self._caller.call(voter, HEALTH, b"", self._on_answer, timeout_s=ANSWER_S)

    def _on_answer(self, answer: Answer) -> None:
        self._timer.set(ASK_S)
        self.note_view()
        health = None if isinstance(answer, Exception) else msgpack.decode(answer, type=Health)
        has_homes = all(map(self._view.primary, range(self._view.partitions)))
        self.is_in_doubt = not (health and health.has_lease and has_homes)
        self._failures += self.is_in_doubt
        worst = next(iter(health.worst.values()), None) if health else None
        self.is_stalled = worst is not None and worst.cause != "application"
        if health:
            self._tell(health, worst)

    def note_view(self) -> None:
        before, view = self._view, self._caller.view or self._view
        self._view = view
        for gone in view.departed if view is not before else ():
            if gone.is_hung and before.has(gone.member.name, gone.member.incarnation):
                log.warning("matrix: %s", hung_notice(gone.member))

    def _tell(self, health: Health, worst: Stall | None) -> None:
        told = self._told
        if worst is None:
            self._told = None
            if told is not None:
                log.warning("matrix: the wait is over, and the cluster goes on")
            return
        due_s = 0.0 if worst.cause == "full" else FIRST_NOTICE_S
        if told is not None and told.cause == worst.cause:
            due_s = max(2 * told.seconds, 10 * FIRST_NOTICE_S)
        if worst.seconds >= due_s:
            self._told = worst
            log.warning("matrix: %s", self._describe(health, worst))

    def _describe(self, health: Health, worst: Stall) -> str:
        known = places_in(self._view)
        names = (name for name, stall in health.worst.items() if stall.cause == worst.cause)
        places = [known.get(name, Place(name)) for name in names]
        if worst.cause == "full":
            return (
                f"the cluster is paused until there is space: {worst.detail}.\n"
                "Nothing is lost. Delete some files, or a finished job with `matrix forget JOB`. "
                f"Large output is under {self._cluster_dir / 'output'}, by job."
            )
        waited = duration(worst.seconds)
        if worst.cause == "application":
            return f"{spelled(places[:1])} has waited {waited} to {worst.detail}"
        places.sort(key=lambda place: by_number(place.node))
        others = " and others" * (health.stalled > len(health.worst))
        return (
            f"waiting for the file system of {self._cluster_dir}, which has not answered "
            f"{spelled(places)}{others} for {waited}"
        )


def hung_notice(member: Member) -> str:
    return (
        f"{place_of(member)} was evicted because its file system hung. Its tasks run again on the "
        "other nodes, and it joins again if the file system answers."
    )
