"""`matrix tail`."""

import os
from collections.abc import Iterable

import click

from matrix.cli.options import common as o
from matrix.cli.options import values as v
from matrix.cli.render.live_output import LivePrinter
from matrix.cli.render.summary import mention_held
from matrix.cli.render.task_output import OutputPrinter
from matrix.cli.render.terminal import say, show, write
from matrix.client.query.clock import read_clock
from matrix.client.query.follow import AsTheyEnd, follow
from matrix.client.query.live_lines import EVERY_S
from matrix.client.query.live_output import OutputWatch
from matrix.client.query.output import STREAMS
from matrix.client.query.reader import JobReader, Table, TaskRecord
from matrix.client.query.selection import Selection, select_in, selected
from matrix.client.session import Session
from matrix.client.tables import current_summary, open_job, open_table
from matrix.client.waiting import open_to_wait, session_of, source_to_wait_in
from matrix.cluster.diagnosis import Stopped
from matrix.cluster.directory import Directory
from matrix.formats.wording import plural
from matrix.model.live_output import ANSWER_BYTES, Descriptor, Excerpt
from matrix.model.states import UNFINISHED

MAX_TASKS = 100_000
FIRST_ANSWER_S = 10.0
"""A node may have to open the --stdout file of each task, on a slow file system."""
_IF_NO_STDOUT = "Try --stderr. If the program buffers its output, try `python -u` or `stdbuf -oL`."


@click.command("tail")
@o.job_argument()
@o.tasks_argument()
@o.stderr_option
@click.option(
    "-n", "--lines", type=v.COUNT, default=10, show_default=True, metavar="N", help="For each task."
)
@click.option("-f", "--follow", "follows", is_flag=True, help="Go on until the tasks have ended.")
@o.common
def tail_command(
    directory: Directory,
    as_json: bool,
    job: str,
    tasks: str | None,
    stderr: bool,
    lines: int,
    follows: bool,
) -> int:
    """Print the last lines that running tasks have printed so far, on any host.

    TASKS is an index, ranges such as 1,5-9, a workflow task's name, or a glob of names. Those that
    have ended are shown too. Unless there is only one task, each line starts with its task.
    """
    with (
        (open_to_wait if follows else open_table)(directory) as table,
        open_job(table, job) as reader,
        OutputPrinter(directory.output(reader.id)) as printer,
    ):
        selection = None if tasks is None else select_in(reader, tasks, MAX_TASKS)
        tail = _Tail(reader, selection, printer, 2 if stderr else 1, lines, as_json=as_json)
        if follows and not current_summary(table, reader).is_finished:
            tail.follow(table)
        else:
            tail.show_once(table if isinstance(table, Session) else None)
    return int(printer.has_lost_output or tail.is_incomplete)


