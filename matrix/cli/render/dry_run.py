"""`--dry-run`: prints the commands that would run. It starts no cluster and supersedes no job."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from matrix.cli.options.job_spec import JobOptions
from matrix.cli.render.terminal import say, show, write
from matrix.client.files import StampCollector
from matrix.client.history.samples import History
from matrix.client.query.jobs import NoJobs, find_job
from matrix.client.query.reader import Table
from matrix.client.query.running import running_tasks
from matrix.client.resume.earlier import EarlierJobs
from matrix.client.resume.new_tasks import NewTasks, new_tasks
from matrix.client.resume.plan import ResumePlan, select_redo
from matrix.client.resume.result import mention_doubts
from matrix.client.session import Session
from matrix.client.submit.after import with_parents_in_earlier
from matrix.client.submit.description import JobDescription
from matrix.client.submit.inputs import with_inputs_checked
from matrix.client.submit.start_order import StartOrderPlanner
from matrix.client.submit.submission import lineage_of
from matrix.client.tables import open_table
from matrix.cluster.directory import Directory
from matrix.formats.graphs import graph_of
from matrix.formats.wording import plural, printable
from matrix.model.errors import InputError
from matrix.model.job import CHUNK_TASKS, Chunk, JobSpec
from matrix.planning.ordering import serial_order

_LINES_PER_WRITE = 256


class _Task(NamedTuple):
    position: int
    task_index: int
    name: str | None
    command: bytes


def dry_run(
    directory: Directory, options: JobOptions, description: JobDescription, *, as_json: bool
) -> None:
    ordering, specs = description.ordering, description.ordering.specs
    with ExitStack() as opened:
        table: Table = NoJobs()
        if (ordering.may_go_by_history or options.resume) and directory.bootstrapped():
            table = opened.enter_context(open_table(directory))
        history = History(table, may_write=False) if ordering.may_go_by_history else None
        chunks = StartOrderPlanner(ordering, history, (), say).arrange(description.chunks)
        session = table if isinstance(table, Session) and table.has_our_format else None
        files = StampCollector(directory, session)
        # Chunks in a list may have start orders and parents. Others are streamed.
        listed = list(chunks) if description.specs or isinstance(chunks, list) else None
        checked = partial(_checked, options, description, files)
        if not options.resume:
            chunks = checked(listed or chunks)
            tasks = _in_start_order(specs, list(chunks)) if listed else _tasks(specs, chunks)
            _print(((task, "") for task in tasks), as_json=as_json)
            return
        spec = _with_earlier_jobs(table, options, specs[0])
        chunks = with_parents_in_earlier(table, spec, listed or chunks)
        lineage = lineage_of(directory, spec, description.workflow)
        with new_tasks([spec, *specs[1:]], lineage, description.resource_columns) as new:
            deque(new.register(chunks), maxlen=0)
            earlier, redo = EarlierJobs(table, new, may_write=False), select_redo(new, options.redo)
            running = running_tasks(session) if session else {}
            plan = ResumePlan(table, directory, new, earlier, files, running, redo)
            _summarise(plan, new.total)
            ordered = _in_start_order(specs, listed) if listed else None
            to_run = _to_run(new, plan.to_run(with_why=options.why), ordered)
            _print(to_run, as_json=as_json, why=options.why)
            deque(checked(new.chunks()), maxlen=0)  # Last, as a missing input may be the reason.


def _checked(
    options: JobOptions, description: JobDescription, files: StampCollector, chunks: Iterable[Chunk]
) -> Iterable[Chunk]:
    if options.has_earlier_jobs:
        return chunks
    return with_inputs_checked(chunks, description.ordering.specs, description.requirements, files)


def _summarise(plan: ResumePlan, total: int) -> None:
    deque(plan.successes(), maxlen=0)
    say(f"{plan.done} already done, {total - plan.done} to run")
    if plan.adopted:
        say(f"{plural(len(plan.adopted), 'running task')} would be adopted")
    mention_doubts(plan.without_output, plan.notes.lines(), say)


def _with_earlier_jobs(table: Table, options: JobOptions, spec: JobSpec) -> JobSpec:
    """A job that is not there yet is left out: the script may be about to submit it."""

    def found(typed: Sequence[str]) -> Iterator[int]:
        for one in typed:
            with suppress(InputError):
                yield find_job(table, one).id

    after, any_, each = (
        tuple(found(one)) for one in (options.after, options.after_any, options.after_each)
    )
    return replace(spec, after=after, after_any=any_, after_each=each)


def _tasks(specs: Sequence[JobSpec], chunks: Iterable[Chunk]) -> Iterator[_Task]:
    for number, chunk in enumerate(chunks):
        for offset, (index, values) in enumerate(chunk.tasks()):
            command = specs[chunk.spec_id_at(offset)].command.line(index, values)
            name = chunk.names[offset] if chunk.names else None
            yield _Task(number * CHUNK_TASKS + offset, index, name, command)


def _in_start_order(specs: Sequence[JobSpec], chunks: list[Chunk]) -> Iterator[_Task]:
    tasks = list(_tasks(specs, chunks))
    start_orders = [one for chunk in chunks for one in chunk.start_orders or ()]
    for place in serial_order(graph_of(chunks), start_orders or range(len(tasks))):
        yield tasks[place]


def _to_run(
    new: NewTasks, whys: Iterator[tuple[int, str]], ordered: Iterator[_Task] | None
) -> Iterator[tuple[_Task, str]]:
    if ordered is None:
        tasks = _tasks(new.specs, new.chunks())
        yield from ((next(one for one in tasks if one.position == at), why) for at, why in whys)
    elif by_position := dict(whys):
        yield from (
            (one, by_position[one.position]) for one in ordered if one.position in by_position
        )


def _print(tasks: Iterator[tuple[_Task, str]], *, as_json: bool, why: bool = False) -> None:
    if as_json:
        show((_row(*one, with_why=why) for one in tasks), (), as_json=True)
        return
    lines = (_comment(*one) + one[0].command if why else one[0].command for one in tasks)
    while some := list(itertools.islice(lines, _LINES_PER_WRITE)):
        write(b"\n".join(some) + b"\n")


def _row(task: _Task, why: str, *, with_why: bool) -> dict[str, object]:
    more = {"index": task.task_index, "name": task.name, "why": why} if with_why else {}
    return {"command": os.fsdecode(task.command), **more}


def _comment(task: _Task, why: str) -> bytes:
    name = f" ({task.name})" if task.name else ""
    return (
        printable(f"# task {task.task_index}{name}: {why}").encode(errors="backslashreplace")
        + b"\n"
    )
