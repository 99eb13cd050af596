"""Cancels, retries and forgets jobs."""

import shutil

from matrix.client.following import await_end, follow
from matrix.client.queries import JobReader
from matrix.client.session import Session
from matrix.model.job import CHUNK_TASKS
from matrix.model.records import PENDING, Summary
from matrix.model.requests import Cancel, Compact, Erase, Forget, Retry


def cancel(session: Session, reader: JobReader, *, supersede: bool = False) -> Summary:
    """Returns when the job's processes are dead and every task has its result."""
    session.call(session.home_of(reader.id), Cancel(reader.id, supersede=supersede))
    return await_end(session, reader)


def cancel_task(session: Session, reader: JobReader, index: int) -> None:
    task = reader.find(index)
    position = task.chunk * CHUNK_TASKS + task.offset
    session.call(session.home_of(reader.id), Cancel(reader.id, position))
    for _ in follow(session, reader, "nothing"):
        if reader.state(task.chunk).codes[task.offset] != PENDING:
            return


def retry(session: Session, reader: JobReader) -> None:
    """Returns when every task that had not succeeded is pending again."""
    session.call(session.home_of(reader.id), Retry(reader.id))
    for progress in follow(session, reader, "nothing"):
        if not progress.summary.behind:
            return


def forget(session: Session, reader: JobReader) -> None:
    session.call(session.home_of(reader.id), Forget(reader.id))
    erase(session, reader.id)
    session.ask_nodes(Compact())


def erase(session: Session, job: int) -> None:
    """Remove what is left of a job that has no record."""
    for pending in [session.send(partition, Erase(job)) for partition in range(session.partitions)]:
        pending.result()
    shutil.rmtree(session.directory.output(job), ignore_errors=True)
