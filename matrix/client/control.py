"""Cancels and forgets jobs."""

from collections.abc import Iterable, Iterator, Sequence

from matrix.client.history.samples import History
from matrix.client.query.follow import await_end, await_tasks
from matrix.client.query.output import JobOutput, files_of, link_output
from matrix.client.query.reader import JobReader, Table, read_job
from matrix.client.query.selection import Selection
from matrix.client.session import Session
from matrix.client.submit.after import dependants
from matrix.cluster.directory import Directory
from matrix.cluster.recovery.private_parts import discard_files
from matrix.home import keys
from matrix.model.errors import InputError
from matrix.model.job import CHUNK_TASKS, Adopted
from matrix.model.node_requests import Compact
from matrix.model.records import Summary
from matrix.model.requests import CATALOGUE, Cancel, Erase, Forget, home_of

MAX_CANCELLED = 100_000
"""Tasks that are cancelled one by one are listed in their job's record."""


def cancel(session: Session, reader: JobReader) -> Summary:
    """Returns when the job's processes are dead and every task has its result."""
    order_cancel(session, reader)
    return _await_cancelled(session, reader)


def _await_cancelled(session: Session, reader: JobReader) -> Summary:
    _await_adopted(session, reader.job.adopted.values())
    return await_end(session, reader)


def cancel_all(session: Session, readers: Sequence[JobReader]) -> list[Summary]:
    """As `cancel`, with every order given before the first wait."""
    # Newest first, or the end of one job would start, or skip, a job that comes after it.
    for reader in sorted(readers, key=lambda reader: -reader.id):
        order_cancel(session, reader)
    return [_await_cancelled(session, reader) for reader in readers]


def order_cancel(session: Session, reader: JobReader) -> None:
    """Returns when the order is recorded. The cluster then carries it out, with or without us."""
    session.call(session.home_of(reader.id), Cancel(reader.id))
    _cancel_adopted(session, reader.job.adopted.values())


def cancel_tasks(session: Session, reader: JobReader, selection: Selection) -> None:
    """Returns when they have ended."""
    positions = _positions(selection)
    adopted = [reader.job.adopted[at] for at in positions if at in reader.job.adopted]
    _cancel_positions(session, reader.id, positions)
    _cancel_adopted(session, adopted)
    _await_adopted(session, adopted)
    await_tasks(session, reader, selection)


def _positions(selection: Selection) -> list[int]:
    return [chunk * CHUNK_TASKS + at for chunk, offsets in selection.items() for at in offsets]


def _cancel_positions(session: Session, job: int, positions: list[int]) -> None:
    batches = [positions] if session.has_our_format else [[one] for one in positions]
    for first, *more in batches:
        session.call(session.home_of(job), Cancel(job, first, more=more))


def _cancel_adopted(session: Session, adopted: Iterable[Adopted]) -> None:
    for reader, selection in _by_job(session, adopted):
        _cancel_positions(session, reader.id, _positions(selection))


def _await_adopted(session: Session, adopted: Iterable[Adopted]) -> None:
    for reader, selection in _by_job(session, adopted):
        await_tasks(session, reader, selection)


def _by_job(table: Table, adopted: Iterable[Adopted]) -> Iterator[tuple[JobReader, Selection]]:
    selections: dict[int, Selection] = {}
    for task in adopted:
        selections.setdefault(task.job, {}).setdefault(task.chunk, []).append(task.offset)
    return ((reader, some) for job, some in selections.items() if (reader := read_job(table, job)))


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
    # First, as the writes below may need its space.
    release_output(session, session.directory, job)
    if reader := read_job(session, job):
        history = History(session)
        history.sample_job(reader)
        history.flush()
    session.call(session.home_of(job), Forget(job))
    _erase_records(session, job)
    session.ask_nodes(Compact())


def release_output(table: Table, directory: Directory, job: int) -> None:
    """Delete a job's output files. Later jobs that adopted its tasks get links to theirs."""
    for later in dependants(table, job):
        chunks = {at // CHUNK_TASKS for at, task in later.job.adopted.items() if task.job == job}
        with JobOutput(directory.output(later.id)) as output:
            for result in (task.result for task in later.tasks(sorted(chunks))):
                if result and result.origin and result.origin[0] == job and output.is_whole(result):
                    for file in files_of(result):
                        link_output(directory, later.id, later.id, job, file.name)
    discard_files(directory, job)


def erase(session: Session, job: int) -> None:
    """Remove what is left of a job that has no record."""
    discard_files(session.directory, job)
    _erase_records(session, job)


def _erase_records(session: Session, job: int) -> None:
    """Its name and its layout go last, as a repeated `forget` finds the job by them."""
    last = {CATALOGUE, session.home_of(job)}
    first = [partition for partition in range(session.partitions) if partition not in last]
    # A few at a time: a node reads all that it erases, and must still find time for its lease.
    for partitions in (*(first[at : at + 4] for at in range(0, len(first), 4)), last):
        for pending in [session.send(partition, Erase(job)) for partition in partitions]:
            pending.result()
