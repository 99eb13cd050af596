"""Resource stealing, the host's side: lends cores to other nodes' gangs and runs their pieces.

A reservation lasts until its holder ends it or leaves the view, so it needs no lease of its own.
A claim holds nothing: it only keeps later comers from taking room as that comes free, which is why
claims cannot deadlock.
"""

import math
from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from matrix.model.job import JobSpec
from matrix.model.launcher_messages import Ended, Seat
from matrix.model.outcome import Outcome
from matrix.model.peer_messages import (
    Abort,
    Offer,
    PieceEnded,
    PieceStarted,
    Relay,
    Reserve,
    Start,
    ToHost,
    Unreserve,
    Vacant,
)
from matrix.model.resources import CORES, Amount
from matrix.node.context import Context
from matrix.node.local.backfill import Room
from matrix.planning.backfill import Hold


class Guest:
    """One gang's standing on this node: a question, a claim, a reservation or a running piece."""

    def __init__(self, pieces: "Pieces", context: Context, holder: str, request: Reserve) -> None:
        self._pieces = pieces
        self._context = context
        self.holder = holder
        self.incarnation = context.peers.view.by_name[holder].incarnation
        self.request = request
        self.job, self.group = request.rank[1], request.group
        self.launcher = 0
        self.is_unanswered = True
        self.claim = Amount()
        self.not_before = 0.0
        self.is_vacant = False
        self.seat: Seat | None = None
        self.need = Amount()
        self.spec: JobSpec | None = None
        """Set by the first Start: the reservation is then part of a gang."""
        self.attempt: int | None = None
        self.until = math.inf
        self.is_orphan = False
        self._piece = 0
        self._ending: tuple[Literal["finished", "interrupted", "lost"], Outcome | None]

    @property
    def place(self) -> tuple[int, ...]:
        """In the node's line. A claim goes before every task of its priority."""
        priority, job, position = self.request.rank
        return priority, int(not self.claim.counts), job, position

    def ranks_need(self, ranks: int) -> Amount:
        return self.request.demand.need(ranks, self._context.ledger.capacity)

    def release(self) -> None:
        if self.seat is not None:
            self._context.ledger.release(self.seat)
        self.seat, self.need = None, Amount()

    def start(self, start: Start) -> None:
        context, team = self._context, start.attempt.team
        assert team is not None and self.seat is not None
        self._piece = team.here
        if start.spec is not None:
            self.spec, self.claim = start.spec, Amount()
            self.release()
            self.need = self.ranks_need(team.pieces[team.here].ranks)
            self.seat = context.ledger.take(self.need)
        assert self.spec is not None
        self._ending = ("interrupted", None)
        # The other pieces are starting, so a seat that was promised is honoured while draining.
        if not context.may_launch:
            self._report()
            return
        self.attempt = next(context.runs.ids)
        self.until = context.peers.agenda.now + (self.spec.timeout_s or math.inf)
        self.launcher = context.launchers.least_busy_first()[0]
        context.launchers.feed(
            self, self.spec, [self.seat], [replace(start.attempt, id=self.attempt)]
        )

    def abort(self, *, at_once: bool = False) -> None:
        if self.attempt is not None:
            self._context.launchers.kill(self.attempt, at_once=at_once)

    def on_started(self, attempt: int, started: float) -> None:
        if self._piece == 0:
            self._tell(PieceStarted(self.request.gang, started))

    def on_relay(self, attempt: int, piece: int, data: bytes) -> None:
        self._tell(Relay(self.request.gang, self._piece, piece, data, to_holder=True))

    def on_ended(self, ended: Ended) -> None:
        self.attempt = None
        # The signal that stops this node may have reached the piece before our Kill.
        is_interrupted = ended.interrupted or self._context.runs.is_stopping
        self._ending = ("interrupted" if is_interrupted else "finished", ended.outcome)

    def on_returned(self, attempt: int) -> None:
        self.attempt = None

    def on_lost(self, attempt: int) -> None:
        self.attempt = None
        self._ending = ("lost", None)

    def on_freed(self, seat: Seat) -> None:
        """The launcher is done with the seat, which stays the gang's."""
        self.until = math.inf
        if self.is_orphan:
            self._pieces.dismiss(self)
        else:
            self._report()

    def _report(self) -> None:
        pressure = self._pieces.pressure_on(self)
        self._tell(PieceEnded(self.request.gang, self._piece, *self._ending, pressure))

    def _tell(self, parcel: PieceStarted | PieceEnded | Relay) -> None:
        if not self.is_orphan:
            self._context.peers.send(self.holder, parcel)


