"""What a node tells the catalogue of the tasks that it holds, when it is surveyed."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

from matrix.model.estimate import Estimate
from matrix.model.peer_messages import GroupLoad
from matrix.model.task_classes import TaskClass, merged
from matrix.node.attempts.attempt import LiveAttempt
from matrix.node.attempts.attempts import Attempts
from matrix.node.queues.queued_work import QueuedWork, class_of
from matrix.node.queues.run_queue import QueueState, RunQueue
from matrix.node.queues.run_queues import QUEUES_CONSIDERED, RunQueues
from matrix.peers import Peers


class LoadMeter:
    def __init__(self, peers: Peers, queues: RunQueues, attempts: Attempts) -> None:
        self._peers = peers
        self._queues = queues
        self._attempts = attempts
        self._work: WeakKeyDictionary[RunQueue, QueuedWork] = WeakKeyDictionary()

    def groups(self, *, is_stopping: bool) -> Iterator[GroupLoad]:
        """A queue is left out while its spec, or the first estimates of its tasks, are on the way.

        One that has just become empty is not, as its job's home may still count its last tasks.
        """
        started: dict[RunQueue, list[TaskClass]] = {}
        for attempt in self._attempts:
            if attempt.estimate:
                one = self._class_of(attempt, starts_again=is_stopping)
                started.setdefault(attempt.queue, []).append(one)
        estimated = 0
        for queue in list(self._queues):
            if queue.state is QueueState.FETCHING:
                continue
            estimate, queued = None, list[TaskClass]()
            if estimated < QUEUES_CONSIDERED and (tasks := next(iter(queue.tasks), None)):
                estimated += 1
                if (inputs := self._queues.inputs(queue, tasks.chunk)) is None:
                    continue
                if estimate := inputs.chunk.estimate(tasks.start):
                    work = self._work.setdefault(queue, QueuedWork(self._queues))
                    if not (queued := work.classes(queue)):
                        continue
            yield _load(queue, estimate, queued, started.get(queue, []), is_stopping)

    def _class_of(self, attempt: LiveAttempt, *, starts_again: bool) -> TaskClass:
        """One that is overdue is taken to need as long again, but nothing counts on that."""
        spec, estimate = attempt.queue.spec, attempt.estimate
        if estimate and spec.demand.max_cpus and not starts_again:
            estimate = estimate.on(attempt.runner.cpus)
        whole = class_of(spec, attempt.task, estimate)
        if starts_again or whole.seconds is None or attempt.started is None:
            return whole
        left_s = whole.seconds - (self._peers.unix_time - attempt.started)
        return whole._replace(seconds=abs(left_s), longest_s=max(0, left_s))


def _load(
    queue: RunQueue,
    first: Estimate | None,
    queued: list[TaskClass],
    started: list[TaskClass],
    is_stopping: bool,
) -> GroupLoad:
    """The tasks that a stopping node is killing will need another node, and so count as queued.

    Those of a held job need none.
    """
    spec, is_held = queue.spec, queue.overrides.is_held
    dying = queue.attempts if is_stopping else 0
    if is_stopping:
        queued, started = merged(queued + started), []
    return GroupLoad(
        queue.job,
        queue.spec_id,
        spec.demand,
        queued=0 if is_held else len(queue.tasks) + dying,
        running=queue.attempts - dying,
        seconds=queue.mean_s,
        upper_s=first.upper_s if first and not spec.restartable else None,
        timeout_s=spec.needed_s,
        max_running=spec.max_running,
        queued_classes=[] if is_held else queued,
        running_classes=merged(started),
    )
