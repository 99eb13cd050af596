"""Shows a job's output and progress until it is finished."""

import json

from matrix.cli.printing import Printer
from matrix.cli.progress import display
from matrix.cli.rows import task_row
from matrix.cli.terminal import ReaderGone, line, say
from matrix.client import steering
from matrix.client.following import Interest, follow
from matrix.client.queries import JobReader, Task
from matrix.client.session import Session
from matrix.model.records import Summary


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

    def watch(self, interest: Interest, done_before: int = 0) -> Summary:
        progress = display(self._reader.id, done_before, quiet=self._quiet)
        try:
            for summary, tasks in follow(self._session, self._reader, interest):
                for task in filter(self._is_shown, tasks):
                    progress.hide()
                    self._print(task)
                self._printer.end_line()
                progress.update(summary)
        finally:
            progress.hide()
        return summary

    def watch_or_cancel(self, interest: Interest, done_before: int = 0) -> Summary:
        """The job ends with its watcher: on Ctrl-C, and when nobody reads the output."""
        try:
            return self.watch(interest, done_before)
        except ReaderGone:
            steering.cancel(self._session, self._reader)
            raise
        except KeyboardInterrupt:
            say(f"cancelling job {self._reader.id}")
            summary = steering.cancel(self._session, self._reader)
            say(f"{summary.succeeded:,} of {summary.total:,} succeeded; --resume runs the rest")
            raise

    def _is_shown(self, task: Task) -> bool:
        """What an earlier job ran has been printed before."""
        if (result := task.result) is None:
            return self._as_json
        has_output = result.outcome.stdout or result.outcome.stderr or result.more_output
        return result.origin is None and bool(self._as_json or has_output)

    def _print(self, task: Task) -> None:
        if self._as_json:
            line(json.dumps(task_row(self._reader.job, task, {})))
        else:
            self._printer.print(task, "stdout", err=False)
            self._printer.print(task, "stderr", err=True)
