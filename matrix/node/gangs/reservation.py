"""One gang's standing on a node that lends it cores.

The gang's holder drives it:

    Reserve      we reserve what is free now, and answer with an Offer
    Unreserve    we release that; with a claim, the gang then waits in our queue for cores
    StartPiece   the reservation runs one piece of a task, and stays for the gang's next task
    AbortPiece   we kill that piece

A claim reserves nothing. It only keeps later comers from taking cores as they come free, which is
why claims cannot deadlock.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

from msgspec.structs import replace

from matrix.model.events import Killed, KillReason
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import Attempt, Ended, Slot
from matrix.model.outcome import Outcome, Stamps
from matrix.model.peer_messages import (
    ClaimReady,
    Offer,
    PieceEnded,
    PieceEnding,
    PieceStarted,
    PieceToPiece,
    Pressure,
    Reserve,
    StartPiece,
    TaskPrecedence,
    Unreserve,
)
from matrix.model.resources import CORES, Amount
from matrix.node.events import EventLog
from matrix.node.local.backfill import BackfillWindow
from matrix.node.local.launchers import Launchers
from matrix.node.local.slots import SlotAllocator
from matrix.node.state import NodeState
from matrix.node.values import NodeValues, not_kept_line
from matrix.peers import Peers
from matrix.planning.backfill import Usage


class Competition(Protocol):
    """What a reservation must know about the other work that wants this node."""

    def attainable_by(self, reservation: "RemoteReservation") -> Amount: ...

    def pressure_on(self, reservation: "RemoteReservation") -> Pressure: ...

    def remove(self, reservation: "RemoteReservation") -> None: ...


class RemoteReservation:
    def __init__(
        self,
        peers: Peers,
        state: NodeState,
        events: EventLog,
        attempt_ids: Iterator[int],
        slots: SlotAllocator,
        launchers: Launchers,
        values: NodeValues,
        free_port: Callable[[], int],
        competition: Competition,
        holder: str,
        request: Reserve,
    ) -> None:
        self._peers = peers
        self._state = state
        self._events = events
        self._attempt_ids = attempt_ids
        self._slots = slots
        self._launchers = launchers
        self._values = values
        self._free_port = free_port
        self._competition = competition
        self.holder = holder
        self.incarnation = peers.view.by_name[holder].incarnation
        self.gang, self.job, self.group = request.gang, request.precedence.job, request.definition
        self.launcher = 0
        self.is_orphan = False
        """Its holder has left the cluster."""
        self._request = request
        self._is_unanswered = True

        self.claim = Amount()
        self._claim_not_before = 0.0
        self._is_claim_ready = False

        self.reserved = Amount()
        self._slot: Slot | None = None
        self._spec: JobSpec | None = None

        self._attempt: Attempt | None = None
        """While a launcher has it."""
        self._piece = 0
        self._latest_end = math.inf
        self._kill_reason: KillReason | None = None
        self._ending: PieceEnding = "interrupted"
        self._outcome: Outcome | None = None

    @property
    def precedence(self) -> TaskPrecedence:
        return self._request.precedence

    @property
    def has_claim(self) -> bool:
        return bool(self.claim.counts)

    @property
    def is_in_gang(self) -> bool:
        """Its holder has chosen it, and has started a piece on it."""
        return self._spec is not None

    @property
    def is_waiting(self) -> bool:
        """The next scheduling pass must serve it."""
        return self._is_unanswered or (self.has_claim and self._slot is None)

    @property
    def usage(self) -> Usage | None:
        return Usage(self._latest_end, self.reserved) if self._slot else None

    # What the holder says.

    def on_reserve(self, request: Reserve) -> None:
        self._request, self._is_unanswered = request, True

    def on_unreserve(self, request: Unreserve) -> None:
        self._release()
        if not request.claim:
            self._competition.remove(self)
            return
        self.claim = self._need(request.claim)
        self._claim_not_before = self._peers.clock.now + request.horizon_s
        self._is_unanswered = self._is_claim_ready = False

    def on_start(self, start: StartPiece) -> None:
        rank_map = start.attempt.rank_map
        assert rank_map is not None and self._slot is not None
        self._piece = rank_map.here
        if start.spec is not None:  # The gang's first task: keep no more than the piece needs.
            self._spec, self.claim = start.spec, Amount()
            need = self._need(rank_map.pieces[rank_map.here].ranks)
            self._hold(self._slots.shrink(self._slot, need))
        assert self._spec is not None
        self._ending, self._outcome, self._kill_reason = "interrupted", None, None
        # The other pieces are starting, so a draining node honours the reservation too.
        if not self._state.may_launch:
            self._report_end()
            return
        self._attempt = replace(start.attempt, id=next(self._attempt_ids))
        self._latest_end = self._peers.clock.now + (self._spec.timeout_s or math.inf)
        self.launcher = self._launchers.choose(self.reserved)
        self._launchers.feed(self, self._spec, [self._slot], [self._attempt])

    def on_forwarded_from_holder(self, message: PieceToPiece) -> None:
        if self._attempt is not None:
            self._launchers.forward(self._attempt.id, message.source, message.data)

    def kill(self, reason: KillReason, *, at_once: bool = False) -> None:
        if self._attempt is not None:
            self._kill_reason = self._kill_reason or reason
            self._launchers.kill(self._attempt.id, at_once=at_once)

    def on_holder_left(self) -> None:
        self.is_orphan = True
        if self._attempt is None:
            self._release()
            self._competition.remove(self)
        self.kill("holder-lost", at_once=True)

    # In a scheduling pass.

    def serve(self, window: BackfillWindow) -> None:
        if self._is_unanswered:
            self._offer(window)
        if self.has_claim and self._slot is None:
            was_ready = self._is_claim_ready
            self._is_claim_ready = self._state.is_accepting and window.available() // self.claim > 0
            if self._is_claim_ready and not was_ready:
                self._peers.send(self.holder, ClaimReady(self.gang))
            window.protect(self.claim, self._claim_not_before)

    def _offer(self, window: BackfillWindow) -> None:
        demand, capacity = self._request.demand, self._slots.capacity
        ranks = attainable = 0
        wait_s = 0.0
        if self._state.is_accepting and not self._launchers.is_starved:
            ranks = demand.ranks_within(window.available(), capacity)
            in_the_end = demand.ranks_within(self._competition.attainable_by(self), capacity)
            attainable = max(ranks, in_the_end)
            wait_s = window.wait_s(self._need(attainable)) if attainable > ranks else 0.0
        free_cores = window.available()[CORES] if self._state.is_accepting else 0
        if ranks:
            self._hold(window.take(self._need(ranks)))
        self._is_unanswered = False
        port = self._free_port() if ranks else 0
        offer = Offer(self.gang, self._request.round, ranks, attainable, wait_s, free_cores, port)
        self._peers.send(self.holder, offer)

    # What the launcher reports.

    def on_started(self, attempt: int, started: float, inputs: Stamps | None) -> None:
        if self._piece == 0:
            self._tell_holder(PieceStarted(self.gang, started, inputs))

    def on_forwarded(self, attempt: int, piece: int, data: bytes) -> None:
        self._tell_holder(PieceToPiece(self.gang, self._piece, piece, data, to_holder=True))

    def on_ended(self, ends: list[Ended]) -> None:
        [ended], attempt, self._attempt = ends, self._attempt, None
        assert attempt is not None
        reason = self._kill_reason
        self._events.add_if_killed(self.job, attempt.index, attempt.number, ended, reason)
        # The signal that stops this node may have reached the piece before our Kill.
        is_interrupted = ended.interrupted or self._state.is_stopping
        self._ending, self._outcome = "interrupted" if is_interrupted else "finished", ended.outcome

    def on_returned(self, attempts: list[int]) -> None:
        self._attempt = None

    def on_lost(self, attempt: int) -> None:
        self._attempt, self._ending = None, "lost"

    def on_freed(self, slot: Slot) -> None:
        """The launcher is done with the slot, which stays the gang's."""
        self._latest_end = math.inf
        if self.is_orphan:
            self._release()
            self._competition.remove(self)
        elif self._outcome and self._outcome.value_file:
            # Only this node has the file, and the holder may be another.
            self._values.persist(self.job, [self._outcome.value_file], self._on_persisted)
        else:
            self._report_end()

    def on_eviction(self, attempt: int) -> None:
        assert self._attempt is not None
        index, number = self._attempt.index, self._attempt.number
        self._events.add(Killed(self._events.now, self.job, index, number, "eviction"))

    def _on_persisted(self, errors: Mapping[str, str]) -> None:
        outcome = self._outcome
        assert outcome is not None and outcome.value_file is not None
        if error := errors.get(outcome.value_file.name):
            self._values.discard(self.job, outcome.value_file)
            said = outcome.stderr if isinstance(outcome.stderr, bytes) else b""
            said += not_kept_line(error)
            self._outcome = replace(
                outcome, reason="output", stderr=said, value=None, value_file=None
            )
        if not self.is_orphan:
            self._report_end()

    def _need(self, ranks: int) -> Amount:
        return self._request.demand.need(ranks, self._slots.capacity)

    def _hold(self, slot: Slot) -> None:
        self._slot, self.reserved = slot, self._slots.amount_of(slot.id)

    def _release(self) -> None:
        if self._slot is not None:
            self._slots.release(self._slot)
        self._slot, self.reserved = None, Amount()

    def _report_end(self) -> None:
        pressure = self._competition.pressure_on(self)
        self._tell_holder(PieceEnded(self.gang, self._piece, self._ending, self._outcome, pressure))

    def _tell_holder(self, message: PieceStarted | PieceEnded | PieceToPiece) -> None:
        if not self.is_orphan:
            self._peers.send(self.holder, message)
