"""`matrix retry`."""

import click

from matrix.cli.options import common as o
from matrix.cli.queueing import mention_queued, submitting
from matrix.cli.render.pending_reasons import PendingReasons
from matrix.cli.render.rows import job_rows
from matrix.cli.render.terminal import say, show
from matrix.client import control
from matrix.client.query.follow import refuse_paused
from matrix.client.query.jobs import JobReader, find_job
from matrix.client.tables import open_table
from matrix.cluster.directory import Directory
from matrix.formats.wording import plural
from matrix.model.records import Summary
from matrix.model.states import StateCode


@click.command("retry")
@o.job_argument()
@o.queue_option
@o.common
def retry_command(directory: Directory, as_json: bool, queue: bool, job: str) -> None:
    """Run again what did not succeed. Tasks keep their indexes, and skipped later jobs follow."""
    if queue:  # Otherwise a misspelt --dir would be made.
        with open_table(directory) as table:
            find_job(table, job)
    with submitting(directory, queue) as session:
        reader = find_job(session, job)
        if not session.eligibility.is_queued:
            refuse_paused(session, reader)
        before = reader.summary()
        control.retry(session, reader)
        _say_retried(reader, before, "")
        if before.succeeded < before.total:
            for later, its_before in control.retry_skipped(session, reader.id):
                _say_retried(later, its_before, f", as it had tasks skipped for job {reader.id}")
        if as_json:
            show(job_rows(session, [reader]), (), as_json=True)
        mention_queued(session, reader, quiet=False)


def _say_retried(reader: JobReader, before: Summary, why: str) -> None:
    say(f"job {reader.id}: retrying {plural(before.done - before.succeeded, 'task')}{why}")
    if reason := PendingReasons(reader).of_every_task(StateCode.SKIPPED):
        say(f"job {reader.id} is skipped again, because {reason}. Retry that job instead.")
