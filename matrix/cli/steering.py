"""`matrix cancel`, `retry` and `forget`."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from matrix.cli import options as o
from matrix.cli.looking import open_table
from matrix.cli.rows import job_rows
from matrix.cli.running import refuse_paused
from matrix.cli.terminal import plural, say, show
from matrix.client import access, steering
from matrix.client.queries import STATES, JobReader, find_job
from matrix.client.session import Session
from matrix.cluster.directory import Directory


@contextmanager
def _job_on_any_cluster(directory: Directory, job: str) -> Iterator[tuple[Session, JobReader]]:
    """Only daemons write the table, so with none up a temporary one starts. It runs no old task."""
    with open_table(directory) as table:
        reader = find_job(table, job)
        if isinstance(table, Session):
            yield table, reader
            return
    with access.require(directory, access.Startup()) as session:
        yield session, find_job(session, str(reader.id))


@click.command("cancel")
@click.argument("job")
@click.argument("index", type=o.INDEX, required=False)
@o.common
def cancel_command(directory: Directory, as_json: bool, job: str, index: int | None) -> None:
    """Cancel a job, or one task, and wait until its processes are dead."""
    with _job_on_any_cluster(directory, job) as (session, reader):
        if index is None:
            before = reader.summary().cancelled
            count = steering.cancel(session, reader).cancelled - before
            say(f"job {reader.id}: {plural(count, 'task')} cancelled")
        else:
            steering.cancel_task(session, reader, index)
            say(f"job {reader.id}: task {index} {STATES[reader.find(index).code]}")
        if as_json:
            show(job_rows(session, [reader]), (), as_json=True)


@click.command("retry")
@click.argument("job")
@o.common
def retry_command(directory: Directory, as_json: bool, job: str) -> None:
    """Run a job's failed and cancelled tasks again, under the same indexes."""
    with access.require(directory) as session:
        reader = find_job(session, job)
        refuse_paused(session, reader)
        before = reader.summary()
        steering.retry(session, reader)
        say(f"job {reader.id}: retrying {plural(before.failed + before.cancelled, 'task')}")
        if as_json:
            show(job_rows(session, [reader]), (), as_json=True)


@click.command("forget")
@click.argument("job")
@o.common
def forget_command(directory: Directory, as_json: bool, job: str) -> None:
    """Delete a finished job's records and output. --resume then no longer knows it."""
    with _job_on_any_cluster(directory, job) as (session, reader):
        last_seen = list(job_rows(session, [reader])) if as_json else []
        steering.forget(session, reader)
        say(f"job {reader.id} is forgotten")
        show(last_seen, (), as_json=True)


COMMANDS = [cancel_command, retry_command, forget_command]
