"""`matrix wait`, `status` and `tasks`. They also work when the cluster is down."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from operator import itemgetter
from typing import get_args

import click

from matrix.cli.group import OUT_OF_TIME, UNREACHABLE
from matrix.cli.options import common as o
from matrix.cli.out_of_time import out_of_time_on_sigterm, out_of_time_on_stop
from matrix.cli.render import rows
from matrix.cli.render.allocations import Allocations
from matrix.cli.render.follow import JobMonitor
from matrix.cli.render.job_table import show_jobs
from matrix.cli.render.summary import print_summary
from matrix.cli.render.terminal import Row, say, show
from matrix.client.query.job_lists import find_jobs
from matrix.client.query.jobs import all_jobs, unfinished_jobs
from matrix.client.query.out_of_time import unfilled
from matrix.client.query.reader import JobReader, Table
from matrix.client.query.rows import job_row, job_rows, task_row
from matrix.client.query.running import read_activity
from matrix.client.query.walltime import ALLOCATION_ENDING, advised, how_to_continue
from matrix.client.session import Session
from matrix.client.tables import current_summary, open_job, open_table, read_table
from matrix.client.waiting import open_to_wait, source_to_wait_in
from matrix.cluster.batch.detect import allocation_name
from matrix.cluster.directory import Directory
from matrix.cluster.recovery.snapshot import Snapshot
from matrix.formats.wording import listed
from matrix.model.errors import ClusterError, InputError, OutOfTime
from matrix.model.states import State

_SORT_KEYS: dict[str, Callable[[Row], object]] = {
    "seconds": rows.seconds_so_far,
    "memory": itemgetter("max_rss_bytes"),
}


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
        if isinstance(table, Snapshot) and _allocation_has_run_out(directory):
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


def _in_a_word(job: Row) -> str:
    """The words that Snakemake wants of a status command."""
    if job["waiting"] or job["ready"] or job["running"]:
        return "running"
    return "success" if job["succeeded"] == job["total"] else "failed"


@click.command("status")
@o.jobs_argument(required=False)
@click.option("--active", is_flag=True, help="Only the unfinished jobs.")
@click.option("--brief", is_flag=True, help="One word for each job: running, success or failed.")
@o.common
def status_command(
    directory: Directory, as_json: bool, jobs: str | None, active: bool, brief: bool
) -> None:
    """Count each job's tasks by state, and show its age and command. Allocations are listed too.

    JOBS is one job, or several as in 1,2,7. Without it, every job is shown.
    """

    if brief and (as_json or active or jobs is None):
        raise InputError("--brief takes JOBS and no other option, as in `matrix status --brief 7`.")

    def read(table: Table) -> tuple[list[Row], set[int], float, Allocations, bool]:
        if jobs is None:
            readers = list(unfinished_jobs(table) if active else all_jobs(table))
        else:
            readers = find_jobs(table, jobs)
        if active:
            readers = [one for one in readers if not current_summary(table, one).is_finished]
        # A campaign is its latest job, which has inherited all that the others finished.
        earlier = {earlier for one in readers for earlier in one.job.lineage.campaign}
        folded = {one.id for one in readers if one.id in earlier and not (as_json or jobs)}
        running, now = read_activity(table)
        found = job_rows(table, (one for one in readers if one.id not in folded), running)
        return list(found), folded, now, Allocations.read(table), isinstance(table, Session)

    found, folded, now, allocations, is_up = read_table(directory, read)
    if brief:
        click.echo("\n".join(map(_in_a_word, found)))
        return
    if as_json:
        show(found, (), as_json=True)
    else:
        show_jobs(found, now)
    if folded:
        say(f"not shown, as later jobs carry them on with --resume: {listed(sorted(folded))}")
    unstarted = [row for row in found if row["ready"] or row["waiting"]]
    if not as_json:
        if held := [row["job"] for row in unstarted if row["held"]]:
            say(f"held, until `matrix release JOB`: {listed(held)}")
        allocations.show()
    if not found:
        say("no job is unfinished" if active else "there are no jobs")
    elif not is_up and not all(row["held"] for row in unstarted):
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
@click.option(
    "--sort", type=click.Choice(list(_SORT_KEYS)), help="Largest first, with a column for memory."
)
@o.common
def tasks_command(
    directory: Directory, as_json: bool, job: str, states: tuple[State, ...], sort: str | None
) -> None:
    """List a job's tasks. A running task's seconds are those so far."""
    with open_table(directory) as table, open_job(table, job) as reader:
        running, now = read_activity(table)
        chunks = None
        if states == ("running",) and not reader.job.adopted:
            chunks = sorted({chunk for job_id, chunk, _ in running if job_id == reader.id})
        found = (task_row(reader.job, task, running, now) for task in reader.tasks(chunks))
        wanted: Iterable[Row] = (row for row in found if not states or row["state"] in states)
        if sort:
            wanted = _largest_first(wanted, _SORT_KEYS[sort])
        first = next(iter(reader.chunks()), None)
        has_names = first is not None and bool(reader.inputs(first)[0].names)
        index, *others, command = rows.TASK_COLUMNS
        columns = (index, *["name"] * has_names, *others, *["memory"] * bool(sort), command)
        show(wanted if as_json else map(rows.for_table, wanted), columns, as_json=as_json)


def _largest_first(found: Iterable[Row], key: Callable[[Row], object]) -> Iterator[Row]:
    """Sorts on disk, so a job of any size fits. Rows with no value come last."""
    from matrix.formats.scratch import scratch_database

    with scratch_database("CREATE TABLE rows (key, row)", "sort the tasks") as kept:
        kept.executemany("INSERT INTO rows VALUES (?, ?)", ((key(r), json.dumps(r)) for r in found))
        for (row,) in kept.execute("SELECT row FROM rows ORDER BY key DESC, rowid"):
            yield json.loads(row)
