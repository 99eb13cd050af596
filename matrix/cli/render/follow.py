"""Shows a job's output and progress until it is finished."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager

from matrix.cli.out_of_time import WAY_ON
from matrix.cli.render.progress import display
from matrix.cli.render.rows import task_row
from matrix.cli.render.summary import can_resume
from matrix.cli.render.task_output import Printer
from matrix.cli.render.terminal import OutputFailed, line, say
from matrix.client import control
from matrix.client.query.follow import Interest, await_end, follow
from matrix.client.query.jobs import JobReader, Task
from matrix.client.query.output import has_output
from matrix.client.query.time_left import TimeLeft
from matrix.client.query.walltime import is_out_of_time
from matrix.client.session import Session
from matrix.formats.wording import plural
from matrix.model.errors import OutOfTime
from matrix.model.records import Summary
from matrix.model.states import StateCode

LOOK_S = 2.0


class Watcher:
    def __init__(
        self,
        session: Session,
        reader: JobReader,
        *,
        quiet: bool,
        tag: bool = False,
        as_json: bool = False,
    ) -> None:
        self._session = session
        self._reader = reader
        self._printer = Printer(session.directory.output(reader.id), tag=tag)
        self._quiet = quiet
        self._as_json = as_json
        self._looked_at = time.monotonic()
        self._looked_stuck = False
        self._version = -1

    def watch(self, interest: Interest, done_before: int = 0) -> Summary:
        forecast = TimeLeft(self._session, self._reader).left_s
        progress = display(self._reader.id, done_before, quiet=self._quiet, forecast=forecast)
        try:
            for summary, tasks in follow(self._session, self._reader, interest):
                for task in filter(self._is_shown, tasks):
                    progress.hide()
                    self._print(task)
                progress.update(summary)
                self._refuse_to_idle(summary)
        finally:
            progress.hide()
        if self._as_json and interest != "in-order":
            for task in self._reader.without_results():
                self._print(task)
        return summary

    def _refuse_to_idle(self, summary: Summary) -> None:
        """Two looks must agree, with no result in between, as one may miss a task in transit."""
        now = time.monotonic()
        if summary.version != self._version:
            self._version, self._looked_at, self._looked_stuck = summary.version, now, False
        elif self._session.settings.walltime and now - self._looked_at >= LOOK_S:
            was_stuck, self._looked_at = self._looked_stuck, now
            self._looked_stuck = is_out_of_time(self._session, self._reader.job)
            if was_stuck and self._looked_stuck:
                raise OutOfTime(
                    f"job {self._reader.id} has {plural(summary.total - summary.done, 'task')} "
                    f"left, and none would finish before the allocation ends.\n{WAY_ON}"
                )

    def _is_shown(self, task: Task) -> bool:
        if self._quiet and task.code == StateCode.SUCCEEDED:
            return False
        if self._as_json:
            return True
        # What an earlier job ran has been printed before.
        return (result := task.result) is not None and result.origin is None and has_output(result)

    def _print(self, task: Task) -> None:
        if self._as_json:
            line(json.dumps(task_row(self._reader.job, task, {})))
        else:
            self._printer.print(task, "stdout", err=False)
            self._printer.print(task, "stderr", err=True)


@contextmanager
def owning(session: Session, reader: JobReader) -> Iterator[None]:
    """The job is cancelled on Ctrl-C, and when its output has nowhere to go."""
    try:
        yield
    except OutputFailed:
        control.cancel(session, reader)
        raise
    except KeyboardInterrupt:
        control.order_cancel(session, reader)
        say(f"cancelling job {reader.id}; Ctrl-C again leaves its tasks to stop by themselves")
        summary = await_end(session, reader)
        advice = "; --resume runs the rest" if can_resume() else ""
        say(f"{summary.succeeded:,} of {summary.total:,} succeeded{advice}")
        raise
