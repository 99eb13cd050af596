"""Serves, in order, all who wait for this node: its own tasks and other nodes' gangs."""

import itertools
from collections.abc import Iterable

from matrix.model.resources import CORES, Amount
from matrix.node.context import Context
from matrix.node.gangs.reservations import RemoteReservation, Reservations
from matrix.node.local.backfill import BackfillWindow
from matrix.node.local.dispatch import Dispatcher
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import JOBS_CONSIDERED
from matrix.planning.backfill import Usage


def schedule_pass(
    context: Context, dispatcher: Dispatcher, pieces: Reservations
) -> tuple[Amount, Amount]:
    """Returns what nobody here wants, and what no gang has a claim to."""

    def holds() -> Iterable[Usage]:
        return itertools.chain(dispatcher.holds(), pieces.holds())

    ledger = context.ledger
    room = BackfillWindow(ledger, context.peers.clock.now, holds)
    guests = pieces.in_line()
    queued = (share for share in context.shares.ready if share.need and share.startable)
    shares = list(itertools.islice(queued, JOBS_CONSIDERED if context.is_accepting else 0))
    line: list[RemoteReservation | RunQueue] = [*guests, *shares]
    if len(line) > 1:
        line.sort(key=_place)
    for waiter in line:
        if isinstance(waiter, RemoteReservation):
            pieces.serve(waiter, room)
        elif waiter.need and (ledger.free[CORES] or not room.is_contested):
            dispatcher.serve(waiter, waiter.need, room)
    if not context.is_accepting:
        return Amount(), Amount()
    return room.available(), Amount() if any(g.claim.counts for g in guests) else ledger.free


def _place(waiter: RemoteReservation | RunQueue) -> tuple[int, ...]:
    if isinstance(waiter, RemoteReservation):
        return waiter.place
    return -waiter.spec.priority, 1, waiter.job, next(waiter.upcoming()).start_order
