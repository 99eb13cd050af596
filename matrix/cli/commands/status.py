"""`matrix status`. It also works when the cluster is down."""

import click

from matrix.cli.options import common as o
from matrix.cli.render.allocations import Allocations
from matrix.cli.render.job_table import show_jobs
from matrix.cli.render.terminal import Row, say, show
from matrix.client.query.job_lists import find_jobs
from matrix.client.query.jobs import all_jobs, unfinished_jobs
from matrix.client.query.reader import Table
from matrix.client.query.rows import job_rows
from matrix.client.query.running import read_activity
from matrix.client.session import Session
from matrix.client.tables import current_summary, read_table
from matrix.cluster.directory import Directory
from matrix.formats.wording import listed
from matrix.model.errors import InputError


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
