"""`matrix.Client`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Self, Unpack

from matrix.client.history.samples import History
from matrix.client.query.jobs import all_jobs, find_job, require_jobs
from matrix.client.query.reader import JobReader, Table
from matrix.client.query.rows import job_rows
from matrix.client.resume.result import say_resumed
from matrix.client.session import Session
from matrix.client.submit.description import submit_described
from matrix.cluster.directory import Directory
from matrix.futures.options import flag, refuse_unknown, whole
from matrix.jobs.commands import Commands, SubmitOptions, describe, earlier_work
from matrix.jobs.connection import KeptTable, as_client_errors, say
from matrix.jobs.job import Job, as_typed, cancel_jobs
from matrix.jobs.records import JobStatus


class Client:
    """Submits jobs of commands, and reads any job, as the `matrix` command does.

    Jobs belong to the cluster directory `dir`, by default `$MATRIX_DIR` or `./.matrix`. They go
    on when the program ends. `queue` is the default for `submit`.

    Bad input raises ValueError. A cluster that is missing or lost raises ConnectionError.
    """

    def __init__(self, dir: str | os.PathLike[str] | None = None, *, queue: bool = False) -> None:
        self._table = KeptTable(Directory.find(dir))
        self._queue = queue

    @property
    def dir(self) -> Path:
        return self._table.directory.path

    def submit(self, commands: Commands, **options: Unpack[SubmitOptions]) -> Job:
        """Store a job with a task for each command: a line of bash, or a list of words.

        It needs a cluster that is up, an allocation policy, or `queue=True`.
        """
        refuse_unknown(options, SubmitOptions)
        with as_client_errors():
            queue = flag("queue", options.get("queue", self._queue))
            description, earlier = describe(commands, options), earlier_work(options)

            def submit(session: Session, history: History) -> JobReader:
                reader, resumed = submit_described(
                    session, description, earlier, say, owns=False, history=history
                )
                if earlier.resume:
                    say_resumed(reader, resumed, say, quiet=False)
                return reader

            return Job(self._table, self._table.submit(submit, queue=queue))

    def job(self, id_or_name: int | str) -> Job:
        """A name means the latest job that has it."""
        typed = as_typed(id_or_name)
        with as_client_errors():
            return Job(self._table, self._table.read(lambda table: find_job(table, typed).id))

    def jobs(self, ids: Iterable[Job | int] | None = None) -> list[JobStatus]:
        """The status of each of these jobs, in this order; or of all, oldest first."""

        def read(table: Table) -> list[JobStatus]:
            readers = all_jobs(table) if wanted is None else require_jobs(table, wanted)
            return [JobStatus(**row) for row in job_rows(table, readers)]

        with as_client_errors():
            wanted = None if ids is None else _ids_of(ids)
            return self._table.read(read)

    def cancel(self, ids: Iterable[Job | int]) -> list[JobStatus]:
        """Cancel these jobs together. Returns when their processes are dead."""
        with as_client_errors():
            if not (wanted := _ids_of(ids)):
                return []
            # First, as a wrong id should start no cluster.
            self._table.read(lambda table: list(require_jobs(table, wanted)))
            return cancel_jobs(self._table, wanted)

    def close(self) -> None:
        """Disconnect. Its jobs go on, and a later call connects again."""
        with as_client_errors():
            self._table.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _ids_of(jobs: Iterable[Job | int]) -> list[int]:
    if isinstance(jobs, str) or not isinstance(jobs, Iterable):
        raise TypeError(f"this takes a list of jobs or ids, not {jobs!r:.80}. For one, use job().")
    return [job.id if isinstance(job, Job) else whole("a job's id", job) for job in jobs]
