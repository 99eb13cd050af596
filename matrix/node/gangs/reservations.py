"""Resource stealing on the nodes that lend cores: all the gangs that have or want some of this one.

A reservation lasts until its holder ends it or leaves the view, so it needs no lease of its own.
"""

from collections.abc import Callable, Iterator
from functools import partial

from matrix.model.peer_messages import (
    AbortPiece,
    FromHolder,
    JobPrecedence,
    PieceToPiece,
    Pressure,
    Reserve,
    StartPiece,
    Unreserve,
)
from matrix.model.resources import Amount
from matrix.node.events import EventLog
from matrix.node.gangs.reservation import RemoteReservation
from matrix.node.local.launchers import Launchers
from matrix.node.local.slots import SlotAllocator
from matrix.node.local.waiting import WaitingTasks
from matrix.node.queues.permits import Permits
from matrix.node.queues.run_queues import RunQueues
from matrix.node.state import NodeState
from matrix.node.values import NodeValues
from matrix.peers import Peers
from matrix.planning.backfill import Usage


class Reservations:
    def __init__(
        self,
        peers: Peers,
        state: NodeState,
        events: EventLog,
        attempt_ids: Iterator[int],
        slots: SlotAllocator,
        launchers: Launchers,
        queues: RunQueues,
        permits: Permits,
        values: NodeValues,
        waiting: WaitingTasks,
        free_port: Callable[[], int],
    ) -> None:
        self._peers = peers
        self._state = state
        self._waiting = waiting
        self._queues = queues
        self._permits = permits
        self._new = partial(
            RemoteReservation,
            peers,
            state,
            events,
            attempt_ids,
            slots,
            launchers,
            values,
            free_port,
            self,
        )
        self._all: dict[tuple[str, int, int], RemoteReservation] = {}
        """By holder, the holder's incarnation, and gang."""
        self._orphans_deadline = peers.clock.timer(lambda: None)

    def __bool__(self) -> bool:
        return any(self.usage())

    @property
    def has_dying_orphans(self) -> bool:
        """Pieces of a departed holder still run, so their task must not be requeued yet.

        All recovery waits for this, so a piece that SIGKILL has not ended in a lease is given up.
        """
        return self._orphans_deadline.is_set and any(one.is_orphan for one in self._all.values())

    def usage(self) -> Iterator[Usage]:
        return filter(None, (reservation.usage for reservation in self._all.values()))

    def waiting(self) -> list[RemoteReservation]:
        return [reservation for reservation in self._all.values() if reservation.is_waiting]

    def on_view(self) -> None:
        for one in list(self._all.values()):
            if not (one.is_orphan or self._peers.view.has(one.holder, one.incarnation)):
                self._orphans_deadline.set(self._peers.cluster.lease_s)
                one.on_holder_left()

    def kill_all(self) -> None:
        for reservation in self._all.values():
            reservation.kill("stop")

    def on_message(self, holder: str, message: FromHolder | PieceToPiece) -> None:
        key = (holder, self._peers.view.by_name[holder].incarnation, message.gang)
        if (reservation := self._all.get(key)) is None:
            if isinstance(message, Reserve):
                self._all[key] = self._new(holder, message)
            return
        match message:
            case Reserve():
                reservation.on_reserve(message)
            case Unreserve():
                reservation.on_unreserve(message)
            case StartPiece():
                reservation.on_start(message)
            case AbortPiece():
                reservation.kill("gang")
            case PieceToPiece():
                reservation.on_forwarded_from_holder(message)

    def remove(self, reservation: RemoteReservation) -> None:
        del self._all[reservation.holder, reservation.incarnation, reservation.gang]

    def attainable_by(self, reservation: RemoteReservation) -> Amount:
        """What a claim would get in the end: all that nothing before it has or claims.

        What a waiting task keeps may never come: the claims could hold up its children anywhere.
        """
        if self._has_local_work_of_higher_priority(reservation):
            return Amount()
        left, precedence = self._waiting.not_kept(), reservation.precedence
        for other in self._all.values():
            if other.is_in_gang and other.precedence.of_job <= precedence.of_job:
                left -= other.reserved
            elif other is not reservation and other.precedence < precedence:
                left -= other.claim
        return left

    def pressure_on(self, reservation: RemoteReservation) -> Pressure:
        ours = reservation.precedence.of_job
        if (
            any(one.has_claim and one.precedence.of_job < ours for one in self._all.values())
            or self._has_local_work_of_higher_priority(reservation)
            or self._queues.reclaims
            or not self._state.is_accepting
        ):
            return "outranked"
        return "wanted" if self._first_local_job() else "none"

    def _has_local_work_of_higher_priority(self, reservation: RemoteReservation) -> bool:
        first = self._first_local_job()
        return bool(first and first.negated_priority < reservation.precedence.negated_priority)

    def _first_local_job(self) -> JobPrecedence | None:
        """The first of this node's own jobs that waits for a slot."""
        for queue in self._queues.ready:
            if queue.need is not None and self._permits.startable(queue) > 0:
                return queue.precedence
        return None
