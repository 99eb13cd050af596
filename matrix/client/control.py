"""Cancels, retries and forgets jobs."""

from collections.abc import Iterator

from matrix.client.history.samples import History
from matrix.client.query.follow import await_end, await_task, follow
from matrix.client.query.jobs import JobReader, Table, TaskRecord, read_job
from matrix.client.session import Session
from matrix.client.submit.after import dependants, later_jobs
from matrix.cluster.recovery.private_parts import discard_output
from matrix.home import keys
from matrix.model.errors import InputError
from matrix.model.job import CHUNK_TASKS
from matrix.model.records import Eligibility, Summary
from matrix.model.requests import CATALOGUE, Cancel, Compact, Erase, Forget, Retry, Widen, home_of


def cancel(session: Session, reader: JobReader, *, supersede: bool = False) -> Summary:
    """Returns when the job's processes are dead and every task has its result."""
    order_cancel(session, reader, supersede=supersede)
    return await_end(session, reader)


def order_cancel(session: Session, reader: JobReader, *, supersede: bool = False) -> None:
    """Returns when the order is recorded. The cluster then carries it out, with or without us."""
    session.call(session.home_of(reader.id), Cancel(reader.id, supersede=supersede))


def cancel_task(session: Session, reader: JobReader, index: int) -> TaskRecord:
    task = reader.find(index)
    position = task.chunk * CHUNK_TASKS + task.offset
    session.call(session.home_of(reader.id), Cancel(reader.id, position))
    return await_task(session, reader, task)


def retry(session: Session, reader: JobReader) -> None:
    """Returns when every task that had not succeeded is processing or waiting again."""
    if (lost := _forgotten_parent(reader)) is not None:
        raise InputError(
            f"job {reader.id} comes after job {lost}, which has been forgotten. "
            "Submit it again with --resume."
        )
    if session.eligibility.is_queued and not reader.job.eligibility.is_queued:
        session.call(session.home_of(reader.id), Widen(reader.id, Eligibility(is_queued=True)))
    session.call(session.home_of(reader.id), Retry(reader.id))
    for progress in follow(session, reader, "nothing"):
        if not progress.summary.behind:
            return


def retry_skipped(session: Session, job: int) -> Iterator[tuple[JobReader, Summary]]:
    """After a job's retry, retry the jobs that were skipped for it, however indirectly.

    Yields each retried job with its summary from before. A job comes only after older jobs, so by
    the time that it is retried they are unfinished again, and it is not skipped a second time.
    """
    retried = {job}
    for reader in later_jobs(session, job):
        record, spec = reader.job, reader.job.spec
        is_gated = record.after_state == "failed" and not retried.isdisjoint(spec.after)
        if not is_gated and retried.isdisjoint(spec.after_each):
            continue
        is_given_up = record.superseded or record.cancels.job >= record.generation
        if is_given_up or record.open_in_epoch is not None or _forgotten_parent(reader) is not None:
            continue
        # The summary may not count the latest skips yet.
        before = await_end(session, reader) if is_gated else reader.recount()
        if before.skipped:
            retry(session, reader)
            retried.add(reader.id)
            yield reader, before


def _forgotten_parent(reader: JobReader) -> int | None:
    """An earlier job that this one needs but that is forgotten, so a retry would skip tasks."""
    spec = reader.job.spec
    needed = (*spec.after_each, *(spec.after if reader.job.after_state != "open" else ()))
    return next((job for job in needed if reader.related(job) is None), None)


def why_kept(table: Table, job: int) -> str | None:
    """Why the job may not be forgotten yet, if it may not."""
    for later in dependants(table, job):
        if not later.summary().is_finished:
            return (
                f"job {later.id} comes after job {job}, and is not finished: "
                "wait for it, or cancel it first"
            )
    if table.get(home_of(job, 0, table.partitions), keys.active_job(job)) is not None:
        return f"job {job} is not finished: cancel it first"
    return None


def forget(session: Session, job: int) -> None:
    """Delete a job, after sampling it for history. If this is interrupted, it can be repeated."""
    if reason := why_kept(session, job):
        raise InputError(reason)
    discard_output(session.directory, job)  # First, as the writes below may need its space.
    if reader := read_job(session, job):
        history = History(session)
        history.sample_job(reader)
        history.flush()
    session.call(session.home_of(job), Forget(job))
    _erase_records(session, job)
    session.ask_nodes(Compact())


def erase(session: Session, job: int) -> None:
    """Remove what is left of a job that has no record."""
    discard_output(session.directory, job)
    _erase_records(session, job)


def _erase_records(session: Session, job: int) -> None:
    """Its name and its layout go last, as a repeated `forget` finds the job by them."""
    last = {CATALOGUE, session.home_of(job)}
    first = [partition for partition in range(session.partitions) if partition not in last]
    # A few at a time: a node reads all that it erases, and must still find time for its lease.
    for partitions in (*(first[at : at + 4] for at in range(0, len(first), 4)), last):
        for pending in [session.send(partition, Erase(job)) for partition in partitions]:
            pending.result()
