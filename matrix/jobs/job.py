"""`matrix.Job`."""

import math
import os
import time
from collections.abc import Callable
from numbers import Integral
from typing import TypeVar

from matrix.client import control
from matrix.client.query.follow import follow
from matrix.client.query.jobs import find_job, require_jobs
from matrix.client.query.output import JobOutput, OutputLost
from matrix.client.query.reader import JobReader, Table
from matrix.client.query.rows import job_rows, task_row
from matrix.client.query.running import read_activity
from matrix.client.query.selection import Selection, select_in, selected
from matrix.client.query.walltime import PilotCheck
from matrix.client.session import Session
from matrix.client.tables import current_summary, open_job
from matrix.client.waiting import open_to_wait, source_to_wait_in
from matrix.futures.options import whole
from matrix.jobs.connection import KeptTable, as_client_errors
from matrix.jobs.records import JobStatus, TaskLogs, TaskStatus
from matrix.model.errors import InputError

T = TypeVar("T")


def as_typed(job: int | str) -> str:
    """A job's id or name, as the command line has it."""
    if isinstance(job, bool) or not isinstance(job, Integral | str):
        raise TypeError(f"a job is known by its id or its name, not by {job!r:.80}")
    return str(job)


class Job:
    """A job of a cluster directory. `Client.submit` and `Client.job` return one."""

    def __init__(self, table: KeptTable, id: int) -> None:
        self._table = table
        self._id = id

    @property
    def id(self) -> int:
        """It lasts as long as the directory, and every `matrix` command takes it."""
        return self._id

    def __repr__(self) -> str:
        return f"<matrix.Job {self.id} in {self._table.directory.path}>"

    def status(self) -> JobStatus:
        return self._read(lambda table, reader: JobStatus(**next(job_rows(table, [reader]))))

    def tasks(self) -> list[TaskStatus]:
        """In index order."""

        def read(table: Table, reader: JobReader) -> list[TaskStatus]:
            running, now = read_activity(table)
            return [TaskStatus(**task_row(reader.job, one, running, now)) for one in reader.tasks()]

        return self._read(read)

    def logs(self, index: int) -> TaskLogs:
        """Raises OSError if some of the output was in a file that is gone."""
        task = self._read(lambda _, reader: next(selected(reader, _select(reader, index))))
        if task.last is None:
            return TaskLogs(index=task.index, stdout=None, stderr=None)
        with as_client_errors(), JobOutput(self._table.directory.output(self.id)) as output:
            try:
                stdout = os.fsdecode(b"".join(output.read(task.last, "stdout")))
                stderr = os.fsdecode(b"".join(output.read(task.last, "stderr")))
            except OutputLost as error:
                raise OSError(f"job {self.id}, task {index}: {error}") from None
        return TaskLogs(index=task.index, stdout=stdout, stderr=stderr)

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Returns when every task has ended, however it has. Raises TimeoutError."""
        until = time.monotonic() + (math.inf if timeout is None else timeout)
        if not self._read(lambda table, reader: current_summary(table, reader).is_finished):
            with as_client_errors():
                self._table.close()  # No allocation could start while it kept a brief cluster.
                if not self._follow(until):
                    raise TimeoutError(f"job {self.id} is unfinished after {timeout} seconds")
        return self.status()

    def cancel(self, *indexes: int) -> JobStatus:
        """Cancel the job, or these of its tasks. Returns when their processes are dead."""
        with as_client_errors():
            if not indexes:
                return cancel_jobs(self._table, [self.id])[0]
            selection = self._read(lambda _, reader: _select(reader, *indexes))
            with self._table.writing() as session:
                reader = find_job(session, str(self.id))
                control.cancel_tasks(session, reader, selection)
                return JobStatus(**next(job_rows(session, [reader])))

    def _read(self, read: Callable[[Table, JobReader], T]) -> T:
        with as_client_errors():
            return self._table.read(lambda table: read(table, find_job(table, str(self.id))))

    def _follow(self, until: float) -> bool:
        """Whether the job has finished. It has a table of its own, to keep no thread waiting."""
        with open_to_wait(self._table.directory) as table, open_job(table, str(self.id)) as reader:
            if current_summary(table, reader).is_finished:
                return True
            source = source_to_wait_in(table, reader)
            pilot = PilotCheck(source, self.id) if isinstance(source, Session) else None
            for progress in follow(source, reader, "nothing", until=until):
                if progress.summary.is_finished:
                    return True
                if pilot:
                    pilot.check()
        return False


def cancel_jobs(table: KeptTable, ids: list[int]) -> list[JobStatus]:
    with table.writing() as session:
        readers = list(require_jobs(session, ids))
        control.cancel_all(session, readers)
        return [JobStatus(**row) for row in job_rows(session, readers)]


def _select(reader: JobReader, *indexes: int) -> Selection:
    wanted = sorted({whole("a task's index", index, 0) for index in indexes})
    selection = select_in(reader, ",".join(map(str, wanted)), control.MAX_CANCELLED)
    if sum(map(len, selection.values())) < len(wanted):
        missing = set(wanted) - {task.index for task in selected(reader, selection)}
        raise InputError(f"job {reader.id} has no task {min(missing)}")
    return selection
