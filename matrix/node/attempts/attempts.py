"""A task's life between the ready queue and the complete queue, wherever its processes run."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from matrix.model.outcome import Outcome, Output
from matrix.model.records import Cancels, Result, TaskRange
from matrix.model.requests import RecordStart, Running
from matrix.model.states import Crashes, NoLane, StateCode
from matrix.node.attempts.attempt import Run
from matrix.node.health.checks import Trials
from matrix.node.queues.complete import CompleteQueue
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import RunQueues
from matrix.node.queues.walltime import WalltimeLimit
from matrix.peers import Peers

PROBATION_LEASES = 6
"""A suspect has the node to itself, among suspects, for at most this many leases' time."""
WORTH_A_COMMIT_S = 0.02
"""A task that took this long is worth recording by itself, if others may be waiting for it."""
LAST_IN_ORDER = 1 << 31
"""After every task that has not failed yet."""
LOOK_AHEAD = 1024
"""The most ranges that are passed over in search of one to start."""


class Runs:
    """Each run that `begin` hands out ends in one of `finish`, `give_back`, `interrupt`, `lose`."""

    def __init__(
        self, peers: Peers, shares: RunQueues, complete: CompleteQueue, trials: Trials
    ) -> None:
        self._peers = peers
        self._shares = shares
        self._complete = complete
        self._trials = trials
        self.walltime: WalltimeLimit | None = None
        self.ids = itertools.count(1)
        self._runs: dict[int, Run] = {}
        self._suspect: Run | None = None
        self._probation = peers.clock.timer(self._acquit)
        self.is_stopping = False

    def __bool__(self) -> bool:
        return bool(self._runs)

    def next_range(self, share: RunQueue) -> TaskRange | None:
        """The first of its queued ranges that may start, as far as caution goes."""
        if self.walltime:
            self.walltime.park(self._shares, share)
        for task_range in itertools.islice(share.upcoming(), LOOK_AHEAD):
            # What may have killed one node must not get at the last copy of a partition.
            if task_range.crashes == Crashes.NONE or (
                self._peers.view.is_protected
                and (task_range.crashes is not Crashes.POISON or not self._suspect)
            ):
                return task_range
        return None

    def begin(self, share: RunQueue, count: int) -> list[Run]:
        """Take up to `count` neighbouring tasks from the queue, to be given to `clear`."""
        task_range = self.next_range(share)
        if task_range is None or (inputs := self._shares.inputs(share, task_range.chunk)) is None:
            return []
        if task_range.crashes == Crashes.POISON or task_range.lane > NoLane.ANY_SLOT:
            count = 1
        if self.walltime and not (count := self.walltime.in_time(share, task_range, inputs, count)):
            return []
        task_range = share.queue.take_from(task_range, count)
        if task_range.lane > NoLane.ANY_SLOT:
            share.busy.add(task_range.lane)
        runs = []
        for offset in range(task_range.start, task_range.stop):
            run = Run(next(self.ids), share, task_range, offset, inputs)
            runs.append(run)
            self._runs[run.id] = run
        share.runs += len(runs)
        if task_range.crashes == Crashes.POISON:
            self._suspect = runs[0]
            self._probation.set(PROBATION_LEASES * self._peers.cluster.lease_s)
        for upcoming in itertools.islice(share.upcoming(), 2):
            self._shares.inputs(share, upcoming.chunk)
        return runs

    def clear(self, runs: list[Run], launch: Callable[[list[Run]], None]) -> None:
        """Launch at once, or, for recovered tasks, when their home has recorded the start."""
        share, task_range = (
            runs[0].share,
            runs[0].task_range.part(runs[0].offset, runs[-1].offset + 1),
        )

        def on_recorded(_: None) -> None:
            killed = [run for run in runs if run.is_killed]
            launch([run for run in runs if not run.is_killed])
            for run in killed:
                self.give_back(run)

        if task_range.crashes == Crashes.NONE:
            launch(runs)
        else:
            starting = RecordStart(share.job, task_range, self._peers.started_on)
            self._peers.call(
                self._peers.home_of(share.job, task_range.chunk), starting, on_recorded
            )

    def finish(
        self, run: Run, outcome: Outcome, more_output: tuple[tuple[Output, Output], ...] = ()
    ) -> None:
        """The attempt ran to its own end."""
        share, task_range = run.share, run.task_range
        seconds = outcome.ended - outcome.started
        share.mean_s = seconds if share.mean_s is None else 0.9 * share.mean_s + 0.1 * seconds
        if self.is_stopping:
            self.interrupt(run, outcome)
            return
        self._trials.on_finished(
            share, task_range, has_failed=bool(outcome.reason), seconds=seconds
        )
        if outcome.reason is None:
            self._record(run, StateCode.SUCCEEDED, outcome, more_output)
        elif task_range.failures < share.spec.retries and not run.is_killed:
            overflows = task_range.overflows + (outcome.reason == "memory")
            task_range = replace(
                task_range,
                attempts=task_range.attempts + 1,
                failures=task_range.failures + 1,
                overflows=overflows,
            )
            # If the node is to blame, its trial comes before the task has used up its retries.
            if self._trials.is_doubted(share) and task_range.lane <= NoLane.ANY_SLOT:
                task_range = replace(task_range, start_order=LAST_IN_ORDER, lane=NoLane.ANY_SLOT)
            self._requeue(run, task_range)
        else:
            self._record(run, StateCode.FAILED, outcome, more_output)

    def give_back(self, run: Run) -> None:
        """It never started."""
        self._requeue(run, run.task_range)

    def interrupt(
        self, run: Run, outcome: Outcome, more_output: tuple[tuple[Output, Output], ...] = ()
    ) -> None:
        """We ended it. Unless it was cancelled, it runs again at no cost to its retries."""
        task_range = run.task_range
        if run.share.cancels.stops(task_range.chunk, task_range.start, task_range.generation):
            self._record(run, StateCode.CANCELLED, replace(outcome, reason=None), more_output)
        else:
            self._requeue(run, replace(task_range, attempts=task_range.attempts + 1))

    def lose(self, run: Run) -> None:
        """A launcher or a node died under it, perhaps because of it."""
        task_range = replace(
            run.task_range, attempts=run.task_range.attempts + (run.started is not None)
        )
        if task_range.crashes is not Crashes.POISON or self.is_stopping:
            self._requeue(run, replace(task_range, crashes=task_range.crashes.and_one_more()))
        else:
            self._complete.close(run.share.job, [task_range], StateCode.NODE_LOST)
            self._conclude(run)

    def cancel(self, share: RunQueue, cancels: Cancels) -> None:
        self._shares.cancel(share, cancels)
        for run in list(self._runs.values()):
            task_range = run.task_range
            if run.share is share and cancels.stops(
                task_range.chunk, task_range.start, task_range.generation
            ):
                self._kill(run)

    def stop(self) -> None:
        """From now on no attempt counts, even one that exits with 0."""
        self.is_stopping = True
        for run in list(self._runs.values()):
            self._kill(run)

    def holdings(self) -> Iterator[tuple[int, TaskRange]]:
        return ((run.share.job, run.task_range) for run in self._runs.values())

    def running(self) -> list[Running]:
        return [
            Running(
                run.share.job,
                task_range.chunk,
                task_range.start,
                task_range.attempts + 1,
                run.started,
                run.nodes,
                run.cpus,
                self._peers.host_names(run.nodes),
            )
            for run in self._runs.values()
            if run.started is not None and (task_range := run.task_range)
        ]

    def _kill(self, run: Run) -> None:
        if not run.is_killed:
            run.is_killed = True
            if run.kill is not None:
                run.kill(run)

    def _record(
        self, run: Run, code: int, outcome: Outcome, more_output: tuple[tuple[Output, Output], ...]
    ) -> None:
        share, task_range = run.share, run.task_range
        result = Result(
            task_range.start,
            task_range.generation,
            code,
            task_range.attempts + 1,
            run.nodes,
            run.cpus,
            outcome,
            more_output,
            None,
            share.steals,
            share.backoffs,
            run.widths,
            self._peers.host_names(run.nodes),
        )
        share.steals = share.backoffs = 0
        self._peers.counters.finished += 1
        self._complete.add(share.job, task_range.chunk, result)
        # A core may be idle until this frees a dependant, or the longest path may be waiting.
        if not share.queue or (
            task_range.start_order and outcome.ended - outcome.started > WORTH_A_COMMIT_S
        ):
            self._complete.hurry()
        if code == StateCode.FAILED and share.spec.max_fails is not None:
            self._complete.hurry()
            share.failed += 1
            # The job's home will say the same, but only after a round trip's worth of failures.
            if share.failed >= share.spec.max_fails:
                share.failed = 0
                self._shares.cancel(share, Cancels(queued=task_range.generation))
        self._conclude(run)

    def _conclude(self, run: Run) -> None:
        # Until its result is recorded, it would share the blame for what the next suspect does.
        if run is self._suspect:
            self._complete.when_recorded(
                run.share.job, run.task_range.chunk, partial(self._acquit, run)
            )
        self._end(run)

    def _acquit(self, run: Run | None = None) -> None:
        if run in (None, self._suspect):
            self._suspect = None
            self._probation.cancel()

    def _requeue(self, run: Run, task_range: TaskRange) -> None:
        self._shares.requeue(run.share, [task_range])
        self._acquit(run)
        self._end(run)

    def _end(self, run: Run) -> None:
        del self._runs[run.id]
        run.share.runs -= 1
        if run.share.busy:
            run.share.busy.discard(run.task_range.lane)
        self._shares.drop_if_empty(run.share)
