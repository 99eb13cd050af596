"""`matrix logs`. It also works when the cluster is down."""

import os
from collections.abc import Iterator

import click

from matrix.cli.options import common as o
from matrix.cli.render.pending_reasons import label
from matrix.cli.render.task_output import OutputPrinter
from matrix.cli.render.terminal import say, show
from matrix.cli.waiting import open_to_wait, source_to_wait_in
from matrix.client.query.follow import await_tasks, follow
from matrix.client.query.jobs import JobReader, Table, TaskRecord
from matrix.client.query.output import Stream
from matrix.client.query.selection import select_in
from matrix.client.query.walltime import PilotCheck
from matrix.client.session import Session
from matrix.client.tables import current_summary, open_job, open_table
from matrix.cluster.directory import Directory
from matrix.model.states import UNFINISHED


@click.command("logs")
@o.job_argument()
@o.tasks_argument()
@click.option("--stderr", is_flag=True, help="Standard error instead of standard output.")
@click.option(
    "-f", "--follow", "follows", is_flag=True, help="Wait for the tasks that have not ended."
)
@o.common
def logs_command(
    directory: Directory, as_json: bool, job: str, tasks: str | None, stderr: bool, follows: bool
) -> int:
    """Print the output of each task's last attempt, in index order.

    TASKS is an index, ranges such as 1,5-9, a workflow task's name, or a glob of names.
    """
    stream: Stream = "stderr" if stderr else "stdout"
    with (
        (open_to_wait if follows else open_table)(directory) as table,
        open_job(table, job) as reader,
        OutputPrinter(directory.output(reader.id)) as printer,
    ):
        noted = set()
        for task in _logged(table, reader, tasks, follows=follows):
            destination = getattr(task.spec, stream)
            where = "was discarded" if destination == "none" else "went to files"
            if destination != "keep" and where not in noted:
                noted.add(where)
                whose = label(task) if task.name else f"job {reader.id}"
                say(f"{whose}'s {stream} {where}, by --{stream}")
            if as_json:
                text = task.last and os.fsdecode(b"".join(printer.blocks(task, stream)))
                show([{"index": task.index, stream: text}], (), as_json=True)
            else:
                printer.print(task, stream, err=False)
    return int(printer.has_lost_output)


def _logged(
    table: Table, reader: JobReader, tasks: str | None, *, follows: bool
) -> Iterator[TaskRecord]:
    if tasks is None:
        if follows and not current_summary(table, reader).is_finished:
            source = source_to_wait_in(table, reader)
            pilot = PilotCheck(source, reader.id) if isinstance(source, Session) else None
            for progress in follow(source, reader, "in-order"):
                yield from progress.tasks
                if pilot and not progress.summary.is_finished:
                    pilot.check()
        else:
            yield from reader.tasks()
        return
    unfinished = []
    for chunk, offsets in select_in(reader, tasks).items():
        records = list(reader.tasks([chunk]))
        for offset in offsets:
            if records[offset].code in UNFINISHED and follows:
                await_tasks(source_to_wait_in(table, reader), reader, {chunk: [offset]})
                records = list(reader.tasks([chunk]))
            elif records[offset].code in UNFINISHED:
                unfinished.append(records[offset].index)
            yield records[offset]
    if unfinished[1:]:
        say(f"{len(unfinished):,} of these tasks have not ended; --follow waits for them")
    elif unfinished:
        say(f"task {unfinished[0]} has not ended; --follow waits for it")
