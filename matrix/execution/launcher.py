"""The launcher's side of the contract in matrix.model.launching: seats, backlogs and the lease."""

import os
import time
from typing import TYPE_CHECKING, assert_never

from msgspec import Struct, field

from matrix.execution import descriptors, processes
from matrix.execution.backlog import Backlog
from matrix.execution.environment import Share, Site
from matrix.execution.errors import LaunchError, Starved
from matrix.execution.link import Link, Stop
from matrix.execution.loop import Alarm, Loop, clock
from matrix.execution.news import News
from matrix.execution.signals import Signals
from matrix.execution.starting import Starter
from matrix.execution.supervisor import Supervisor
from matrix.model.launching import (
    Attempt,
    Define,
    Ended,
    Feed,
    Kill,
    Lease,
    Order,
    Relayed,
    Seat,
    Undefine,
)
from matrix.model.outcome import Outcome

if TYPE_CHECKING:
    from matrix.execution.teams.casting import Teams
    from matrix.execution.workers.functions import Functions


class _Job(Struct):
    starter: Starter
    backlog: Backlog = field(default_factory=Backlog)
    seats: int = 0
    """Between events each holds a run, and without one the backlog is empty."""


class Launcher:
    def __init__(self, fd: int, site: Site) -> None:
        self._site = site
        self._budget = descriptors.Budget()
        self._null = os.open(os.devnull, os.O_RDWR)
        self._loop = loop = Loop()
        self._signals = Signals(loop, self._on_child)
        self._news = News(loop, Link(loop, fd, self._on_order).send)
        self._alarm = Alarm(loop, self._on_alarm)
        self._supervisor = Supervisor(loop, self._alarm)
        self._teams: Teams | None = None
        self._functions: Functions | None = None
        self._jobs: dict[int, _Job] = {}
        self._lease: float | None = None

    def serve(self) -> None:
        """Until the daemon is gone. Not even a crash leaves a task running."""
        try:
            while True:
                self._loop.turn()
                if self._news.urgent:
                    self._news.publish()
        except Stop:
            pass
        finally:
            self._supervisor.abandon_all()
            processes.kill_descendants()
            if self._teams is not None:
                self._teams.tidy()
        for run in self._supervisor.runs.values():
            run.discard()
        if self._functions is not None:
            self._functions.close()

    def _on_order(self, order: Order) -> None:
        # A lease that ran out during a pause is not revived by a renewal waiting in the socket:
        # the tasks may have been given to another node in between.
        self._check_lease()
        match order:
            case Feed() if self._functions is not None and order.group in self._functions:
                self._functions.feed(order)
                self._watch_lease()
            case Feed():
                if self._functions is not None:
                    self._functions.make_room(order.seats)
                self._feed(order)
            case Lease(until):
                self._lease = until
                self._watch_lease()
            case Kill(attempts, at_once):
                self._kill(set(attempts), at_once)
            case Relayed(attempt, piece, data):
                # The piece may have ended while this was on its way.
                if (run := self._supervisor.runs.get(attempt)) and run.role:
                    run.role.on_relay(piece, data)
            case Define() if order.spec.python is not None:
                self._load_functions().define(order)
            case Undefine(group) if self._functions is not None and group in self._functions:
                self._functions.undefine(group)
            case Define(group, job, spec):
                starter = Starter(self._loop, self._site, self._null, group, job, spec)
                self._jobs[group] = _Job(starter)
            case Undefine(group):
                assert not self._jobs[group].seats
                del self._jobs[group]
                # Staying in the job's directory would keep its file system from being unmounted.
                os.chdir("/")
                if self._teams is not None and not self._jobs:
                    self._teams.tidy()
            case _:
                assert_never(order)

    def _on_child(self) -> None:
        self._check_lease()
        for run in self._supervisor.reap():
            if run.spec.python is not None:
                self._load_functions().on_over(run)
                continue
            job = self._jobs[run.group]
            spare = job.starter.spare
            if job.backlog and run.may_pass_pipes():
                spare += run.captures()
            self._news.ended(run.finish(keeps_pipes=bool(spare)))
            self._budget.release(run.attempt.id)
            self._fill(job, run.seat)
            while spare:
                spare.pop().close()

    def _on_alarm(self) -> None:
        self._on_child()
        self._supervisor.enforce_deadlines()
        now = clock()
        for job in self._jobs.values():
            self._news.returned(job.backlog.remove_overdue(now))
            self._alarm.ring_by(job.backlog.deadline())
        self._watch_lease()

    def _feed(self, feed: Feed) -> None:
        job = self._jobs[feed.group]
        job.backlog.extend(feed.attempts, clock())
        job.seats += len(feed.seats)
        for seat in feed.seats:
            self._fill(job, seat)
        if not job.seats or self._lease is None:
            self._news.returned(job.backlog.remove_all())
        job.backlog.mark_full()
        self._alarm.ring_by(job.backlog.deadline())
        self._watch_lease()

    def _kill(self, attempts: set[int], at_once: bool) -> None:
        for job in self._jobs.values():
            self._news.returned(job.backlog.remove(attempts))
        self._supervisor.interrupt(attempts, at_once)
        if self._functions is not None:
            self._functions.kill(attempts, at_once)

    def _fill(self, job: _Job, seat: Seat) -> None:
        """Start the job's next attempt in an empty seat, or else free the seat."""
        while self._check_lease() and (attempt := job.backlog.take()):
            if job.backlog.ran_low():
                self._news.urgent = True
            try:
                self._start(job, seat, attempt)
                return
            except LaunchError as error:
                now = time.time()
                outcome = Outcome("launch", error.exit_code, now, now, stderr=error.line)
                self._news.ended(Ended(attempt.id, outcome))
            except Starved:
                self._news.returned([attempt.id])
                self._news.starved()
                break
        self._news.freed(seat.id)
        job.seats -= 1
        if not job.seats:
            self._news.returned(job.backlog.remove_all())

    def _start(self, job: _Job, seat: Seat, attempt: Attempt) -> None:
        starter, team = job.starter, attempt.team
        run = starter.new_run(seat, attempt)
        extra = self._load_teams().descriptors(run.spec.demand.launch, team) if team else 0
        if not self._budget.reserve(attempt.id, extra):
            raise Starved
        try:
            starter.open(run)
            if team:
                self._load_teams().begin(starter, run, team)
            else:
                share = Share(seat.cores, seat.cpu_ids, seat.gpu_ids)
                self._supervisor.lead(run, starter.spawn(run, share))
        except (LaunchError, Starved) as error:
            if isinstance(error, LaunchError):
                run.remark = error.line
            run.discard()
            self._budget.release(attempt.id)
            raise
        self._supervisor.add(run)
        self._news.started(attempt.id, run.started)

    def _load_teams(self) -> "Teams":
        """Most launchers never see a rank, and start sooner without this package."""
        if self._teams is None:
            from matrix.execution.teams.casting import Teams

            self._teams = Teams(self._loop, self._supervisor, self._news)
        return self._teams

    def _load_functions(self) -> "Functions":
        """Likewise for function calls."""
        if self._functions is None:
            from matrix.execution.workers.functions import Functions
            from matrix.execution.workers.pool import Pool

            loop, news = self._loop, self._news
            pool = Pool(loop, self._site, self._null, news, self._supervisor, self._budget)
            self._functions = Functions(loop, news, pool, self._check_lease)
        return self._functions

    def _check_lease(self) -> bool:
        """Whether tasks may run. The first call after the lease runs out stops them."""
        if self._lease is None:
            return False
        if clock() < self._lease:
            return True
        self._lease = None
        self._supervisor.abandon_all()
        for job in self._jobs.values():
            self._news.returned(job.backlog.remove_all())
        return False

    def _watch_lease(self) -> None:
        # With nothing to kill, its end can wait until the next order.
        if self._supervisor.runs and self._lease is not None and self._check_lease():
            self._alarm.ring_by(self._lease)
