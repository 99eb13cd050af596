"""What a node tells the catalogue of the tasks that it holds, when it is surveyed."""

from collections.abc import Iterator

from matrix.model.peer_messages import GroupLoad
from matrix.node.queues.run_queue import QueueState
from matrix.node.queues.run_queues import QUEUES_CONSIDERED, RunQueues


def group_loads(queues: RunQueues, *, is_stopping: bool) -> Iterator[GroupLoad]:
    """A queue is left out while its spec, or the estimate of its next task, is on the way.

    One that has just become empty is not, as its job's home may still count its last tasks.
    The tasks that a stopping node is killing will need another node, and so count as queued.
    Those of a held job need none.
    """
    estimated = 0
    for queue in list(queues):
        if queue.state is QueueState.FETCHING:
            continue
        spec, estimate = queue.spec, None
        if estimated < QUEUES_CONSIDERED and (tasks := next(iter(queue.tasks), None)):
            estimated += 1
            if (inputs := queues.inputs(queue, tasks.chunk)) is None:
                continue
            estimate = inputs.chunk.estimate(tasks.start)
        dying = queue.attempts if is_stopping else 0
        yield GroupLoad(
            queue.job,
            queue.spec_id,
            spec.demand,
            queued=0 if queue.overrides.is_held else len(queue.tasks) + dying,
            running=queue.attempts - dying,
            seconds=queue.mean_s if estimate is None else estimate.seconds,
            upper_s=estimate.upper_s if estimate and not spec.restartable else None,
            timeout_s=spec.needed_s,
            max_running=spec.max_running,
        )
