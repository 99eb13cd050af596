"""`matrix cancel` and `forget`."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import click

from matrix.cli.options import common as o
from matrix.cli.render.rows import job_rows
from matrix.cli.render.terminal import say, show
from matrix.client import control
from matrix.client.query.jobs import STATES, find_job, find_job_id, read_job
from matrix.client.query.selection import select_in, selected
from matrix.client.queue.agent import writing
from matrix.client.session import Session
from matrix.client.tables import open_table
from matrix.cluster import space
from matrix.cluster.directory import Directory
from matrix.formats.wording import plural
from matrix.model.errors import ClusterError

MAX_CANCELLED = 100_000
"""Tasks that are cancelled one by one are listed in their job's record."""


@contextmanager
def _writing(directory: Directory, purpose: str) -> Iterator[Session]:
    try:
        with writing(directory) as session:
            yield session
    except space.DiskFull as error:
        if not ((last := directory.bootstrapped()) and (view := last.view())):
            raise
        megabytes = math.ceil(space.needed_bytes(last, view.by_name, math.inf) / (1 << 20))
        raise ClusterError(
            f"{purpose} needs up to {megabytes} MiB in {directory.path}: {error.cause}.\n"
            "Free that much there, and repeat the command."
        ) from error


@click.command("cancel")
@o.job_argument()
@o.tasks_argument()
@o.common
def cancel_command(directory: Directory, as_json: bool, job: str, tasks: str | None) -> None:
    """Cancel a job, or some of its tasks. It returns when the processes are dead.

    TASKS is an index, ranges such as 1,5-9, a workflow task's name, or a glob of names.
    """
    with open_table(directory) as table:
        job_id = find_job(table, job).id
    with (
        space.reserve_released(directory) as roomy,
        _writing(roomy, f"cancelling job {job_id}") as session,
    ):
        reader = find_job(session, str(job_id))
        if tasks is None:
            before = reader.summary().cancelled
            count = control.cancel(session, reader).cancelled - before
            say(f"job {reader.id}: {plural(count, 'task')} cancelled")
        else:
            selection = select_in(reader, tasks, MAX_CANCELLED)
            control.cancel_tasks(session, reader, selection)
            first, *others = selected(reader, selection)
            states = Counter(STATES[task.code] for task in (first, *others))
            counts = ", ".join(
                f"{plural(count, 'task')} {state}" for state, count in states.items()
            )
            ended = counts if others else f"task {first.index} {STATES[first.code]}"
            say(f"job {reader.id}: {ended}")
        if as_json:
            show(job_rows(session, [reader]), (), as_json=True)


@click.command("forget")
@o.job_argument()
@o.common
def forget_command(directory: Directory, as_json: bool, job: str) -> None:
    """Delete a finished job's records and output. --resume then no longer knows it."""
    with space.reserve_released(directory) as roomy:
        with open_table(roomy) as table:
            job_id = find_job_id(table, job)
            purpose = f"forgetting job {job_id}"
            if not control.why_kept(table, job_id):
                control.release_output(
                    table, roomy, job_id
                )  # A cluster may need its space to go on.
                purpose = f"the output files of job {job_id} are deleted, but deleting its records"
        with _writing(roomy, purpose) as session:
            reader = read_job(session, job_id)
            last_seen = list(job_rows(session, [reader])) if as_json and reader else []
            control.forget(session, job_id)
            say(f"job {job_id} is forgotten")
            show(last_seen, (), as_json=True)
