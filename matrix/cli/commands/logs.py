"""`matrix logs`. It also works when the cluster is down."""

import os
from collections.abc import Iterator
from contextlib import ExitStack

import click
from msgspec.structs import replace

from matrix.cli.options import common as o
from matrix.cli.render.pending_reasons import label
from matrix.cli.render.summary import cause
from matrix.cli.render.task_output import OutputPrinter
from matrix.cli.render.terminal import say, show
from matrix.client.query.attempts import AttemptFinder
from matrix.client.query.follow import await_tasks, follow
from matrix.client.query.output import Stream
from matrix.client.query.reader import JobReader, Table, TaskRecord
from matrix.client.query.selection import select_in, selected
from matrix.client.query.walltime import PilotCheck, how_to_continue
from matrix.client.session import Session
from matrix.client.tables import current_summary, open_job, open_table
from matrix.client.waiting import open_to_wait, source_to_wait_in
from matrix.cluster.directory import Directory
from matrix.model.records import Result
from matrix.model.states import UNFINISHED, StateCode

_TAIL = ". `matrix tail` has the output so far."


@click.command("logs")
@o.job_argument()
@o.tasks_argument()
@o.stderr_option
@click.option(
    "-f", "--follow", "follows", is_flag=True, help="Wait for the tasks that have not ended."
)
@click.option("--all-attempts", is_flag=True, help="Earlier attempts too, oldest first.")
@click.option("--tag", is_flag=True, help="Start each line with the task's values.")
@o.common
def logs_command(
    directory: Directory,
    as_json: bool,
    job: str,
    tasks: str | None,
    stderr: bool,
    follows: bool,
    all_attempts: bool,
    tag: bool,
) -> int:
    """Print the output of each task's last attempt, in index order.

    TASKS is an index, ranges such as 1,5-9, a workflow task's name, or a glob of names. For what a
    running task has printed so far, use `matrix tail`.
    """
    stream: Stream = "stderr" if stderr else "stdout"
    with ExitStack() as opened:
        table = opened.enter_context((open_to_wait if follows else open_table)(directory))
        reader = opened.enter_context(open_job(table, job))
        printers: dict[int, OutputPrinter] = {}

        def print_from(job: int, /, task: TaskRecord, **fields: object) -> None:
            if job not in printers:
                printers[job] = opened.enter_context(OutputPrinter(directory.output(job), tag=tag))
            if as_json:
                text = task.last and os.fsdecode(b"".join(printers[job].blocks(task, stream)))
                show([{"index": task.index, **fields, stream: text}], (), as_json=True)
            else:
                printers[job].print(task, stream, err=False)

        if all_attempts and reader.job.epoch is None:
            say(f"job {reader.id} is of the first release, which dropped the attempts it repeated")
        finder = AttemptFinder(reader) if all_attempts else None
        found = _logged(table, reader, tasks, follows=follows)
        for task in _noting_files(reader, found, stream):
            if finder is None:
                print_from(reader.id, task)
                continue
            attempts = list(finder.of(task))
            for its_job, attempt in attempts:
                if attempts[1:] and not as_json:
                    say(_heading(reader, task, its_job, attempt))
                as_then = replace(task, last=attempt)
                print_from(its_job, as_then, job=its_job, attempt=attempt.attempts)
    return int(any(printer.has_lost_output for printer in printers.values()))


def _heading(reader: JobReader, task: TaskRecord, job: int, attempt: Result) -> str:
    where = "" if job == reader.id else f" in job {job}"
    if attempt.code == StateCode.FAILED:
        ended = cause(reader.task_of(task.chunk, replace(attempt, offset=task.offset)))
    else:
        ended = "succeeded" if attempt.code == StateCode.SUCCEEDED else "cut off"
    return f"{label(task)}, attempt {attempt.attempts}{where}: {ended}"


def _noting_files(
    reader: JobReader, tasks: Iterator[TaskRecord], stream: Stream
) -> Iterator[TaskRecord]:
    noted = set()
    for task in tasks:
        destination = getattr(task.spec, stream)
        where = "was discarded" if destination == "none" else "went to files"
        if destination != "keep" and where not in noted:
            noted.add(where)
            whose = label(task) if task.name else f"job {reader.id}"
            say(f"{whose}'s {stream} {where}, by --{stream}")
        yield task


def _logged(
    table: Table, reader: JobReader, tasks: str | None, *, follows: bool
) -> Iterator[TaskRecord]:
    if tasks is None:
        if follows and not current_summary(table, reader).is_finished:
            source = source_to_wait_in(table, reader)
            advice = how_to_continue(reader.job)
            pilot = PilotCheck(source, reader.id, advice) if isinstance(source, Session) else None
            for progress in follow(source, reader, "in-order"):
                yield from progress.tasks
                if pilot and not progress.summary.is_finished:
                    pilot.check()
        else:
            yield from reader.tasks()
        return
    unfinished = []
    selection, later = select_in(reader, tasks), dict[int, TaskRecord]()
    for first_read in selected(reader, selection):
        task = later.get(first_read.index, first_read)
        if task.code in UNFINISHED and follows:
            await_tasks(source_to_wait_in(table, reader), reader, {task.chunk: [task.offset]})
            again = selected(reader, {task.chunk: selection[task.chunk]})
            later = {one.index: one for one in again}
        elif task.code in UNFINISHED:
            unfinished.append(task.index)
        yield later.get(task.index, task)
    if unfinished[1:]:
        say(f"{len(unfinished):,} of these tasks have not ended; --follow waits for them{_TAIL}")
    elif unfinished:
        say(f"task {unfinished[0]} has not ended; --follow waits for it{_TAIL}")
