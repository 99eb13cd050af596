"""Chooses the calls that a worker may make after a first, with their values kept in its memory.

They form a tree, of which only the root's value is stored. Its leaves are taken from the run queue.
Its other calls need no grant, as nobody but the holder of their parents could make them ready.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from matrix.model.job import CHUNK_TASKS
from matrix.model.launcher_messages import FUSE_S, in_memory
from matrix.model.records import TaskRange
from matrix.model.states import Crashes
from matrix.node.queues.inputs import Inputs
from matrix.node.queues.parents import UnrecordedParents
from matrix.node.queues.run_queue import RunQueue
from matrix.node.stealing.locality import BYTES_PER_S

MAX_CALLS = 64
FUNCTIONS_TIMED = 256


class FusedCall(NamedTuple):
    task: TaskRange
    parent_values: dict[int, bytes]
    is_borrowed: bool
    """It was taken from the run queue, and goes back there if it is not made."""


class Fusion:
    def __init__(self, parents: UnrecordedParents) -> None:
        self._parents = parents
        self._seconds: WeakKeyDictionary[RunQueue, dict[bytes, float] | None] = WeakKeyDictionary()
        """By the function's name, its latest run time. None once a fused attempt has crashed."""

    def on_run(self, queue: RunQueue, name: bytes, seconds: float) -> None:
        if (known := self._seconds.setdefault(queue, {})) is not None:
            if len(known) >= FUNCTIONS_TIMED:
                known.clear()
            known[name] = seconds

    def on_crash(self, queue: RunQueue) -> None:
        """From now on each call runs alone, so that the right one is blamed."""
        self._seconds[queue] = None

    def is_possible(self, queue: RunQueue) -> bool:
        """Fused calls have one fate, so none may have a limit, a retry or a cancel of its own."""
        spec = queue.spec
        has_limits = spec.timeout_s is not None or spec.retries or spec.demand.memory_bytes
        if spec.python and spec.python.max_calls:
            return False  # Launchers count attempts.
        is_cancelled = max(queue.cancels.job, queue.cancels.queued) >= 0
        is_plain = not (has_limits or is_cancelled or spec.demand.ranks)
        return queue.has_large_values and is_plain and bool(self._seconds.get(queue))

    def take(self, queue: RunQueue, first: TaskRange, inputs: Inputs) -> list[FusedCall]:
        """The calls to follow `first`, which has left the queue."""
        calls: list[FusedCall] = []
        made = {first.start}
        for offset, is_ready in self._plan(queue, first, inputs)[1:]:
            if is_ready:
                task = queue.tasks.take_from(next(queue.upcoming()), 1)
            else:
                task = TaskRange(first.chunk, offset, offset + 1, spec_id=first.spec_id)
            values = self._parents.values_for(queue.job, task) or {}
            for parent in made.intersection(inputs.chunk.pipelined.get(offset, ())):
                values[first.chunk * CHUNK_TASKS + parent] = in_memory(inputs.indexes[parent])
            calls.append(FusedCall(task, values, is_ready))
            made.add(offset)
        return calls

    def _plan(self, queue: RunQueue, first: TaskRange, inputs: Inputs) -> list[tuple[int, bool]]:
        """The largest whole tree that is quick. Each call's offset, and whether it is ready."""
        chunk, seconds = inputs.chunk, self._seconds[queue] or {}
        # Other slots and thieves must find their share, unless that is not worth moving a value.
        share = queue.startable // max(2, queue.slots + 1)
        least_s = min(FUSE_S, 2 * (queue.value_bytes or 0) / BYTES_PER_S)
        plan: dict[int, bool] = {}
        whole, leaves, spent_s = 0, -1, 0.0
        for call, is_ready, is_whole in itertools.islice(
            self._walk(queue, first, inputs), MAX_CALLS
        ):
            leaves += is_ready
            spent_s += seconds.get(chunk.values(call, inputs.indexes[call])[0], math.inf)
            is_too_long = spent_s > (FUSE_S if leaves <= share else least_s)
            if is_too_long or queue.cancels.stops(first.chunk, call, first.generation):
                break
            plan[call] = is_ready
            whole = len(plan) if is_whole else whole
        return list(plan.items())[:whole]

    def _walk(
        self, queue: RunQueue, first: TaskRange, inputs: Inputs
    ) -> Iterator[tuple[int, bool, bool]]:
        """Calls, depth first: each one's offset, whether it is ready, and if they form one tree."""
        queued = (task for tasks in queue.upcoming() for task in tasks.tasks())
        roots: set[int] = set()
        for leaf in itertools.chain([first], queued):
            if leaf.chunk != first.chunk or leaf.attempts or leaf.crashes is not Crashes.NONE:
                return
            call: int | None = leaf.start
            while call is not None:
                roots = roots.difference(inputs.chunk.pipelined.get(call, ())) | {call}
                yield call, call == leaf.start, len(roots) == 1
                if call not in inputs.chunk.fused:
                    return
                call = self._next(queue.job, first.chunk, inputs.chunk.fused[call], inputs, roots)

    def _next(self, job: int, chunk: int, call: int, inputs: Inputs, roots: set[int]) -> int | None:
        """The call, if each of its parents is a root that it alone reads, or has finished here."""
        finished = self._parents.of(job, TaskRange(chunk, call, call + 1))
        others = set(inputs.chunk.pipelined[call]).difference(finished)
        return call if others <= roots else None
