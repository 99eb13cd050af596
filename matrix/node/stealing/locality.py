"""Which tasks a thief may take although large values must then move: those that would wait longer.

A task that is near its inputs takes those along. A graph's first tasks have no inputs, but their
results must meet those of the tasks that stay.
"""

import itertools
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from matrix.model.job import CHUNK_TASKS
from matrix.model.records import TaskRange
from matrix.model.states import NoLane
from matrix.model.values import ValueFile
from matrix.node.queues.run_queue import RunQueue

BYTES_PER_S = 0.5e9
"""Links are taken to carry twice this. A value crosses one to be persisted, and one to be read."""
TASKS_WEIGHED = 256
"""Only the last so many of a queue's tasks, so that a probe has a bounded cost."""
FILES_REMEMBERED = 4096
GUESSED_BYTES, GUESSED_S = 16_000_000, 0.004
"""What a graph's call is taken to return, and to take, until one has ended."""


class Movable(NamedTuple):
    tasks: list[TaskRange]
    """The cheapest to move come first."""
    refused_s: float | None
    """How long it would take to move the next one, if there is one."""


class GraphCut(NamedTuple):
    tasks: int
    """How many the thief may take from the end of the queue."""
    refused_s: float | None = None
    """If none: how long it would take to move one value."""


class SentFiles:
    """The latest inputs that thieves have been given tasks for, and so need not read again."""

    def __init__(self) -> None:
        self._sent: dict[tuple[str, ValueFile], None] = {}

    def unsent(self, task: TaskRange, thief: str) -> set[ValueFile]:
        others = (file for file in task.input_files if file.writer != thief)
        return {file for file in others if (thief, file) not in self._sent}

    def add(self, tasks: Iterable[TaskRange], thief: str) -> float:
        """Returns how long it takes to read those that are new."""
        files = set().union(*(self.unsent(task, thief) for task in tasks))
        self._sent |= {(thief, file): None for file in sorted(files, key=attrgetter("name"))}
        while len(self._sent) > FILES_REMEMBERED:
            del self._sent[next(iter(self._sent))]
        return _move_s(files)


def movable(queue: RunQueue, starting: int, thief: str, sent: SentFiles, now: float) -> Movable:
    """Of the queue's tasks that are near their inputs. The first `starting` need not wait.

    One mean serves all of a graph's functions, so it may promise too long a wait. Hence the moves
    must also fit in the time for which such tasks have really been waiting.
    """
    near = queue.tasks.near()
    waiting = len(near) - starting
    weighed = reversed(near[max(starting, len(near) - TASKS_WEIGHED) :])
    unsent = ((task, sent.unsent(task, thief)) for task in weighed)
    tasks: list[TaskRange] = []
    moves, total_s = set[ValueFile](), 0.0
    for task, files in sorted(unsent, key=lambda pair: _move_s(pair[1])):
        if new := files - moves:
            total_s += _move_s(new)
            moves |= new
            if total_s > min(_wait_s(queue, waiting - len(tasks), now), now - queue.near_since):
                return Movable(tasks, total_s)
        tasks.append(task)
    return Movable(tasks, None)


def cut_graph(queue: RunQueue, wanted: int, now: float) -> GraphCut:
    """About `wanted` of the tasks for any slot, divided where the fewest values cross."""
    if queue.value_bytes == 0 or not queue.inputs.has_graph or wanted > CHUNK_TASKS:
        return GraphCut(wanted)
    last = list(itertools.islice(queue.tasks.from_last(), wanted + (wanted + 1) // 2))
    inputs = queue.inputs.get(last[-1].chunk) if last else None
    if inputs is None or not inputs.crossings:
        return GraphCut(wanted)
    crossing, _, count = min(
        (inputs.crossings[task.start], abs(count - wanted), count)
        for count, task in enumerate(last, 1)
        if task.chunk == last[-1].chunk and count >= min(len(last), wanted - wanted // 3)
    )
    value_s = (queue.value_bytes or GUESSED_BYTES) / BYTES_PER_S
    # Each of these tasks stands for its share of the calls that wait for them.
    calls_each = len(inputs.indexes) / (len(inputs.indexes) - len(inputs.chunk.pipelined))
    wait_s = _wait_s(queue, queue.tasks.count(NoLane.ANY_SLOT) * calls_each, now)
    # The thief's slots read at once, over one link. Further values move while they compute.
    cost_s = min(crossing, max(1, queue.slots)) * value_s
    is_worth_it = wait_s >= cost_s or now - queue.advanced_at >= value_s
    return GraphCut(count) if is_worth_it else GraphCut(0, value_s)


def _wait_s(queue: RunQueue, calls: float, now: float) -> float:
    """For so many calls to start, but for reads, which no thief would be spared.

    The mean knows nothing of tasks that are running for longer than any before.
    """
    each_s = queue.near_s or queue.mean_s or GUESSED_S
    return max(calls * each_s / max(1, queue.slots), now - queue.advanced_at)


def _move_s(files: Iterable[ValueFile]) -> float:
    return sum(file.size for file in files) / BYTES_PER_S
