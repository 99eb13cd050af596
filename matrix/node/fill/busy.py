"""Until when the tasks that run on this node will have their cores."""

from collections.abc import Iterable

from matrix.node.attempts.attempt import LiveAttempt

Busy = tuple[tuple[float, int], ...]
"""As in `Problem`."""


def busy_cores(
    attempts: Iterable[LiveAttempt], node: str, in_use: int, unix_time: float, left_s: float
) -> Busy:
    """Attempts beyond the cores that are `in_use` are in a backlog, and have none yet.

    Cores that no attempt explains are those of multi-node tasks, which keep them from task to task.
    """
    here = (one for one in attempts if one.runner.nodes == (node,) and not one.is_waiting)
    ends = sorted(((_left_s(one, unix_time), one.runner.cpus) for one in here), reverse=True)
    busy = []
    for end_s, cores in ends:
        if cores <= in_use:
            in_use -= cores
            busy.append((min(end_s, left_s), cores))
    return (*busy, (left_s, in_use))


def _left_s(attempt: LiveAttempt, unix_time: float) -> float:
    """One that is overdue, or that nothing predicts, is taken to need as long again."""
    queue, expected_s = attempt.queue, attempt.queue.mean_s
    if queue.fill:
        expected_s = queue.fill.expected_s(queue.spec, attempt.estimate, attempt.runner.cpus)
    return abs((expected_s or 0) - (unix_time - (attempt.started or unix_time)))