class Pieces:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._peers = context.peers
        self._guests: dict[tuple[str, int, int], Guest] = {}
        self._dying = context.peers.agenda.alarm(lambda: None)

    def __bool__(self) -> bool:
        return any(guest.seat for guest in self._guests.values())

    @property
    def has_dying_orphans(self) -> bool:
        """Pieces of a departed holder still run, so their task must not be requeued yet.

        All recovery waits for this, so one that SIGKILL has not ended within a lease is given up.
        """
        return self._dying.is_set and any(guest.is_orphan for guest in self._guests.values())

    def on_view(self) -> None:
        for guest in list(self._guests.values()):
            if not (guest.is_orphan or self._peers.view.has(guest.holder, guest.incarnation)):
                self._dying.set(self._peers.cluster.lease_s)
                guest.is_orphan = True
                if guest.attempt is None:
                    self.dismiss(guest)
                guest.abort(at_once=True)

    def stop(self) -> None:
        for guest in self._guests.values():
            guest.abort()

    def dismiss(self, guest: Guest) -> None:
        guest.release()
        del self._guests[guest.holder, guest.incarnation, guest.request.gang]

    def on_parcel(self, holder: str, parcel: ToHost | Relay) -> None:
        key = (holder, self._peers.view.by_name[holder].incarnation, parcel.gang)
        guest = self._guests.get(key)
        if guest is None:
            if isinstance(parcel, Reserve):
                self._guests[key] = Guest(self, self._context, holder, parcel)
            return
        match parcel:
            case Reserve():
                guest.request, guest.is_unanswered = parcel, True
            case Unreserve(claim=0):
                self.dismiss(guest)
            case Unreserve():
                guest.release()
                guest.claim = guest.ranks_need(parcel.claim)
                guest.not_before = self._peers.agenda.now + parcel.horizon_s
                guest.is_unanswered = guest.is_vacant = False
            case Start():
                guest.start(parcel)
            case Abort():
                guest.abort()
            case Relay() if guest.attempt is not None:
                self._context.launchers.relay(guest.attempt, parcel.source, parcel.data)

    def in_line(self) -> list[Guest]:
        return [
            g for g in self._guests.values() if g.is_unanswered or (g.claim.counts and not g.seat)
        ]

    def serve(self, guest: Guest, room: Room) -> None:
        if guest.is_unanswered:
            self._offer(guest, room)
        if guest.claim.counts and guest.seat is None:
            was_vacant = guest.is_vacant
            guest.is_vacant = self._context.is_accepting and room.available() // guest.claim > 0
            if guest.is_vacant and not was_vacant:
                self._peers.send(guest.holder, Vacant(guest.request.gang))
            room.keep(guest.claim, guest.not_before)

    def _offer(self, guest: Guest, room: Room) -> None:
        context, request = self._context, guest.request
        capacity = context.ledger.capacity
        ranks = attainable = 0
        wait_s = 0.0
        if context.is_accepting and not context.starvation.is_set:
            ranks = request.demand.ranks_within(room.available(), capacity)
            attainable = max(ranks, request.demand.ranks_within(self._attainable(guest), capacity))
            wait_s = room.wait_s(guest.ranks_need(attainable)) if attainable > ranks else 0.0
        free_cores = room.available()[CORES] * context.is_accepting
        if ranks:
            guest.need = guest.ranks_need(ranks)
            guest.seat = room.take(guest.need)
        guest.is_unanswered = False
        port = context.free_port() if ranks else 0
        offer = Offer(request.gang, request.round, ranks, attainable, wait_s, free_cores, port)
        self._peers.send(guest.holder, offer)

    def _attainable(self, guest: Guest) -> Amount:
        """All that is not held or claimed by those who go before it."""
        if self._is_outranked_here(guest):
            return Amount()
        left = self._context.ledger.capacity
        rank = guest.request.rank
        for other in self._guests.values():
            if other.spec is not None and other.request.rank[:2] <= rank[:2]:
                left -= other.need
            elif other is not guest and other.request.rank < rank:
                left -= other.claim
        return left

    def _is_outranked_here(self, guest: Guest) -> bool:
        return any(rank[0] < guest.request.rank[0] for rank in self._local_ranks())

    def _local_ranks(self) -> Iterator[tuple[int, int]]:
        """The rank of the first of this node's own jobs that waits for a seat."""
        for share in self._context.shares.ready:
            if share.need is not None and self._context.permits.startable(share) > 0:
                yield share.rank
                return

    def pressure_on(self, guest: Guest) -> Literal["none", "wanted", "outranked"]:
        claims = [other.request.rank[:2] for other in self._guests.values() if other.claim.counts]
        is_claimed = any(rank < guest.request.rank[:2] for rank in claims)
        if is_claimed or self._is_outranked_here(guest) or not self._context.is_accepting:
            return "outranked"
        return "wanted" if any(self._local_ranks()) else "none"

    def holds(self) -> Iterator[Hold]:
        return (Hold(guest.until, guest.need) for guest in self._guests.values() if guest.seat)
