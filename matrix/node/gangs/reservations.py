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
from matrix.model.launcher_messages import Ended, Slot
from matrix.model.outcome import Outcome
from matrix.model.peer_messages import (
    AbortPiece,
    ClaimReady,
    Offer,
    PieceEnded,
    PieceStarted,
    Relay,
    Reserve,
    StartPiece,
    ToHost,
    Unreserve,
)
from matrix.model.resources import CORES, Amount
from matrix.node.context import Context
from matrix.node.local.backfill import BackfillWindow
from matrix.planning.backfill import Usage


class RemoteReservation:
    """One gang's standing on this node: a question, a claim, a reservation or a running piece."""

    def __init__(
        self, pieces: "Reservations", context: Context, holder: str, request: Reserve
    ) -> None:
        self._pieces = pieces
        self._context = context
        self.holder = holder
        self.incarnation = context.peers.view.by_name[holder].incarnation
        self.request = request
        self.job, self.group = request.precedence[1], request.group
        self.launcher = 0
        self.is_unanswered = True
        self.claim = Amount()
        self.not_before = 0.0
        self.is_vacant = False
        self.slot: Slot | None = None
        self.need = Amount()
        self.spec: JobSpec | None = None
        """Set by the first StartPiece: the reservation is then part of a gang."""
        self.attempt: int | None = None
        self.until = math.inf
        self.is_orphan = False
        self._piece = 0
        self._ending: tuple[Literal["finished", "interrupted", "lost"], Outcome | None]

    @property
    def place(self) -> tuple[int, ...]:
        """In the node's line. A claim goes before every task of its priority."""
        priority, job, position = self.request.precedence
        return priority, int(not self.claim.counts), job, position

    def ranks_need(self, ranks: int) -> Amount:
        return self.request.demand.need(ranks, self._context.ledger.capacity)

    def release(self) -> None:
        if self.slot is not None:
            self._context.ledger.release(self.slot)
        self.slot, self.need = None, Amount()

    def start(self, start: StartPiece) -> None:
        context, rank_map = self._context, start.attempt.rank_map
        assert rank_map is not None and self.slot is not None
        self._piece = rank_map.here
        if start.spec is not None:
            self.spec, self.claim = start.spec, Amount()
            self.release()
            self.need = self.ranks_need(rank_map.pieces[rank_map.here].ranks)
            self.slot = context.ledger.take(self.need)
        assert self.spec is not None
        self._ending = ("interrupted", None)
        # The other pieces are starting, so a slot that was promised is honoured while draining.
        if not context.may_launch:
            self._report()
            return
        self.attempt = next(context.runs.ids)
        self.until = context.peers.clock.now + (self.spec.timeout_s or math.inf)
        self.launcher = context.launchers.least_busy_first()[0]
        context.launchers.feed(
            self, self.spec, [self.slot], [replace(start.attempt, id=self.attempt)]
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

    def on_freed(self, slot: Slot) -> None:
        """The launcher is done with the slot, which stays the gang's."""
        self.until = math.inf
        if self.is_orphan:
            self._pieces.dismiss(self)
        else:
            self._report()

    def _report(self) -> None:
        pressure = self._pieces.pressure_on(self)
        self._tell(PieceEnded(self.request.gang, self._piece, *self._ending, pressure))

    def _tell(self, message: PieceStarted | PieceEnded | Relay) -> None:
        if not self.is_orphan:
            self._context.peers.send(self.holder, message)


class Reservations:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._peers = context.peers
        self._guests: dict[tuple[str, int, int], RemoteReservation] = {}
        self._dying = context.peers.clock.timer(lambda: None)

    def __bool__(self) -> bool:
        return any(guest.slot for guest in self._guests.values())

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

    def dismiss(self, guest: RemoteReservation) -> None:
        guest.release()
        del self._guests[guest.holder, guest.incarnation, guest.request.gang]

    def on_message(self, holder: str, message: ToHost | Relay) -> None:
        key = (holder, self._peers.view.by_name[holder].incarnation, message.gang)
        guest = self._guests.get(key)
        if guest is None:
            if isinstance(message, Reserve):
                self._guests[key] = RemoteReservation(self, self._context, holder, message)
            return
        match message:
            case Reserve():
                guest.request, guest.is_unanswered = message, True
            case Unreserve(claim=0):
                self.dismiss(guest)
            case Unreserve():
                guest.release()
                guest.claim = guest.ranks_need(message.claim)
                guest.not_before = self._peers.clock.now + message.horizon_s
                guest.is_unanswered = guest.is_vacant = False
            case StartPiece():
                guest.start(message)
            case AbortPiece():
                guest.abort()
            case Relay() if guest.attempt is not None:
                self._context.launchers.relay(guest.attempt, message.source, message.data)

    def in_line(self) -> list[RemoteReservation]:
        return [
            g for g in self._guests.values() if g.is_unanswered or (g.claim.counts and not g.slot)
        ]

    def serve(self, guest: RemoteReservation, room: BackfillWindow) -> None:
        if guest.is_unanswered:
            self._offer(guest, room)
        if guest.claim.counts and guest.slot is None:
            was_vacant = guest.is_vacant
            guest.is_vacant = self._context.is_accepting and room.available() // guest.claim > 0
            if guest.is_vacant and not was_vacant:
                self._peers.send(guest.holder, ClaimReady(guest.request.gang))
            room.keep(guest.claim, guest.not_before)

    def _offer(self, guest: RemoteReservation, room: BackfillWindow) -> None:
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
            guest.slot = room.take(guest.need)
        guest.is_unanswered = False
        port = context.free_port() if ranks else 0
        offer = Offer(request.gang, request.round, ranks, attainable, wait_s, free_cores, port)
        self._peers.send(guest.holder, offer)

    def _attainable(self, guest: RemoteReservation) -> Amount:
        """All that is not held or claimed by those who go before it."""
        if self._is_outranked_here(guest):
            return Amount()
        left = self._context.ledger.capacity
        precedence = guest.request.precedence
        for other in self._guests.values():
            if other.spec is not None and other.request.precedence[:2] <= precedence[:2]:
                left -= other.need
            elif other is not guest and other.request.precedence < precedence:
                left -= other.claim
        return left

    def _is_outranked_here(self, guest: RemoteReservation) -> bool:
        return any(
            precedence[0] < guest.request.precedence[0] for precedence in self._local_ranks()
        )

    def _local_ranks(self) -> Iterator[tuple[int, int]]:
        """The rank of the first of this node's own jobs that waits for a slot."""
        for share in self._context.shares.ready:
            if share.need is not None and self._context.permits.startable(share) > 0:
                yield share.precedence
                return

    def pressure_on(self, guest: RemoteReservation) -> Literal["none", "wanted", "outranked"]:
        claims = [
            other.request.precedence[:2] for other in self._guests.values() if other.claim.counts
        ]
        is_claimed = any(precedence < guest.request.precedence[:2] for precedence in claims)
        if is_claimed or self._is_outranked_here(guest) or not self._context.is_accepting:
            return "outranked"
        return "wanted" if any(self._local_ranks()) else "none"

    def holds(self) -> Iterator[Usage]:
        return (Usage(guest.until, guest.need) for guest in self._guests.values() if guest.slot)
