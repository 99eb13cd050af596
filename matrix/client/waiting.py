"""Where a command waits for a job: in the cluster that is up, or in a policy's queue."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, cast

from matrix.client.query.follow import refuse_paused
from matrix.client.query.reader import JobReader, Table
from matrix.client.query.walltime import script_of
from matrix.client.session import Session
from matrix.client.tables import ReopeningTable, open_table
from matrix.cluster.directory import Directory
from matrix.model.errors import ClusterError

if TYPE_CHECKING:
    from matrix.client.queue.watch import QueueWatch


def open_to_wait(directory: Directory) -> AbstractContextManager[Table]:
    if not directory.has_policy:
        return open_table(directory)
    from matrix.client.queue.watch import QueueWatch

    return QueueWatch(directory)


def can_wait_in(table: Table) -> bool:
    """The stores of a stopped cluster never change. `table` is from `open_to_wait`."""
    return isinstance(table, Session | ReopeningTable)


def source_to_wait_in(table: Table, unfinished: JobReader) -> "Session | QueueWatch":
    """`table` is from `open_to_wait`. Raises if nothing would ever finish the job."""
    if not can_wait_in(table):
        how = "`matrix work` or a policy" if unfinished.job.eligibility.is_queued else "`matrix up`"
        also = f", as does another run of {script_of(run)}" if (run := unfinished.job.run) else ""
        raise ClusterError(
            f"job {unfinished.id} is unfinished, and no cluster is up. {how} continues it{also}."
        )
    if isinstance(table, Session):
        refuse_paused(table, unfinished)
    return cast("Session | QueueWatch", table)


def session_of(source: "Session | QueueWatch") -> Session | None:
    """None while a queue has no cluster up."""
    table = source if isinstance(source, Session) else source.table
    return table if isinstance(table, Session) else None
