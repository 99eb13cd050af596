"""Tells a client that waits for a job when no more of it will run in the time that there is."""

import time

from matrix.client.query.clock import time_of
from matrix.client.query.reader import JobReader
from matrix.client.query.walltime import PilotCheck, advised, how_to_continue
from matrix.client.session import Session
from matrix.formats.wording import plural
from matrix.model.errors import OutOfTime
from matrix.model.node_requests import GetStatus, Queued
from matrix.model.records import Job, Summary
from matrix.model.requests import CloseWindow

CHECK_S, FILL_CHECK_S = 2.0, 0.5
"""The least time between two checks. A `--fill` job is meant to end in this way."""


class TimeCheck:
    def __init__(self, session: Session, reader: JobReader) -> None:
        self._session = session
        self._job = job = reader.job
        self._pilot = PilotCheck(session, job.id, how_to_continue(job))
        is_released = job.overrides.is_window_closed and not job.overrides.is_held
        self._is_filled = job.spec.fill_until is not None and not is_released
        self._checked_at = time.monotonic()
        self._seemed_stuck = False
        self._version = -1

    def check(self, summary: Summary) -> None:
        """Raises OutOfTime if the job's nodes have gone, or have no time for its remaining tasks.

        One check may miss a task in transit, so two must agree, with no result between them.
        """
        self._pilot.check()
        now = time.monotonic()
        if summary.version != self._version:
            self._version, self._checked_at, self._seemed_stuck = summary.version, now, False
        elif now - self._checked_at >= (FILL_CHECK_S if self._is_filled else CHECK_S):
            was_stuck, self._checked_at = self._seemed_stuck, now
            has_end = any(one.pilot.walltime for one in self._session.pilots.values())
            stuck = self._stuck() if has_end or self._is_filled else None
            if stuck and self._is_filled and not _accounts_for(stuck, summary, self._job.id):
                stuck = None
            self._seemed_stuck = stuck is not None
            if was_stuck and stuck is not None:
                raise self._give_up(summary, stuck)

    def _stuck(self) -> list[Queued] | None:
        """The queues of the job and of those that it waits for, if none has time to start a task.

        None also while any of those jobs runs one.
        """
        session, job, queued = self._session, self._job, []
        for each in (job.id, *job.spec.earlier_jobs):
            statuses = session.ask_nodes(GetStatus(each))
            is_running = any(run.job == each for one in statuses.values() for run in one.running)
            if is_running or statuses.keys() != session.view.by_name.keys():
                return None
            queued += [queue for status in statuses.values() for queue in status.queued]
            until = job.spec.fill_until if self._is_filled else None
            if until and all(time_of(status) >= until for status in statuses.values()):
                return queued
        return queued if queued and all(queue.is_out_of_time for queue in queued) else None

    def _give_up(self, summary: Summary, queued: list[Queued]) -> OutOfTime:
        session, job = self._session, self._job
        left = f"job {job.id} has {plural(summary.total - summary.done, 'task')} left"
        if not self._is_filled:
            trouble = f"{left}, and none would finish before the allocation ends, by its --timeout."
            return OutOfTime(advised(trouble, how_to_continue(job)))
        if job.spec.has_window:
            session.call(session.home_of(job.id), CloseWindow(job.id))
        ranges = (tasks for queue in queued if queue.job == job.id for tasks in queue.ranges)
        cut_off = sum(len(one) for one in ranges if one.attempts > one.failures + one.overflows)
        return unfilled(job, summary, cut_off)


def _accounts_for(queued: list[Queued], summary: Summary, job: int) -> bool:
    """False if some task is about to start, or has a result that is yet to be recorded."""
    own = sum(len(tasks) for queue in queued if queue.job == job for tasks in queue.ranges)
    return not own or own + summary.waiting + summary.done >= summary.total


def unfilled(job: Job, summary: Summary, cut_off: int = 0) -> OutOfTime:
    counts = {"succeeded": summary.succeeded, "failed": summary.failed}
    done = ", ".join(f"{n:,} {state}" for state, n in counts.items() if n or state == "succeeded")
    left, end = summary.total - summary.done, "window" if job.spec.has_window else "allocation"
    lines = [f"job {job.id}: {done}, and {plural(left, 'task')} did not fit the {end}."]
    if cut_off:
        lines.append(f"Of those, {cut_off:,} had started, and did not end in time.")
    if summary.failed:
        lines.append(f"`matrix explain {job.id}` says why tasks failed.")
    if job.spec.has_window:
        lines.append(
            "The job is held. `matrix run --resume` does the rest, and so does "
            f"`matrix release {job.id}` with a cluster up."
        )
    else:
        lines.append(how_to_continue(job))
    return OutOfTime("\n".join(lines))
