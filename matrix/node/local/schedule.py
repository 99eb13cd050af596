"""Serves, in order, all who wait for this node: its own tasks and other nodes' gangs."""

import itertools
from collections.abc import Iterable

from matrix.model.resources import CORES, Amount
from matrix.node.context import Context
from matrix.node.gangs.reservations import Guest, Pieces
from matrix.node.local.backfill import Room
from matrix.node.local.dispatch import Dispatcher
from matrix.node.queues.run_queue import Share
from matrix.node.queues.run_queues import JOBS_CONSIDERED
from matrix.planning.backfill import Hold


def serve_line(context: Context, dispatcher: Dispatcher, pieces: Pieces) -> tuple[Amount, Amount]:
    """Returns what nobody here wants, and what no gang has a claim to."""

    def holds() -> Iterable[Hold]:
        return itertools.chain(dispatcher.holds(), pieces.holds())

    ledger = context.ledger
    room = Room(ledger, context.peers.agenda.now, holds)
    guests = pieces.in_line()
    queued = (share for share in context.shares.ready if share.need and share.startable)
    shares = list(itertools.islice(queued, JOBS_CONSIDERED if context.is_accepting else 0))
    line: list[Guest | Share] = [*guests, *shares]
    if len(line) > 1:
        line.sort(key=_place)
    for waiter in line:
        if isinstance(waiter, Guest):
            pieces.serve(waiter, room)
        elif waiter.need and (ledger.free[CORES] or not room.is_contested):
            dispatcher.serve(waiter, waiter.need, room)
    if not context.is_accepting:
        return Amount(), Amount()
    return room.available(), Amount() if any(g.claim.counts for g in guests) else ledger.free


def _place(waiter: Guest | Share) -> tuple[int, ...]:
    if isinstance(waiter, Guest):
        return waiter.place
    return -waiter.spec.priority, 1, waiter.job, next(waiter.upcoming()).turn
