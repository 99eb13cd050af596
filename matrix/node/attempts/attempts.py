"""A task's life between its run queue and the complete queue, wherever its processes run.

Every attempt that `begin` returns ends in exactly one of these:

    finish      it ran to its own end        a result, or the run queue if it has retries left,
                                             or was shed under `--mem auto`
    interrupt   a launcher killed it for us  the run queue, or a result if it was cancelled
    lose        a launcher or a node died    the run queue, or NODE_LOST if it is a poison task
    give_back   it never started             the run queue

`finish_plain` is `finish` for many quick successes, and `finish_fused` for several calls in one.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from matrix.model.events import Lost, Retrying, Started
from matrix.model.launcher_messages import Ended
from matrix.model.node_requests import Running
from matrix.model.outcome import Outcome, Stamps
from matrix.model.records import Cancels, TaskRange
from matrix.model.requests import RecordStart
from matrix.model.states import Crashes, NoLane, StateCode
from matrix.model.values import ValueFile
from matrix.node.attempts.attempt import LiveAttempt, Runner, as_ranges
from matrix.node.attempts.fusion import Fusion
from matrix.node.attempts.reruns import MemoryReruns
from matrix.node.attempts.results import WORTH_A_COMMIT_S, MoreOutput, result_of
from matrix.node.events import EventLog
from matrix.node.health.checks import QUICK_S, HealthChecks
from matrix.node.health.poison import PoisonTasks
from matrix.node.queues.complete import CompleteQueue
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import RunQueues
from matrix.node.queues.walltime import WalltimeLimit
from matrix.node.state import NodeState
from matrix.node.values import NodeValues
from matrix.peers import Peers

LAST_IN_ORDER = 1 << 31
"""A start order after that of every task that has not failed yet."""
LOOK_AHEAD = 1024
"""The most ranges that are passed over in search of one to start."""

_SUCCEEDED = StateCode.SUCCEEDED.value
"""A plain int, which is quicker to look up and to encode."""


class Attempts:
    def __init__(
        self,
        peers: Peers,
        state: NodeState,
        events: EventLog,
        ids: Iterator[int],
        queues: RunQueues,
        complete: CompleteQueue,
        health: HealthChecks,
        walltime: WalltimeLimit,
        values: NodeValues,
        reruns: MemoryReruns,
    ) -> None:
        self._peers = peers
        self._state = state
        self._events = events
        self._ids = ids
        self._queues = queues
        self._complete = complete
        self._health = health
        self._walltime = walltime
        self._values = values
        self._reruns = reruns
        self._poison = PoisonTasks(peers)
        self._fusion = Fusion(complete.parents)
        self._live: dict[int, LiveAttempt] = {}
        self._failed: WeakKeyDictionary[RunQueue, int] = WeakKeyDictionary()
        """The failures on this node that count against --max-fails."""
        self.finished = 0
        """How many tasks this node has given a result, good or bad."""

    def __bool__(self) -> bool:
        return bool(self._live)

    def __iter__(self) -> Iterator[LiveAttempt]:
        return iter(self._live.values())

    def held(self) -> Iterator[tuple[int, TaskRange]]:
        return ((one.queue.job, task) for one in self for task in (one.task, *one.borrowed()))

    def running(self) -> list[Running]:
        return [
            Running(
                attempt.queue.job,
                attempt.task.chunk,
                attempt.task.start,
                attempt.number,
                attempt.started,
                attempt.runner.nodes,
                0 if attempt.is_waiting else attempt.runner.cpus,
                self._peers.host_names(attempt.runner.nodes),
                attempt.input_stamps,
            )
            for attempt in self
            if attempt.started is not None
        ]

    def next_range(self, queue: RunQueue) -> TaskRange | None:
        """The queue's first range that may start: not deferred, and not waiting after a crash."""
        if self._walltime.is_set:
            self._walltime.defer_first(queue)
        upcoming = itertools.islice(queue.upcoming(), LOOK_AHEAD)
        return next(filter(self._poison.may_start, upcoming), None)

    def begin(self, queue: RunQueue, count: int, runner: Runner) -> list[LiveAttempt]:
        """Take up to `count` neighbouring tasks from the queue, for `launch_when_recorded`."""
        tasks = self.next_range(queue)
        if tasks is None or (inputs := self._queues.inputs(queue, tasks.chunk)) is None:
            return []
        may_fuse = tasks.start in inputs.chunk.fused and self._fusion.is_possible(queue)
        if (is_poison := tasks.crashes is Crashes.POISON) or tasks.has_lane or may_fuse:
            count = 1
        if self._walltime.is_set:
            count = self._walltime.count_in_time(queue, tasks, inputs, count)
        if not count:
            return []
        tasks, begun = queue.begin(tasks, count, self._peers.clock.now), []
        for offset, id in zip(range(tasks.start, tasks.stop), self._ids, strict=False):
            attempt = self._live[id] = LiveAttempt(id, queue, tasks, offset, inputs, runner)
            begun.append(attempt)
        for attempt in begun if inputs.dependants else ():
            attempt.set_parent_values(self._complete.parents.values_for(queue.job, attempt.task))
        if may_fuse:
            begun[0].fuse(self._fusion.take(queue, tasks, inputs))
        if is_poison:
            self._poison.on_begun(begun[0].id)
        for upcoming in itertools.islice(queue.upcoming(), 2):
            self._queues.inputs(queue, upcoming.chunk)
        return begun

    def launch_when_recorded(
        self, attempts: list[LiveAttempt], launch: Callable[[list[LiveAttempt]], None]
    ) -> None:
        """Tasks that have seen a crash wait until their home has recorded where they start.

        All others are launched at once.
        """
        queue, first = attempts[0].queue, attempts[0].task
        job, spec = queue.job, queue.spec
        if first.crashes is Crashes.NONE:
            launch(attempts)
            return

        def on_recorded(_: None) -> None:
            is_overridden = queue.spec is not spec
            void = [attempt for attempt in attempts if attempt.kill_reason or is_overridden]
            launch([attempt for attempt in attempts if not (attempt.kill_reason or is_overridden)])
            self.give_back(void)

        tasks = first.part(first.start, attempts[-1].task.stop)
        request = RecordStart(job, tasks, self._peers.started_on)
        self._peers.call(self._peers.home_of(job, tasks.chunk), request, on_recorded)

    def on_started(self, attempt: LiveAttempt, started: float, inputs: Stamps | None) -> None:
        attempt.on_started(started, inputs)
        job, nodes = attempt.queue.job, attempt.runner.nodes
        self._events.add(Started(started, job, attempt.index, attempt.number, nodes))

    def finish(
        self,
        attempt: LiveAttempt,
        outcome: Outcome,
        more_output: MoreOutput = (),
        read: tuple[ValueFile, ...] = (),
    ) -> None:
        queue, task = attempt.queue, attempt.task
        if attempt.runner.auto_bytes and not self._state.is_stopping:
            self._reruns.learn(attempt, outcome)
            if outcome.reason == "memory":
                self._on_shed(attempt, outcome)
                return
        seconds = outcome.ended - outcome.started
        moved_bytes = self._values.count_moved(read) if read else 0
        queue.add_run(seconds, outcome.value_file, moved_bytes)
        if attempt.inputs.chunk.fused:
            self._fusion.on_run(queue, attempt.values[0], seconds)
        if self._state.is_stopping:
            self.interrupt(attempt, outcome, more_output)
            return
        if outcome.files and outcome.reason is None and outcome.files.unwritten():
            outcome = replace(outcome, reason="output")
        if outcome.reason is None or seconds > QUICK_S:
            self._health.on_good_attempt(queue, task)
        else:
            self._health.on_quick_failure(queue, task)
        if outcome.reason is None:
            self._add_result(attempt, _SUCCEEDED, outcome, more_output, moved_bytes)
        elif task.failures < queue.spec.retries and not attempt.kill_reason:
            self._keep_output(attempt, StateCode.FAILED, outcome, more_output)
            self._retry(attempt, outcome)
        else:
            self._add_result(attempt, StateCode.FAILED, outcome, more_output, moved_bytes)

    def finish_plain(self, attempts: list[LiveAttempt], outcomes: list[Outcome]) -> None:
        """As `finish`, for attempts that began together and whose ends are `is_plain`.

        What the last one does to its run queue stands for all, so the others need only results.
        """
        *earlier, last = attempts
        queue, tasks, inputs = last.queue, last.tasks, last.inputs
        if earlier and not (inputs.dependants or last.runner.auto_bytes or self._state.is_stopping):
            like = result_of(self._peers, last, _SUCCEEDED, outcomes[-1], ())
            results, seconds = [], 0.0
            for attempt, outcome in zip(earlier, outcomes, strict=False):
                del self._live[attempt.id]
                results.append(replace(like, offset=attempt.offset, outcome=outcome))
                seconds += outcome.ended - outcome.started
            queue.add_run(seconds / len(results), None, 0, len(results))
            queue.end(tasks, len(results))
            self._complete.add_all(queue.job, tasks.chunk, results)
            self.finished += len(results)
            attempts, outcomes = [last], outcomes[-1:]
        for attempt, outcome in zip(attempts, outcomes, strict=True):
            self.finish(attempt, outcome)

    def finish_fused(self, attempt: LiveAttempt, ended: Ended) -> None:
        """An attempt that had fused calls, whether or not the worker has gone on to any."""
        queue, (*earlier, last) = attempt.queue, (ended.outcome, *ended.fused)
        if last.value is None or self._state.is_stopping:
            # If the worker has crashed, nothing tells in which call.
            self._fusion.on_crash(queue)
            for file in filter(None, (outcome.value_file for outcome in ended.fused)):
                self._values.discard(queue.job, file)
            self.interrupt(attempt, ended.outcome)
            return
        for outcome in earlier:
            self._fusion.on_run(queue, attempt.values[0], outcome.ended - outcome.started)
            code = StateCode.FAILED if outcome.reason else _SUCCEEDED
            result = result_of(self._peers, attempt, code, outcome, ())
            chunk, is_passed_on = attempt.task.chunk, not outcome.value
            self._complete.add(queue.job, chunk, result, attempt.inputs, is_passed_on=is_passed_on)
            self.finished += 1
            attempt.advance()
        self.finish(attempt, last, read=ended.read)

    def interrupt(
        self, attempt: LiveAttempt, outcome: Outcome, more_output: MoreOutput = ()
    ) -> None:
        """Unless the task was cancelled, it runs again at no cost to its retries.

        But a policy would ask for one allocation after another for a task that outlasts them all.
        """
        task, seconds = attempt.task, outcome.ended - outcome.started
        if attempt.queue.cancels.stops(task.chunk, task.start, task.generation):
            self._add_result(
                attempt, StateCode.CANCELLED, replace(outcome, reason=None), more_output
            )
        elif self._peers.pilot.batch_job and self._walltime.has_outlasted(attempt.queue, seconds):
            self._add_result(
                attempt, StateCode.FAILED, replace(outcome, reason="timeout"), more_output
            )
        else:
            cut_off = replace(outcome, reason=None)
            self._keep_output(attempt, StateCode.CANCELLED, cut_off, more_output)
            self._requeue(attempt, replace(task, attempts=task.attempts + 1))

    def lose(self, attempt: LiveAttempt) -> None:
        job, has_started = attempt.queue.job, attempt.started is not None
        task = replace(attempt.task, attempts=attempt.task.attempts + has_started)
        is_final = task.crashes is Crashes.POISON and not self._state.is_stopping
        if has_started or is_final:
            self._events.add(Lost(self._events.now, job, attempt.index, attempt.number, is_final))
        if is_final:
            self._complete.add_without_result(job, [task], StateCode.NODE_LOST)
            self._end_finished(attempt)
        else:
            self._requeue(attempt, replace(task, crashes=task.crashes.and_one_more()))

    def give_back(self, attempts: list[LiveAttempt]) -> None:
        """They are of one run queue."""
        if attempts:
            self._queues.requeue(attempts[0].queue, list(as_ranges(attempts)))
        for attempt in attempts:
            self._end_unfinished(attempt)

    def cancel(self, job: int, cancels: Cancels) -> None:
        # With no queue there is nothing to remember: a new one fetches the cancels with its spec.
        for queue in self._queues.of_job(job):
            queue.drop_broadcast_cancels()
            self._queues.cancel(queue, cancels)
            for attempt in list(self):
                tasks = attempt.task, *(call.task for call in attempt.fused)
                if attempt.queue is queue and any(
                    cancels.stops(task.chunk, task.start, task.generation) for task in tasks
                ):
                    attempt.kill("cancel")

    def kill_all(self) -> None:
        for attempt in list(self):
            attempt.kill("stop")

    def on_retried(self, job: int) -> None:
        for queue in self._queues.of_job(job):
            self._failed.pop(queue, None)

    def _on_shed(self, attempt: LiveAttempt, outcome: Outcome) -> None:
        """Neither a rerun nor the failure says anything of the node's health, or uses a retry."""
        if attempt.kill_reason:
            self.interrupt(attempt, outcome)
            return
        if (rerun := self._reruns.plan(attempt, outcome)) is None:
            self._add_result(attempt, StateCode.FAILED, outcome, ())
            return
        self._note_start(attempt, outcome)
        self._keep_output(attempt, StateCode.CANCELLED, replace(outcome, reason=None), ())
        if rerun.elsewhere is None:
            self._requeue(attempt, rerun.task)
        else:
            self._reruns.hand_over(attempt.queue.job, rerun.task, rerun.elsewhere)
            self._end_unfinished(attempt)

    def _retry(self, attempt: LiveAttempt, outcome: Outcome) -> None:
        assert outcome.reason is not None
        queue, task = attempt.queue, attempt.task
        which = queue.job, attempt.index, attempt.number
        self._note_start(attempt, outcome)
        self._events.add(Retrying(outcome.ended, *which, outcome.reason, outcome.exit_code))
        task = replace(
            task,
            attempts=task.attempts + 1,
            failures=task.failures + 1,
            overflows=task.overflows + (outcome.reason == "memory"),
        )
        # If the node is to blame, a health check must find out before the retries are used up.
        if self._health.is_doubted(queue) and not task.has_lane:
            task = replace(task, start_order=LAST_IN_ORDER, lane=NoLane.ANY_SLOT)
        self._requeue(attempt, task)

    def _note_start(self, attempt: LiveAttempt, outcome: Outcome) -> None:
        """No launcher reports the start of a short attempt, and this one will leave no result."""
        if attempt.started is None:
            self.on_started(attempt, outcome.started, None)

    def _keep_output(
        self, attempt: LiveAttempt, code: int, outcome: Outcome, more_output: MoreOutput
    ) -> None:
        """Of an attempt after which the task is queued again."""
        if outcome.value_file:
            self._values.discard(attempt.queue.job, outcome.value_file)
        outcome = replace(outcome, value=None, value_file=None)
        result = result_of(self._peers, attempt, code, outcome, more_output)
        if result.has_output:
            self._complete.add_unfinished(attempt.queue.job, attempt.task.chunk, result)
            # Whoever is watching it waits for its last lines before printing the next attempt's.
            if outcome.ended - outcome.started > WORTH_A_COMMIT_S:
                self._complete.hurry()

    def _add_result(
        self,
        attempt: LiveAttempt,
        code: int,
        outcome: Outcome,
        more_output: MoreOutput,
        moved_bytes: int = 0,
    ) -> None:
        queue, task = attempt.queue, attempt.task
        result = result_of(
            self._peers, attempt, code, outcome, more_output, queue.take_effort(), moved_bytes
        )
        self.finished += 1
        self._complete.add(queue.job, task.chunk, result, attempt.inputs)
        # A core may be idle until this frees a dependant, or a task or the longest path may wait.
        if (
            not queue.tasks
            or queue.spec.depth
            or task.lane == NoLane.SAMPLE
            or (task.start_order and outcome.ended - outcome.started > WORTH_A_COMMIT_S)
        ):
            self._complete.hurry()
        if queue.spec.max_fails is not None and code == StateCode.FAILED:
            self._count_failure(queue, task, queue.spec.max_fails)
        self._end_finished(attempt)

    def _count_failure(self, queue: RunQueue, task: TaskRange, max_fails: int) -> None:
        """The job's home will cancel the rest too, but only after a round trip's more failures."""
        self._complete.hurry()
        self._failed[queue] = self._failed.get(queue, 0) + 1
        if self._failed[queue] >= max_fails:
            del self._failed[queue]
            self._queues.cancel(queue, Cancels(queued=task.generation))

    def _end_finished(self, attempt: LiveAttempt) -> None:
        # Until its result is recorded, a poison task would be blamed for what the next one does.
        if attempt.id == self._poison.running:
            on_recorded = partial(self._poison.on_ended, attempt.id)
            self._complete.when_recorded(attempt.queue.job, attempt.task.chunk, on_recorded)
        self._end(attempt)

    def _requeue(self, attempt: LiveAttempt, task: TaskRange) -> None:
        self._queues.requeue(attempt.queue, [task])
        self._end_unfinished(attempt)

    def _end_unfinished(self, attempt: LiveAttempt) -> None:
        """Its task has been queued again, here or on another node."""
        self._poison.on_ended(attempt.id)
        self._end(attempt)

    def _end(self, attempt: LiveAttempt) -> None:
        del self._live[attempt.id]
        if attempt.runner.auto_bytes:
            self._reruns.forget(attempt)
        if attempt.fused and (borrowed := attempt.borrowed()):
            self._queues.requeue(attempt.queue, borrowed)
        attempt.queue.end(attempt.tasks)
        self._queues.retire_if_empty(attempt.queue)
