"""`matrix results`: a table of what each task was given, and what came of it."""

import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import click
from msgspec.structs import replace

from matrix.cli.options import common as o
from matrix.cli.render.failure_lines import end_of
from matrix.cli.render.spreadsheet import write_csv
from matrix.cli.render.terminal import Row, say, show
from matrix.client.query.output import JobOutput
from matrix.client.query.reader import JobReader, TaskRecord
from matrix.client.query.rows import task_row
from matrix.client.query.running import RunningTasks, running_tasks
from matrix.client.query.selection import select_in, selected
from matrix.client.tables import open_job, open_table
from matrix.cluster.directory import Directory
from matrix.formats.scratch import scratch_database
from matrix.formats.wording import first_few, plural, printable, shortened
from matrix.model.errors import InputError

OUTPUT_BYTES = 16 << 10
"""Of the end of each task's output. A spreadsheet's cell takes about twice as much."""
MAX_KEYS = 1000
_OWN = ("state", "seconds", "max_rss_bytes", "host", "output")
_TASK = ""
"""The key of a workflow task's name, which no column of a sheet can have."""
_TABLE_LETTERS = 60
_SURROGATE = re.compile("[\ud800-\udc7f\udd00-\udfff]")
"""Without those that stand for bytes which are not UTF-8."""


class _Parts(NamedTuple):
    """One task's row, before each of its cells has a heading that no other has."""

    given: Row
    own: Row
    printed: Row


@click.command("results")
@o.job_argument()
@o.tasks_argument()
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@o.common
def results_command(
    directory: Directory, as_json: bool, job: str, tasks: str | None, as_csv: bool
) -> None:
    """Print a row for each task: its sheet's columns, how it ended, and its output.

    If the last line of a task's output is a JSON object, its keys are columns too. TASKS is an
    index, ranges such as 1,5-9, a workflow task's name, or a glob of names.
    """
    if as_csv and as_json:
        raise InputError("choose --csv or --json.")
    with (
        open_table(directory) as table,
        open_job(table, job) as reader,
        JobOutput(directory.output(reader.id)) as output,
        scratch_database("CREATE TABLE rows (row)", "gather the results") as kept,
    ):
        chosen = reader.tasks() if tasks is None else selected(reader, select_in(reader, tasks))
        gatherer = _Gatherer(reader, output, running_tasks(table))
        # The last task may bring a new column, so no row can be printed before all are read.
        kept.executemany(
            "INSERT INTO rows VALUES (?)", ((json.dumps(gatherer.add(t)),) for t in chosen)
        )
        headings = gatherer.headings()
        stored = (json.loads(row) for (row,) in kept.execute("SELECT row FROM rows"))
        rows = (
            {name: row[part].get(key) for name, (part, key) in headings.items()} for row in stored
        )
        if as_json:
            show(rows, (), as_json=True)
        elif as_csv:
            cells = (list(map(_flat, row.values())) for row in rows)
            write_csv(itertools.chain([list(headings)], cells), keeps_numbers=True)
        else:
            _show_table(rows, list(headings))
        for remark in gatherer.remarks(headings):
            say(remark)


class _Gatherer:
    def __init__(self, reader: JobReader, output: JobOutput, running: RunningTasks) -> None:
        self._job = reader.job
        self._related = cache(reader.related)
        self._output = output
        self._running = running
        self._given: dict[str, None] = dict.fromkeys(filter(None, reader.job.spec.columns))
        self._printed: dict[str, None] = {}
        self._cut = self._unread = 0
        self._has_more_keys = False

    def add(self, task: TaskRecord) -> _Parts:
        row = task_row(self._job, task, self._running)
        text, hosts = self._text_of(task), row["hosts"]
        own = {key: row[key] for key in ("state", "seconds", "max_rss_bytes")}
        own["host"] = ",".join(dict.fromkeys(hosts)) if isinstance(hosts, list) else None
        parts = _Parts(_given(task, row), {**own, "output": text}, _last_object(text or ""))
        self._given |= dict.fromkeys(parts.given)
        for key in parts.printed:
            if len(self._printed) < MAX_KEYS:
                self._printed[key] = None
            self._has_more_keys |= key not in self._printed
        return parts

    def headings(self) -> dict[str, tuple[int, str]]:
        """Each with its part of a row, and its key there. A sheet's columns keep their names."""
        found: dict[str, tuple[int, str]] = {}
        given = sorted(self._given, key=lambda key: key == _TASK)
        parts = ("task_", given), ("matrix_", _OWN), ("output_", self._printed)
        for part, (prefix, keys) in enumerate(parts):
            for key in keys:
                name = key or "name"
                while name in found:
                    name = prefix + name
                found[name] = part, key
        return found

    def remarks(self, headings: dict[str, tuple[int, str]]) -> Iterator[str]:
        keys = {name: key or "name" for name, (_, key) in headings.items()}
        if moved := [f"{key} is {name}" for name, key in keys.items() if name != key]:
            yield f"some names were taken, so {printable(first_few(moved))}"
        if self._cut:
            tasks = plural(self._cut, "task")
            yield f"only the last {OUTPUT_BYTES >> 10} KiB of the output of {tasks} is shown"
        if self._unread:
            yield f"the --stdout file of {plural(self._unread, 'task')} cannot be read"
        if self._has_more_keys:
            yield f"only the first {MAX_KEYS:,} keys of the tasks' JSON are columns"

    def _text_of(self, task: TaskRecord) -> str | None:
        if task.result is None or task.values is None or task.spec.stdout == "none":
            return None
        if task.spec.script and task.result.origin:
            # Its file has the ids of the job in which it ran.
            earlier = self._related(task.result.origin[0])
            task = replace(task, spec=earlier.job.spec) if earlier else task
        if (end := end_of(self._output, task, "stdout", OUTPUT_BYTES + 1)) is None:
            self._unread += 1
            return None
        self._cut += len(end) > OUTPUT_BYTES
        return os.fsdecode(end[-OUTPUT_BYTES:]).rstrip("\r\n")


def _given(task: TaskRecord, row: Row) -> Row:
    cells = zip(task.spec.columns, map(os.fsdecode, task.values or ()), strict=False)
    given = {name: cell for name, cell in cells if name}
    if task.name:
        return {**given, _TASK: task.name}
    if task.spec.columns or not isinstance(values := row["input"], list):
        return given
    return {"input" if len(values) == 1 else f"input_{n}": one for n, one in enumerate(values, 1)}


def _last_object(text: str) -> Row:
    """NaN and the infinities, which Python's programs print and JSON lacks, become text."""
    if (last := text.rstrip().rpartition("\n")[2].strip()).startswith("{"):
        with suppress(ValueError, RecursionError):
            found = json.loads(last, parse_constant=str, parse_float=_number)
            json.dumps([[found]])  # It may be nested too deeply to be written again.
            return {_whole(key) or '""': value for key, value in found.items()}
    return {}


def _number(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text


def _whole(text: str) -> str:
    """JSON can spell half of a character, which no encoding can write."""
    return _SURROGATE.sub(lambda half: ascii(half[0])[1:-1], text)


def _flat(value: object) -> object:
    if isinstance(value, bool | list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return _whole(value) if isinstance(value, str) else value


def _show_table(rows: Iterable[Row], headings: list[str]) -> None:
    def cell(name: str, value: object) -> object:
        if value is None or name == "seconds":
            return value
        text = str(_flat(value))
        return shortened(text.rpartition("\n")[2] if name == "output" else text, _TABLE_LETTERS)

    brief = ({printable(name): cell(name, value) for name, value in row.items()} for row in rows)
    show(brief, list(map(printable, headings)), as_json=False)