class _Tail:
    def __init__(
        self,
        reader: JobReader,
        selection: Selection | None,
        printer: OutputPrinter,
        stream: Descriptor,
        lines: int,
        *,
        as_json: bool,
    ) -> None:
        self._reader, self._selection = reader, selection
        self._stream, self._lines, self._as_json = stream, lines, as_json
        self.is_incomplete = False
        self._watch = OutputWatch(reader, (stream,), last_lines=lines, reads_files=True)
        count = reader.summary().total + reader.summary().is_open
        if selection:
            inputs = ((reader.inputs(chunk).indexes, some) for chunk, some in selection.items())
            self._watch.indexes = frozenset(every[at] for every, some in inputs for at in some)
            count = len(self._watch.indexes)
        self._is_raw = count == 1 and not as_json
        self._live = LivePrinter(reader, self._watch, printer, self._print)
        self._live.in_whole_lines = False  # A hung task's last line is often unfinished.
        if any(getattr(spec, STREAMS[stream]) == "none" for spec in reader.specs()):
            say(f"job {reader.id} discards {STREAMS[stream]}, by --{STREAMS[stream]} none")

    def show_once(self, session: Session | None) -> None:
        running = self._first_look(session)
        if silent := self._watch.silent_nodes:
            self.is_incomplete = True
            say(f"no answer from {', '.join(silent)}, so some running tasks may be missing")
        waiting = self._show_ended(task for task in self._named() if task.index not in running)
        job = self._reader.id
        if waiting:
            say(f"{plural(len(waiting), 'task')} not running yet: see `matrix explain {job}`")
        elif not (running or self._selection or silent):
            say(f"job {job} has no running task. `matrix logs {job}` has those that have ended.")

    def follow(self, table: Table) -> None:
        source = source_to_wait_in(table, self._reader)
        mention_held(self._reader.job)
        ended = AsTheyEnd(self._reader, "as-they-end", self._selection)
        ended.skip_to_now()
        session = session_of(source)
        began = read_clock(session).now if session else 0.0
        earlier = {task.index: task for task in self._named() if task.code not in UNFINISHED}
        self._show_ended(earlier.values())
        running = self._first_look(session)
        self._live.in_whole_lines = not self._is_raw

        def show_results(*, is_last: bool) -> None:
            for task in ended.advance(has_stopped=is_last):
                is_wanted = self._watch.indexes is None or task.index in self._watch.indexes
                is_shown = task.index in earlier and earlier[task.index].last == task.last
                if is_wanted and task.result and not is_shown:
                    is_old = task.result.outcome.started < began and task.index not in running
                    self._live.finish(task, self._lines if is_old else None)

        version = -1
        stop = None
        try:
            for summary, _ in follow(source, self._reader, "nothing", EVERY_S):
                if summary.version != version:
                    version = summary.version
                    if summary.is_finished or self._have_all_ended():
                        break
                    show_results(is_last=False)
                if session := session_of(source):
                    self._live.poll(session, session.view.by_name, EVERY_S)
        except Stopped as error:
            stop = error  # The stores have the last results, and what cut-off attempts printed.
        show_results(is_last=True)
        self._live.close()
        if stop:
            raise stop

    def _first_look(self, session: Session | None) -> set[int]:
        """Prints the last lines of the running tasks, and returns their indexes."""
        found = self._live.poll(session, session.view.by_name, FIRST_ANSWER_S) if session else []
        running = {one.index for one in found}
        if any(map(self._is_cut_short, found)):
            say(f"some lines are left out, as a node sends at most {ANSWER_BYTES >> 20} MiB")
        if quiet := running - {one.index for one in found if one.size or one.problem}:
            lack = f"{plural(len(quiet), 'running task')} with no {STREAMS[self._stream]} yet"
            say(f"{lack}. {_IF_NO_STDOUT}" if self._stream == 1 else lack)
        return running

    def _is_cut_short(self, excerpt: Excerpt) -> bool:
        return excerpt.start > 0 and len(excerpt.data.splitlines()) < self._lines

    def _named(self) -> Iterable[TaskRecord]:
        return selected(self._reader, self._selection or {})

    def _show_ended(self, tasks: Iterable[TaskRecord]) -> list[int]:
        """Returns the indexes of the tasks that have not ended."""
        unfinished = []
        for task in tasks:
            if task.result:
                self._live.finish(task, self._lines)
            elif task.code in UNFINISHED:
                unfinished.append(task.index)
        return unfinished

    def _have_all_ended(self) -> bool:
        chunks = (self._selection or {}).items()
        codes = ((self._reader.state(chunk).codes, offsets) for chunk, offsets in chunks)
        return bool(chunks) and all(one[at] not in UNFINISHED for one, some in codes for at in some)

    def _print(self, task: TaskRecord, attempt: int, stream: Descriptor, lines: bytes) -> None:
        if self._as_json:
            row = {"index": task.index, "attempt": attempt, STREAMS[stream]: os.fsdecode(lines)}
            show([row], (), as_json=True)
        elif self._is_raw:
            write(lines)
        else:
            is_named = task.name and self._reader.job.open_in_epoch is None
            label = f"{task.name if is_named else task.index}: ".encode()
            write(label + (b"\n" + label).join(lines.splitlines()) + b"\n")
