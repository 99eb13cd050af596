"""`matrix update`, `hold` and `release`. With no cluster up, each starts one briefly."""

from typing import cast

import click

from matrix.cli.options import common as o
from matrix.cli.options import values as v
from matrix.cli.options.limits import limit_options
from matrix.cli.render.summary import mention_held
from matrix.cli.render.terminal import Row, say, show
from matrix.client.overrides import override
from matrix.client.query.jobs import find_job
from matrix.client.query.reader import JobReader
from matrix.client.query.rows import job_rows
from matrix.client.queue.agent import writing
from matrix.client.tables import open_table
from matrix.cluster.directory import Directory
from matrix.formats.wording import plural
from matrix.model.errors import InputError
from matrix.model.job import Limits
from matrix.model.overrides import Change


@click.command("update")
@o.job_argument()
@click.option("-j", "--jobs", type=v.POSITIVE, metavar="N", help="At most N tasks at once.")
@click.option("--priority", type=v.whole(-v.MAX_COUNT), metavar="N", help="Higher runs first.")
@limit_options
@o.common
def update_command(
    directory: Directory,
    as_json: bool,
    job: str,
    jobs: int | None,
    priority: int | None,
    mem: int | None,
    timeout: float | None,
) -> None:
    """Change a job's options for the tasks that have not started. Running tasks are left alone.

    \b
      matrix update sweep -j 20
      matrix update last --mem 8G --timeout 2h
    """
    change = Change(max_running=jobs, priority=priority, limits=Limits(mem, timeout))
    if change == Change():
        raise InputError("say what to change: -j, --priority, --mem or --timeout.")
    _change(directory, job, change, "updated", as_json=as_json)


@click.command("hold")
@o.job_argument()
@o.common
def hold_command(directory: Directory, as_json: bool, job: str) -> None:
    """Start no more of a job's tasks until `matrix release`. Running tasks are left alone."""
    _change(directory, job, Change(is_held=True), "held", as_json=as_json)


@click.command("release")
@o.job_argument()
@o.common
def release_command(directory: Directory, as_json: bool, job: str) -> None:
    """Let the tasks of a held job start."""
    _change(directory, job, Change(is_held=False), "released", as_json=as_json)


def _change(directory: Directory, job: str, change: Change, done: str, *, as_json: bool) -> None:
    with open_table(directory) as table:
        job_id = find_job(table, job).id
    with writing(directory) as session:
        reader = find_job(session, str(job_id))
        is_release = change.is_held is False
        is_needless = is_release and not reader.job.overrides.is_held
        if not is_needless:
            override(session, reader, change)
            reader = find_job(session, str(job_id))
        [row] = job_rows(session, [reader])
        if is_release:
            say(f"job {job_id} is {'not held' if is_needless else done}")
        else:
            _say_affected(reader, row, done)
        if change.is_held is None:
            mention_held(reader.job)
        if as_json:
            show([row], (), as_json=True)


def _say_affected(reader: JobReader, row: Row, done: str) -> None:
    waiting, ready, running = (cast(int, row[state]) for state in ("waiting", "ready", "running"))
    if waiting or ready or running or reader.summary().is_open:
        left = f"; {plural(running, 'running task')} left alone" if running else ""
        say(f"job {reader.id}: {plural(waiting + ready, 'task')} {done}{left}")
    else:
        say(f"job {reader.id} is {done}, but has ended. That matters only if you retry it.")
