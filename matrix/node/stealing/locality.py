"""Which tasks a thief may take from their large inputs: those that would wait for longer here."""

from typing import NamedTuple

from matrix.model.records import TaskRange
from matrix.node.queues.run_queue import RunQueue

BYTES_PER_S = 1e9
"""What a node is taken to read from another."""
TASKS_WEIGHED = 256
"""Only the last so many of a queue's tasks, so that a probe has a bounded cost."""


class Movable(NamedTuple):
    tasks: list[TaskRange]
    """The cheapest to move come first."""
    refused_s: float | None
    """How long it would take to move the next one, if there is one."""


def movable(queue: RunQueue, starting: int, victim: str, thief: str, now: float) -> Movable:
    """Of the queue's tasks that are near their inputs. The first `starting` need not wait."""
    near = queue.tasks.near()
    waiting = len(near) - starting
    # The mean knows nothing of tasks that are running for longer than any before.
    each_s = max(queue.mean_s or 0.0, now - queue.advanced_at) / max(1, queue.slots)
    weighed = reversed(near[max(starting, len(near) - TASKS_WEIGHED) :])
    by_cost = sorted(((_move_s(one, victim, thief), one) for one in weighed), key=lambda x: x[0])
    for taken, (move_s, _) in enumerate(by_cost):
        if move_s > (waiting - taken) * each_s:
            return Movable([task for _, task in by_cost[:taken]], move_s)
    return Movable([task for _, task in by_cost], None)


def _move_s(task: TaskRange, victim: str, thief: str) -> float:
    """How much longer it would take the thief to read the task's inputs."""
    bytes_on = dict(task.input_bytes)
    return (bytes_on.get(victim, 0) - bytes_on.get(thief, 0)) / BYTES_PER_S
