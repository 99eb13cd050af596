"""`matrix tasks`. It also works when the cluster is down."""

import json
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import get_args

import click

from matrix.cli.options import common as o
from matrix.cli.render import rows
from matrix.cli.render.terminal import Row, show
from matrix.client.query.rows import task_row
from matrix.client.query.running import read_activity
from matrix.client.tables import open_job, open_table
from matrix.cluster.directory import Directory
from matrix.formats.scratch import scratch_database
from matrix.model.states import State

_SORT_KEYS: dict[str, Callable[[Row], object]] = {
    "seconds": rows.seconds_so_far,
    "memory": itemgetter("max_rss_bytes"),
}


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
    with scratch_database("CREATE TABLE rows (key, row)", "sort the tasks") as kept:
        kept.executemany("INSERT INTO rows VALUES (?, ?)", ((key(r), json.dumps(r)) for r in found))
        for (row,) in kept.execute("SELECT row FROM rows ORDER BY key DESC, rowid"):
            yield json.loads(row)
