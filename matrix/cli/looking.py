"""`matrix status`, `tasks`, `logs` and `explain`. They also work when the cluster is down."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import get_args

import click

from matrix.cli import options as o
from matrix.cli import rows
from matrix.cli.printing import Printer
from matrix.cli.terminal import Row, line, plural, printable, show
from matrix.cli.verdict import cause, stderr_lines
from matrix.client import access
from matrix.client.following import follow
from matrix.client.output import Stream
from matrix.client.queries import STATES, JobReader, Table, Task, all_jobs, find_job
from matrix.client.session import Session
from matrix.cluster.directory import Directory
from matrix.cluster.remains import Remains
from matrix.model.errors import ClusterError
from matrix.model.records import PENDING, State
from matrix.model.requests import Inspect


@contextmanager
def open_table(directory: Directory) -> Iterator[Table]:
    with access.attend(directory) as session:
        if session is not None:
            yield session
            return
    if (epoch := directory.founded()) is None:
        raise ClusterError(
            f"no cluster has run in {directory.path}. --dir names another directory."
        )
    with Remains(epoch) as remains:
        yield remains


@click.command("status")
@click.argument("job", required=False)
@o.common
def status_command(directory: Directory, as_json: bool, job: str | None) -> None:
    """Count the tasks of every job, or of one, by state."""
    with open_table(directory) as table:
        readers = all_jobs(table) if job is None else [find_job(table, job)]
        show(rows.job_rows(table, readers), rows.JOB_COLUMNS, as_json=as_json)


@click.command("tasks")
@click.argument("job")
@click.option(
    "--state", "states", type=click.Choice(get_args(State)), multiple=True, help="Only these."
)
@o.common
def tasks_command(directory: Directory, as_json: bool, job: str, states: tuple[State, ...]) -> None:
    """List a job's tasks."""
    with open_table(directory) as table:
        reader = find_job(table, job)
        running = rows.running_tasks(table)
        chunks = None
        if states == ("running",):
            chunks = sorted({chunk for job_id, chunk, _ in running if job_id == reader.id})
        found = (rows.task_row(reader.job, task, running) for task in reader.tasks(chunks))
        wanted = (row for row in found if not states or row["state"] in states)
        show(wanted, rows.TASK_COLUMNS, as_json=as_json)


@click.command("logs")
@click.argument("job")
@click.argument("index", type=o.INDEX, required=False)
@click.option("--stderr", is_flag=True, help="Standard error instead of standard output.")
@click.option(
    "-f", "--follow", "follows", is_flag=True, help="Wait for the tasks that have not ended."
)
@o.common
def logs_command(
    directory: Directory, as_json: bool, job: str, index: int | None, stderr: bool, follows: bool
) -> int:
    """Print the output of each task's last attempt, in index order."""
    stream: Stream = "stderr" if stderr else "stdout"
    with open_table(directory) as table:
        reader = find_job(table, job)
        printer = Printer(directory.output(reader.id))
        for task in _logged(table, reader, index, follows=follows):
            if as_json:
                text = task.last and os.fsdecode(b"".join(printer.blocks(task, stream)))
                show([{"index": task.index, stream: text}], (), as_json=True)
            else:
                printer.print(task, stream, err=False)
    return int(printer.has_lost_output)


def _logged(table: Table, reader: JobReader, index: int | None, *, follows: bool) -> Iterable[Task]:
    if not (follows and isinstance(table, Session)):
        return reader.tasks() if index is None else [reader.find(index)]
    if index is None:
        return (task for progress in follow(table, reader, "in-order") for task in progress.tasks)
    latest = (reader.find(index) for _ in follow(table, reader, "nothing"))
    return itertools.islice((task for task in latest if task.code != PENDING), 1)


@click.command("explain")
@click.argument("job")
@click.argument("index", type=o.INDEX, required=False)
@o.common
def explain_command(directory: Directory, as_json: bool, job: str, index: int | None) -> None:
    """Say why a job's tasks wait, or why they failed."""
    with open_table(directory) as table:
        reader = find_job(table, job)
        if index is None:
            found = _explain_job(table, reader)
        else:
            found = [_explain_task(table, reader, reader.find(index), directory)]
        if as_json:
            show(found, (), as_json=True)
            return
        for row in found:
            count = row["tasks"]
            assert isinstance(count, int)
            subject = plural(count, "task") if index is None else f"task {index}"
            line(f"{subject} {row['state']}" + (f": {row['why']}" if row["why"] else ""))


def _row(tasks: int, state: str, why: str | None = None) -> Row:
    return {"tasks": tasks, "state": state, "why": why}


def _waits(table: Table, reader: JobReader, task: Task | None = None) -> Counter[str]:
    """How many tasks wait for what, according to the nodes that hold them."""
    waits: Counter[str] = Counter()
    statuses = table.ask_nodes(Inspect(reader.id)) if isinstance(table, Session) else {}
    for node, status in statuses.items():
        for queued in status.queued:
            for lot in queued.lots:
                if task is None or (
                    lot.chunk == task.chunk and lot.start <= task.offset < lot.stop
                ):
                    waits[f"waiting on {node} for {queued.reason}"] += len(lot)
    return waits


def _unheld(table: Table) -> str:
    if isinstance(table, Session):
        return "about to start, just ended, or on a node that does not answer"
    return "no cluster is up; `matrix up` continues the job"


def _explain_job(table: Table, reader: JobReader) -> list[Row]:
    [counts] = rows.job_rows(table, [reader])
    ready = counts["ready"]
    assert isinstance(ready, int)
    waits = _waits(table, reader)
    waits += Counter({_unheld(table): ready - waits.total()})
    failed = reader.tasks(sorted(tally.chunk for tally in reader.news() if tally.failed))
    causes = Counter(
        cause(reader.job.spec, task) for task in failed if STATES[task.code] == "failed"
    )
    plain = {state: counts[state] for state in ("running", "succeeded", "cancelled")}
    return [
        *(_row(count, "ready", why) for why, count in waits.most_common()),
        *(_row(count, state) for state, count in plain.items() if isinstance(count, int) and count),
        *(_row(count, "failed", why) for why, count in causes.most_common()),
    ]


def _explain_task(table: Table, reader: JobReader, task: Task, directory: Directory) -> Row:
    state = STATES[task.code]
    if state == "ready":
        if run := rows.running_tasks(table).get((reader.id, task.chunk, task.offset)):
            return _row(1, "running", f"attempt {run.attempt} on {', '.join(run.nodes)}")
        return _row(1, state, next(iter(_waits(table, reader, task)), _unheld(table)))
    where = f"attempt {task.attempts} on {', '.join(task.result.nodes)}" if task.result else None
    if state != "failed":
        return _row(1, state, where)
    lines = [
        cause(reader.job.spec, task) + (f" ({where})" if where else ""),
        f"  {printable(rows.command_of(reader.job, task) or b'?')}",
        *(f"  | {said}" for said in stderr_lines(directory.output(reader.id), task, 10)),
    ]
    return _row(1, state, "\n".join(lines))


COMMANDS = [status_command, tasks_command, logs_command, explain_command]
