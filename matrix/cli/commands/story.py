"""`matrix story`."""

from collections.abc import Iterator
from datetime import datetime

import click

from matrix.cli.options import common as o
from matrix.cli.render.summary import cause
from matrix.cli.render.terminal import say, show
from matrix.client.query.jobs import find_job
from matrix.client.query.reader import STATES, JobReader, TaskRecord
from matrix.client.query.selection import select_in, selected
from matrix.client.query.story import Entry, Stories
from matrix.client.tables import open_table
from matrix.cluster.directory import Directory
from matrix.daemon.epoch import EVENT_EPOCHS
from matrix.formats.places import Place
from matrix.formats.wording import duration, plural
from matrix.model.events import Dequeued, Lost, NodeEvent, Received
from matrix.model.records import Result
from matrix.model.states import UNFINISHED, StateCode

MAX_TASKS = 1000
REMARKS_SHOWN = 5


@click.command("story")
@o.job_argument()
@o.tasks_argument(required=True)
@o.common
def story_command(directory: Directory, as_json: bool, job: str, tasks: str) -> None:
    """Tell what happened to tasks, across nodes.

    TASKS is an index, ranges such as 1,5-9, a workflow task's name, or a glob of names.
    """
    with open_table(directory) as table:
        reader = find_job(table, job)
        chosen = list(selected(reader, select_in(reader, tasks, MAX_TASKS)))
        stories = Stories(directory, table, reader, chosen)
        told = [(task, stories.of(task)) for task in chosen]
        rows = (row for task, entries in told for row in _rows(reader, task, entries))
        columns = ["index"] * (len(chosen) > 1) + ["time", "node", "event"]
        show(rows if as_json else map(_for_people, rows), columns, as_json=as_json)
        for remark in [*stories.gaps[:REMARKS_SHOWN], *_remarks(reader, told, len(stories.gaps))]:
            say(remark)


def _rows(reader: JobReader, task: TaskRecord, entries: list[Entry]) -> Iterator[dict[str, object]]:
    lines = [(reader.job.submitted, Place(""), f"job {reader.id} submitted")]
    lines += ((one.time, one.place, _in_words(reader, task, one)) for one in entries)
    # Only what was inherited came earlier. The first release took the time from the client's clock.
    if any(isinstance(one.event, Result) and one.event.origin for one in entries):
        lines.sort(key=lambda line: line[0])
    for time, (node, host), event in lines:
        place = {"node": node or None, "host": host or None}
        yield {"index": task.index, "time": time, **place, "event": event}


def _in_words(reader: JobReader, task: TaskRecord, entry: Entry) -> str:
    event = entry.event
    if isinstance(event, NodeEvent):
        return f"{entry.place.node} {event}"
    if not isinstance(event, Result):
        return str(event)
    seconds = event.outcome.seconds
    took = "an unknown time" if seconds is None else duration(seconds)
    words = f"attempt {event.attempts} {STATES[event.code]} after {took}"
    if event.code == StateCode.FAILED:
        words += f": {cause(reader.task_of(task.chunk, event))}"
    if event.origin:
        words += f", as task {event.origin[1]} of job {event.origin[0]} (--resume)"
    return words


def _for_people(row: dict[str, object]) -> dict[str, object]:
    time, node, host = row["time"], row["node"], row["host"]
    assert isinstance(time, float)
    when = datetime.fromtimestamp(time).isoformat(" ", "milliseconds")
    return row | {"time": when, "node": node and Place(str(node), str(host or "")).brief()}


def _remarks(
    reader: JobReader, told: list[tuple[TaskRecord, list[Entry]]], gaps: int
) -> Iterator[str]:
    """What the events leave unsaid."""
    if gaps > REMARKS_SHOWN:
        yield f"{plural(gaps - REMARKS_SHOWN, 'more log')} may lack events too."
    unlogged = sum(
        bool(task.last and not task.last.origin)
        and not any(isinstance(entry.event, Received) for entry in entries)
        for task, entries in told
    )
    if unlogged:
        yield (
            f"only the results of {plural(unlogged, 'task')} are left. Events are bounded, and "
            f"kept for the cluster's last {EVENT_EPOCHS} starts."
        )
    # An attempt's end is an event. What a task's home decided is not.
    untold = [
        task
        for task, entries in told
        if task.result is None and not (entries and _is_end(entries[-1]))
    ]
    for task in untold[:REMARKS_SHOWN]:
        yield f"task {task.index} {_state(task)}: see `matrix explain {reader.id} {task.index}`."
    if len(untold) > REMARKS_SHOWN:
        yield f"the story of {plural(len(untold) - REMARKS_SHOWN, 'more task')} has no end either."


def _is_end(entry: Entry) -> bool:
    event = entry.event
    return isinstance(event, Dequeued) or (isinstance(event, Lost) and event.is_final)


def _state(task: TaskRecord) -> str:
    if task.code in UNFINISHED:
        return "has not ended"
    return f"failed ({cause(task)})" if task.reason else f"was {STATES[task.code]}"
