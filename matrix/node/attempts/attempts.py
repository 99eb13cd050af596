"""A task's life between the ready queue and the complete queue, wherever its processes run."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from matrix.model.outcome import Outcome, Output
from matrix.model.records import (
    ANYONE,
    CANCELLED,
    FAILED,
    NODE_LOST,
    SUCCEEDED,
    SUSPECT,
    TRUSTED,
    Cancels,
    Lot,
    Result,
)
from matrix.model.requests import Running, Starting
from matrix.node.attempts.attempt import Run
from matrix.node.health.checks import Trials
from matrix.node.queues.complete import CompleteQueue
from matrix.node.queues.run_queue import Share
from matrix.node.queues.run_queues import Shares
from matrix.node.queues.walltime import Term
from matrix.peers import Peers

PROBATION_LEASES = 6
"""A suspect has the node to itself, among suspects, for at most this many leases' time."""
WORTH_A_COMMIT_S = 0.02
"""A task that took this long is worth recording by itself, if others may be waiting for it."""
LAST_TURN = 1 << 31
"""After every task that has not failed yet."""
LOOK_AHEAD = 1024
"""The most lots that are passed over in search of one to start."""


class Runs:
    """Each run that `begin` hands out ends in one of `finish`, `give_back`, `interrupt`, `lose`."""

    def __init__(
        self, peers: Peers, shares: Shares, complete: CompleteQueue, trials: Trials
    ) -> None:
        self._peers = peers
        self._shares = shares
        self._complete = complete
        self._trials = trials
        self.term: Term | None = None
        self.ids = itertools.count(1)
        self._runs: dict[int, Run] = {}
        self._suspect: Run | None = None
        self._probation = peers.agenda.alarm(self._acquit)
        self.is_stopping = False

    def __bool__(self) -> bool:
        return bool(self._runs)

    def next_lot(self, share: Share) -> Lot | None:
        """The first of its queued lots that may start, as far as caution goes."""
        if self.term:
            self.term.park(self._shares, share)
        for lot in itertools.islice(share.upcoming(), LOOK_AHEAD):
            # What may have killed one node must not get at the last copy of a partition.
            if lot.caution == TRUSTED or (
                self._peers.view.is_protected and (lot.caution < SUSPECT or not self._suspect)
            ):
                return lot
        return None

    def begin(self, share: Share, count: int) -> list[Run]:
        """Take up to `count` neighbouring tasks from the queue, to be given to `clear`."""
        lot = self.next_lot(share)
        if lot is None or (inputs := self._shares.inputs(share, lot.chunk)) is None:
            return []
        if lot.caution == SUSPECT or lot.worker > ANYONE:
            count = 1
        if self.term and not (count := self.term.in_time(share, lot, inputs, count)):
            return []
        lot = share.queue.take_from(lot, count)
        if lot.worker > ANYONE:
            share.busy.add(lot.worker)
        runs = []
        for offset in range(lot.start, lot.stop):
            run = Run(next(self.ids), share, lot, offset, inputs)
            runs.append(run)
            self._runs[run.id] = run
        share.runs += len(runs)
        if lot.caution == SUSPECT:
            self._suspect = runs[0]
            self._probation.set(PROBATION_LEASES * self._peers.cluster.lease_s)
        for upcoming in itertools.islice(share.upcoming(), 2):
            self._shares.inputs(share, upcoming.chunk)
        return runs

    def clear(self, runs: list[Run], launch: Callable[[list[Run]], None]) -> None:
        """Launch at once, or, for recovered tasks, when their home has recorded the start."""
        share, lot = runs[0].share, runs[0].lot.part(runs[0].offset, runs[-1].offset + 1)

        def on_recorded(_: None) -> None:
            killed = [run for run in runs if run.is_killed]
            launch([run for run in runs if not run.is_killed])
            for run in killed:
                self.give_back(run)

        if lot.caution == TRUSTED:
            launch(runs)
        else:
            starting = Starting(share.job, lot, self._peers.mark)
            self._peers.call(self._peers.home_of(share.job, lot.chunk), starting, on_recorded)

    def finish(
        self, run: Run, outcome: Outcome, more_output: tuple[tuple[Output, Output], ...] = ()
    ) -> None:
        """The attempt ran to its own end."""
        share, lot = run.share, run.lot
        seconds = outcome.ended - outcome.started
        share.mean_s = seconds if share.mean_s is None else 0.9 * share.mean_s + 0.1 * seconds
        if self.is_stopping:
            self.interrupt(run, outcome)
            return
        self._trials.on_finished(share, lot, has_failed=bool(outcome.reason), seconds=seconds)
        if outcome.reason is None:
            self._record(run, SUCCEEDED, outcome, more_output)
        elif lot.failures < share.spec.retries and not run.is_killed:
            overflows = lot.overflows + (outcome.reason == "memory")
            lot = replace(
                lot, attempts=lot.attempts + 1, failures=lot.failures + 1, overflows=overflows
            )
            # If the node is to blame, its trial comes before the task has used up its retries.
            if self._trials.is_doubted(share) and lot.worker <= ANYONE:
                lot = replace(lot, turn=LAST_TURN, worker=ANYONE)
            self._requeue(run, lot)
        else:
            self._record(run, FAILED, outcome, more_output)

    def give_back(self, run: Run) -> None:
        """It never started."""
        self._requeue(run, run.lot)

    def interrupt(
        self, run: Run, outcome: Outcome, more_output: tuple[tuple[Output, Output], ...] = ()
    ) -> None:
        """We ended it. Unless it was cancelled, it runs again at no cost to its retries."""
        lot = run.lot
        if run.share.cancels.stops(lot.chunk, lot.start, lot.generation):
            self._record(run, CANCELLED, replace(outcome, reason=None), more_output)
        else:
            self._requeue(run, replace(lot, attempts=lot.attempts + 1))

    def lose(self, run: Run) -> None:
        """A launcher or a node died under it, perhaps because of it."""
        lot = replace(run.lot, attempts=run.lot.attempts + (run.started is not None))
        if lot.caution < SUSPECT or self.is_stopping:
            self._requeue(run, replace(lot, caution=min(lot.caution + 1, SUSPECT)))
        else:
            self._complete.close(run.share.job, [lot], NODE_LOST)
            self._conclude(run)

    def cancel(self, share: Share, cancels: Cancels) -> None:
        self._shares.cancel(share, cancels)
        for run in list(self._runs.values()):
            lot = run.lot
            if run.share is share and cancels.stops(lot.chunk, lot.start, lot.generation):
                self._kill(run)

    def stop(self) -> None:
        """From now on no attempt counts, even one that exits with 0."""
        self.is_stopping = True
        for run in list(self._runs.values()):
            self._kill(run)

    def holdings(self) -> Iterator[tuple[int, Lot]]:
        return ((run.share.job, run.lot) for run in self._runs.values())

    def running(self) -> list[Running]:
        return [
            Running(
                run.share.job,
                lot.chunk,
                lot.start,
                lot.attempts + 1,
                run.started,
                run.nodes,
                run.cpus,
                self._peers.host_names(run.nodes),
            )
            for run in self._runs.values()
            if run.started is not None and (lot := run.lot)
        ]

    def _kill(self, run: Run) -> None:
        if not run.is_killed:
            run.is_killed = True
            if run.kill is not None:
                run.kill(run)

    def _record(
        self, run: Run, code: int, outcome: Outcome, more_output: tuple[tuple[Output, Output], ...]
    ) -> None:
        share, lot = run.share, run.lot
        result = Result(
            lot.start,
            lot.generation,
            code,
            lot.attempts + 1,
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
        self._complete.add(share.job, lot.chunk, result)
        # A core may be idle until this frees a dependant, or the longest path may be waiting.
        if not share.queue or (lot.turn and outcome.ended - outcome.started > WORTH_A_COMMIT_S):
            self._complete.hurry()
        if code == FAILED and share.spec.max_fails is not None:
            self._complete.hurry()
            share.failed += 1
            # The job's home will say the same, but only after a round trip's worth of failures.
            if share.failed >= share.spec.max_fails:
                share.failed = 0
                self._shares.cancel(share, Cancels(queued=lot.generation))
        self._conclude(run)

    def _conclude(self, run: Run) -> None:
        # Until its result is recorded, it would share the blame for what the next suspect does.
        if run is self._suspect:
            self._complete.when_recorded(run.share.job, run.lot.chunk, partial(self._acquit, run))
        self._end(run)

    def _acquit(self, run: Run | None = None) -> None:
        if run in (None, self._suspect):
            self._suspect = None
            self._probation.cancel()

    def _requeue(self, run: Run, lot: Lot) -> None:
        self._shares.requeue(run.share, [lot])
        self._acquit(run)
        self._end(run)

    def _end(self, run: Run) -> None:
        del self._runs[run.id]
        run.share.runs -= 1
        if run.share.busy:
            run.share.busy.discard(run.lot.worker)
        self._shares.drop_if_empty(run.share)
