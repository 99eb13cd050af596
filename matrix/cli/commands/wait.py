"""`matrix wait`. It also works when the cluster is down."""

from contextlib import nullcontext

import click

from matrix.cli.group import OUT_OF_TIME, UNREACHABLE
from matrix.cli.options import common as o
from matrix.cli.out_of_time import out_of_time_on_sigterm, out_of_time_on_stop
from matrix.cli.render.follow import JobMonitor
from matrix.cli.render.summary import print_summary
from matrix.cli.render.terminal import say, show
from matrix.client.query.job_lists import find_jobs
from matrix.client.query.out_of_time import unfilled
from matrix.client.query.reader import JobReader, Table
from matrix.client.query.rows import job_row
from matrix.client.query.walltime import ALLOCATION_ENDING, advised, how_to_continue
from matrix.client.session import Session
from matrix.client.tables import current_summary, open_job
from matrix.client.waiting import can_wait_in, open_to_wait, source_to_wait_in
from matrix.cluster.batch.detect import allocation_name
from matrix.cluster.directory import Directory
from matrix.model.errors import ClusterError, InputError, OutOfTime


@click.command("wait")
@o.jobs_argument()
@o.quiet_option
@o.common
def wait_command(directory: Directory, as_json: bool, quiet: bool, jobs: str) -> int:
    """Wait for jobs to finish. Exits with 0 if every task succeeded.

    JOBS is one job, or several as in 1,2,7. The exit status is the highest of theirs.
    """
    advice = "Finished work is kept: `matrix up` continues the rest."  # Of any kind of job.
    with out_of_time_on_sigterm(advice), open_to_wait(directory) as table:
        ids = [reader.id for reader in find_jobs(table, jobs)]
        statuses, troubles = [], set()
        with open_job(table, str(ids[0])) as first:
            for job in ids:
                try:
                    if (reader := first.related(job)) is None:
                        raise InputError(f"job {job} has been forgotten")
                    statuses.append(_wait(directory, table, reader, as_json=as_json, quiet=quiet))
                except ClusterError as error:
                    statuses.append(OUT_OF_TIME if isinstance(error, OutOfTime) else UNREACHABLE)
                    if str(error) in troubles:
                        break  # It is the cluster's trouble, so every other job has it too.
                    troubles.add(str(error))
                    say(str(error))
        return max(statuses)


def _wait(
    directory: Directory, table: Table, reader: JobReader, *, as_json: bool, quiet: bool
) -> int:
    summary = current_summary(table, reader)
    if not summary.is_finished:
        advice = how_to_continue(reader.job)
        if reader.job.overrides.is_left_over:
            raise unfilled(reader.job, summary)
        if not can_wait_in(table) and _allocation_has_run_out(directory):
            raise OutOfTime(advised(ALLOCATION_ENDING, advice))
        source = source_to_wait_in(table, reader)
        with out_of_time_on_stop(source, advice) if isinstance(source, Session) else nullcontext():
            summary = JobMonitor(source, reader, quiet=quiet).watch("nothing", summary.done)
    if as_json:
        show([job_row(reader, summary, running=0)], (), as_json=True)
    return print_summary(reader, summary, directory.output(reader.id), None, quiet=quiet)


def _allocation_has_run_out(directory: Directory) -> bool:
    """Whether the last cluster ran in this allocation, and was stopped by a signal or its end."""
    epoch, ours = directory.newest(), allocation_name()
    return bool(epoch and ours and epoch.settings().allocation == ours and epoch.was_cut_off())
