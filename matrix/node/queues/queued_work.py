"""What the tasks of a run queue will take, by their estimates.

A survey asks every second, and a queue may have a million tasks. So only some chunks are read, and
a long queue's answer is used again until the queue has changed enough.
"""

from collections.abc import Iterator
from operator import attrgetter

from matrix.model.estimate import Estimate
from matrix.model.job import JobSpec
from matrix.model.records import TaskRange
from matrix.model.resources import CORES, MEMORY, Amount
from matrix.model.task_classes import TaskClass, merged
from matrix.node.local.memory import with_memory
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import RunQueues

SAMPLED_CHUNKS = 16
TASKS_PER_SURVEY = 1024
"""A queue of n times as many is read every n surveys, or once its length changes by a quarter."""
PATIENCE = 16
"""A sample whose estimates have not come within so many surveys may be replaced."""
_ANY_NODE = Amount({CORES: 1 << 60, MEMORY: 1 << 60})
"""The node that will run a task is not known here. The catalogue cuts the task down to its size.

A core's share of this memory is next to nothing: a task that reserves that is limited by its cores.
"""
_CHUNK, _ORDER = attrgetter("chunk"), attrgetter("start_order", "chunk", "start")


def class_of(
    spec: JobSpec, tasks: TaskRange, estimate: Estimate | None, count: float = 1, place: float = 0
) -> TaskClass:
    demand, ranks = spec.demand, spec.demand.ranks or 1
    cpus = estimate.cpus if estimate and demand.max_cpus else demand.cpus
    memory_bytes = demand.memory_bytes
    if tasks.overflows or demand.is_memory_auto:
        need = Amount({CORES: cpus * ranks, MEMORY: memory_bytes * ranks})
        memory_bytes = with_memory(need, demand, tasks, estimate, _ANY_NODE)[MEMORY] // ranks
    seconds = estimate.mean_s if estimate else None
    if seconds and spec.timeout_s:
        seconds = min(seconds, spec.timeout_s)
    return TaskClass(count, cpus, memory_bytes, seconds, seconds or 0.0, place)


class QueuedWork:
    """Of one queue, which it does not keep alive."""

    def __init__(self, queues: RunQueues) -> None:
        self._queues = queues
        self._sample: list[TaskRange] = []
        """In the order in which they start, while their estimates are on the way."""
        self._head: list[TaskRange] = []
        """The first task, if the sample has missed it. It is often the longest by far."""
        self._classes: list[TaskClass] = []
        self._length = self._surveys = 0
        """When the queue was last sampled, and since."""
        self._changes: object = None

    def classes(self, queue: RunQueue) -> list[TaskClass]:
        """Of a queue that has tasks. Empty until the estimates of a first sample have come."""
        self._surveys += 1
        if (not self._sample or self._surveys > PATIENCE) and self._is_stale(queue):
            self._choose(queue)
        if self._sample and self._fetch(queue):
            self._classes, self._sample = merged(self._read(queue)), []
        counted = sum(one.tasks for one in self._classes)
        return [one.times(len(queue.tasks) / counted) for one in self._classes]

    def _is_stale(self, queue: RunQueue) -> bool:
        length = len(queue.tasks)
        is_due = self._surveys * TASKS_PER_SURVEY >= length
        has_changed = self._changes != _changes(queue)
        return has_changed and (is_due or abs(length - self._length) >= self._length / 4)

    def _choose(self, queue: RunQueue) -> None:
        """Chunks at even steps, as the input may be sorted by size."""
        self._length, self._surveys, self._changes = len(queue.tasks), 0, _changes(queue)
        chunks = sorted(set(map(_CHUNK, queue.tasks)))
        count = min(len(chunks), SAMPLED_CHUNKS)
        chosen = {chunks[(2 * n + 1) * len(chunks) // (2 * count)] for n in range(count)}
        head = next(queue.upcoming(), None)
        self._head = [next(head.tasks())] if head and head.chunk not in chosen else []
        self._sample = sorted((one for one in queue.tasks if one.chunk in chosen), key=_ORDER)
        queue.inputs.keep_estimates(chosen.union(map(_CHUNK, self._head)))

    def _fetch(self, queue: RunQueue) -> bool:
        """Returns whether all the estimates are here."""
        missing = queue.inputs.missing_estimates()
        for chunk in missing:
            self._queues.inputs(queue, chunk)
        return not missing

    def _read(self, queue: RunQueue) -> Iterator[TaskClass]:
        for head in self._head:
            estimates = queue.inputs.estimates(head.chunk)
            yield class_of(queue.spec, head, estimates[head.start % len(estimates)])
        sampled, before = sum(map(len, self._sample)), 0
        weight = (self._length - len(self._head)) / sampled
        for tasks in self._sample:
            estimates = queue.inputs.estimates(tasks.chunk)
            alike = len(tasks) if len(estimates) == 1 else 1
            for offset in range(tasks.start, tasks.stop, alike):
                before += alike
                estimate, place = estimates[offset % len(estimates)], (before - 1) / sampled
                yield class_of(queue.spec, tasks, estimate, alike * weight, place)


def _changes(queue: RunQueue) -> object:
    """Differs whenever tasks have come or gone, or `matrix update` has changed them."""
    return len(queue.tasks), queue.arrived_at, queue.advanced_at, queue.overrides.version
