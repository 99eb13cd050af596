"""Cancels, retries and forgets jobs."""

import shutil

from matrix.client.following import await_end, await_task, follow
from matrix.client.queries import JobReader, Task
from matrix.client.session import Session
from matrix.model.job import CHUNK_TASKS
from matrix.model.records import Summary
from matrix.model.requests import CATALOGUE, Cancel, Compact, Erase, Forget, Retry


def cancel(session: Session, reader: JobReader, *, supersede: bool = False) -> Summary:
    """Returns when the job's processes are dead and every task has its result."""
    order_cancel(session, reader, supersede=supersede)
    return await_end(session, reader)


def order_cancel(session: Session, reader: JobReader, *, supersede: bool = False) -> None:
    """Returns when the order is recorded. The cluster then carries it out, with or without us."""
    session.call(session.home_of(reader.id), Cancel(reader.id, supersede=supersede))


def cancel_task(session: Session, reader: JobReader, index: int) -> Task:
    task = reader.find(index)
    position = task.chunk * CHUNK_TASKS + task.offset
    session.call(session.home_of(reader.id), Cancel(reader.id, position))
    return await_task(session, reader, task)


def retry(session: Session, reader: JobReader) -> None:
    """Returns when every task that had not succeeded is pending again."""
    session.call(session.home_of(reader.id), Retry(reader.id))
    for progress in follow(session, reader, "nothing"):
        if not progress.summary.behind:
            return


def forget(session: Session, job: int) -> None:
    """If it is interrupted, it can be repeated."""
    session.call(session.home_of(job), Forget(job))
    erase(session, job)
    session.ask_nodes(Compact())


def erase(session: Session, job: int) -> None:
    """Remove what is left of a job that has no record. Its name and layout, which find it, last."""
    shutil.rmtree(session.directory.output(job), ignore_errors=True)
    last = {CATALOGUE, session.home_of(job)}
    for partitions in (set(range(session.partitions)) - last, last):
        for pending in [session.send(partition, Erase(job)) for partition in partitions]:
            pending.result()
