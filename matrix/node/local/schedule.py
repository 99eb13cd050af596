"""One scheduling pass: serves, in order, this node's run queues and other nodes' gangs."""

import itertools
import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from matrix.model.resources import CORES, GPUS, Amount
from matrix.node.gangs.reservation import RemoteReservation
from matrix.node.gangs.reservations import Reservations
from matrix.node.local.backfill import BackfillWindow
from matrix.node.local.dispatch import Dispatcher
from matrix.node.local.slots import SlotAllocator
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import QUEUES_CONSIDERED, RunQueues
from matrix.node.state import NodeState
from matrix.planning.backfill import Usage


class FreeResources(Struct, frozen=True):
    """What is left of the node after a pass."""

    spare: Amount = Amount()
    """What a new task could take without delaying anything that waits here."""
    unclaimed: Amount = Amount()
    """What this node's own tasks may take: nothing, while a gang has a claim."""


class _SortKey(NamedTuple):
    """Lower goes first. So a gang's claim goes before every task of its priority."""

    negated_priority: int
    has_no_claim: bool
    negated_depth: int
    job: int
    order: int
    overdue_since: float = math.inf


def schedule_pass(
    now: float,
    state: NodeState,
    slots: SlotAllocator,
    queues: RunQueues,
    dispatcher: Dispatcher,
    reservations: Reservations,
) -> FreeResources:
    def usage() -> Iterable[Usage]:
        return itertools.chain(dispatcher.usage(), reservations.usage())

    window = BackfillWindow(slots, now, usage)
    if queues.reclaims:
        dispatcher.resume(window)
    remote = reservations.waiting()
    local = (
        queue
        for queue in queues.ready
        if queue.need and queue.startable and dispatcher.has_room_for(queue)
    )
    waiting: list[RemoteReservation | RunQueue] = [*remote]
    waiting += itertools.islice(local, QUEUES_CONSIDERED if state.is_accepting else 0)
    if len(waiting) > 1:
        _sort(waiting, now, slots, dispatcher)
    for one in waiting:
        if isinstance(one, RemoteReservation):
            one.serve(window)
        elif one.need and (slots.free[CORES] or not window.is_contested):
            dispatcher.serve(one, one.need, window)
    if not state.is_accepting:
        return FreeResources()
    is_claimed = any(reservation.has_claim for reservation in remote)
    return FreeResources(window.available(), Amount() if is_claimed else slots.free)


def _sort(
    waiting: list[RemoteReservation | RunQueue],
    now: float,
    slots: SlotAllocator,
    dispatcher: Dispatcher,
) -> None:
    overdue: Mapping[RunQueue, float] = {}
    if slots.capacity[GPUS]:
        overdue = dispatcher.turns.overdue([q for q in waiting if isinstance(q, RunQueue)], now)
    waiting.sort(key=partial(_sort_key, overdue))
    if dispatcher.is_kept_from(q.need if isinstance(q, RunQueue) else q.claim for q in waiting):
        # One of them waits for a parent to end. If it held up the children, none ever would.
        waiting.sort(key=lambda one: -one.spec.depth if isinstance(one, RunQueue) else 0)


def _sort_key(overdue: Mapping[RunQueue, float], one: RemoteReservation | RunQueue) -> _SortKey:
    if isinstance(one, RemoteReservation):
        negated_priority, job, position = one.precedence
        return _SortKey(negated_priority, not one.has_claim, 0, job, position)
    order, since = next(one.upcoming()).start_order, overdue.get(one, math.inf)
    return _SortKey(-one.spec.priority, True, -one.spec.depth, one.job, order, since)
