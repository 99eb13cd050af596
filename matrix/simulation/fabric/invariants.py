"""What must be true of a node, and among nodes, at the end of every turn.

Each check returns the flaw that it finds, in words.
"""

import itertools
from collections import Counter

from matrix.model.gpu_shares import WHOLE
from matrix.model.resources import MEMORY, memory_headroom
from matrix.node.node import Node
from matrix.node.queues.run_queue import QueueState
from matrix.simulation.fabric.world import Violation

_Held = dict[tuple[int, int, int], int]
"""By job, chunk and generation: a bit for each offset."""


class Invariants:
    """Serves one epoch."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[int, _Held]] = {}
        """By node: its view, and what it held at the end of its latest turn."""

    def check(self, node: Node) -> None:
        if (
            flaw := _in_gpus(node)
            or _in_resources(node)
            or _in_memory(node)
            or _in_queues(node)
            or _in_windows(node)
            or self._in_holding(node)
        ):
            raise Violation(f"{node.peers.me} {flaw}")

    def _in_holding(self, node: Node) -> str | None:
        """No task is in two places on one node, or on two nodes that are in the same view."""
        name, view = node.peers.me, node.peers.view
        held: _Held = {}
        for job, tasks in node.held_tasks():
            key, bits = (job, tasks.chunk, tasks.generation), (1 << tasks.stop) - (1 << tasks.start)
            if held.get(key, 0) & bits:
                return f"holds a task of job {job} twice"
            held[key] = held.get(key, 0) | bits
        self._held[name] = view.number, held
        for other, (its_view, theirs) in self._held.items() if held else ():
            if other != name and its_view == view.number:
                for key in held.keys() & theirs.keys():
                    if held[key] & theirs[key]:
                        return f"and {other} both hold a task of job {key[0]}"
        return None


def _in_gpus(node: Node) -> str | None:
    """Goes by the slots alone, and not by the arithmetic that has placed them."""
    promised: dict[str, int] = {}
    for slot in node.slots.taken():
        for gpu in slot.gpu_ids:
            promised[gpu] = promised.get(gpu, 0) + (slot.gpu_share or WHOLE)
            if promised[gpu] > WHOLE:
                return f"has promised GPU {gpu} beyond its whole"
    return None


def _in_resources(node: Node) -> str | None:
    """What is not free belongs to a slot of a run queue, or to a reservation."""
    unused = node.slots.capacity
    for usage in (*node.dispatcher.usage(), *node.reservations.usage()):
        unused -= usage.amount
    if unused != node.slots.free:
        return f"has {node.slots.free} free, and {unused} unused"
    return "has promised more than it has" if min(unused.counts.values()) < 0 else None


def _in_memory(node: Node) -> str | None:
    """As far as its launchers have told it, it is not about to run out, or can shed nothing."""
    readings, node_bytes = node.memory.readings(), node.slots.capacity[MEMORY]
    is_full = sum(one.used_bytes for one in readings) > node_bytes - memory_headroom(node_bytes)
    if is_full and any(one.is_auto for one in readings):
        return "is running out of memory, and sheds no task"
    return None


def _in_windows(node: Node) -> str | None:
    for attempt in node.attempts:
        until = attempt.queue.spec.fill_until
        if until is not None and until <= node.peers.unix_time and not attempt.kill_reason:
            return f"lets a task of job {attempt.queue.job} run beyond its window"
    return None


def _in_queues(node: Node) -> str | None:
    attempts, ready = [attempt.queue for attempt in node.attempts], node.queues.ready
    for queue in node.queues:
        state = queue.state
        if queue.attempts != attempts.count(queue) or queue.slots < 0:
            return f"has miscounted the attempts or slots of job {queue.job}"
        if ready.count(queue) != (state is QueueState.READY):
            return f"has a queue of job {queue.job} in {state} listed as ready, or not"
        is_in_use = bool(queue.tasks or queue.attempts or queue.slots or queue.lent)
        if state is not QueueState.FETCHING and is_in_use == (state is QueueState.EMPTY):
            return f"has a queue of job {queue.job} that should not be in {state}"
    reclaims = Counter(waiter.queue.job for waiter in node.waiting.reclaiming.values())
    lent = sum(queue.lent for queue in node.queues)
    if lent != len(node.waiting) or reclaims != node.queues.reclaims:
        return "has miscounted the tasks that wait"
    if any(one.precedence > later.precedence for one, later in itertools.pairwise(ready)):
        return "has its ready queues out of order"
    if node.state.is_stopping and not all(attempt.kill_reason for attempt in node.attempts):
        return "is stopping, and has an attempt that it has not killed"
    return None
