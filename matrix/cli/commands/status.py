"""`matrix wait`, `status` and `tasks`. They also work when the cluster is down."""

from contextlib import nullcontext
from typing import get_args

import click

from matrix.cli.options import common as o
from matrix.cli.out_of_time import out_of_time_on_sigterm, out_of_time_on_stop
from matrix.cli.render import rows
from matrix.cli.render.allocations import Allocations
from matrix.cli.render.follow import JobMonitor
from matrix.cli.render.summary import print_summary
from matrix.cli.render.terminal import Row, listed, say, show
from matrix.cli.waiting import open_to_wait, source_to_wait_in
from matrix.client.query.jobs import Table, all_jobs, find_job
from matrix.client.query.running import running_tasks
from matrix.client.query.walltime import ALLOCATION_ENDING
from matrix.client.session import Session
from matrix.client.tables import current_summary, open_job, open_table, read_table
from matrix.cluster.batch.detect import allocation_name
from matrix.cluster.directory import Directory
from matrix.cluster.recovery.snapshot import Snapshot
from matrix.model.errors import OutOfTime
from matrix.model.states import State


@click.command("wait")
@o.job_argument()
@o.quiet_option
@o.common
def wait_command(directory: Directory, as_json: bool, quiet: bool, job: str) -> int:
    """Wait for a job to finish. Exits with 0 if every task succeeded."""
    with (
        out_of_time_on_sigterm(),
        open_to_wait(directory) as table,
        open_job(table, job) as reader,
    ):
        summary = current_summary(table, reader)
        if not summary.is_finished:
            if isinstance(table, Snapshot) and _allocation_has_run_out(directory):
                raise OutOfTime(ALLOCATION_ENDING)
            source = source_to_wait_in(table, reader)
            with out_of_time_on_stop(source) if isinstance(source, Session) else nullcontext():
                summary = JobMonitor(source, reader, quiet=quiet).watch("nothing", summary.done)
        if as_json:
            show([rows.job_row(reader.job, summary, running=0)], (), as_json=True)
        return print_summary(reader, summary, directory.output(reader.id), None, quiet=quiet)


def _allocation_has_run_out(directory: Directory) -> bool:
    """Whether the last cluster ran in this allocation, and was stopped by a signal or its end."""
    epoch, ours = directory.newest(), allocation_name()
    return bool(epoch and ours and epoch.settings().allocation == ours and epoch.was_cut_off())


@click.command("status")
@o.job_argument(required=False)
@o.common
def status_command(directory: Directory, as_json: bool, job: str | None) -> None:
    """Count the tasks of every job, or of one, by state. Allocations are listed too."""

    def read(table: Table) -> tuple[list[Row], set[int], Allocations, bool]:
        readers = list(all_jobs(table)) if job is None else [find_job(table, job)]
        # A campaign is its latest job, which has inherited all that the others finished.
        earlier = {earlier for one in readers for earlier in one.job.lineage.campaign}
        folded = {one.id for one in readers if one.id in earlier and not as_json}
        found = list(rows.job_rows(table, (one for one in readers if one.id not in folded)))
        return found, folded, Allocations.read(table), isinstance(table, Session)

    found, folded, allocations, is_up = read_table(directory, read)
    show(found, rows.JOB_COLUMNS, as_json=as_json)
    if folded:
        say(f"not shown, as later jobs carry them on with --resume: {listed(sorted(folded))}")
    if not as_json:
        allocations.show()
    if not found:
        say("there are no jobs")
    elif not is_up and any(row["ready"] or row["waiting"] for row in found):
        if directory.has_policy:
            say("no cluster is up; `matrix alloc list` asks the batch system what is coming")
        else:
            say(
                "no cluster is up; `matrix up` continues the unfinished jobs, as does `matrix work`"
            )


@click.command("tasks")
@o.job_argument()
@click.option(
    "--state", "states", type=click.Choice(get_args(State)), multiple=True, help="Only these."
)
@o.common
def tasks_command(directory: Directory, as_json: bool, job: str, states: tuple[State, ...]) -> None:
    """List a job's tasks."""
    with open_table(directory) as table, open_job(table, job) as reader:
        running = running_tasks(table)
        chunks = None
        if states == ("running",) and not reader.job.adopted:
            chunks = sorted({chunk for job_id, chunk, _ in running if job_id == reader.id})
        found = (rows.task_row(reader.job, task, running) for task in reader.tasks(chunks))
        wanted = (row for row in found if not states or row["state"] in states)
        shown = wanted if as_json else map(rows.with_brief_hosts, wanted)
        first = next(iter(reader.chunks()), None)
        has_names = first is not None and reader.inputs(first)[0].names
        index, *others = rows.TASK_COLUMNS
        show(shown, (index, "name", *others) if has_names else rows.TASK_COLUMNS, as_json=as_json)
