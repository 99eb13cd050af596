"""`matrix explain`."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import click

from matrix.cli.options import common as o
from matrix.cli.render.allocations import Allocations
from matrix.cli.render.estimates import estimate_task
from matrix.cli.render.failure_lines import raised_by, telling_lines
from matrix.cli.render.pending_reasons import PendingReasons, label
from matrix.cli.render.summary import cause, ran_on
from matrix.cli.render.terminal import Row, line, show
from matrix.client.query.reader import STATES, JobReader, Table, TaskRecord
from matrix.client.query.rows import command_of, job_rows
from matrix.client.query.running import attempt_of, running_tasks
from matrix.client.query.selection import select_in, selected
from matrix.client.session import Session
from matrix.client.tables import open_job, open_table
from matrix.cluster.directory import Directory
from matrix.formats.places import Place, places_of, spelled
from matrix.formats.wording import plural, printable
from matrix.model.node_requests import GetStatus
from matrix.model.states import UNFINISHED, StateCode
from matrix.peers import places_in

TASKS_SHOWN = 10
TRACEBACK_LINES = 40
MAX_TASKS = 1000
NOTABLE_S = 0.1
_WORD = re.compile(r"[^\s,]+")


class _Finding(NamedTuple):
    """One entry of the output: why a number of tasks are in their state."""

    tasks: int
    state: str
    why: str | None = None
    """With bare node names, as --json prints it."""
    places: Sequence[Place] = ()
    """The nodes that `why` names."""
    why_with_hosts: str | None = None

    def row(self) -> Row:
        row: dict[str, object] = {"tasks": self.tasks, "state": self.state, "why": self.why}
        row["nodes"] = [node for node, _ in self.places] or None
        row["hosts"] = [host for _, host in self.places if host] or None
        return row


@click.command("explain")
@o.job_argument()
@o.tasks_argument()
@o.common
def explain_command(directory: Directory, as_json: bool, job: str, tasks: str | None) -> None:
    """Say why tasks wait, failed or were skipped.

    If such tasks have run before, it also says how long they should take.

    TASKS is an index, ranges such as 1,5-9, a workflow task's name, or a glob of names.
    """
    with open_table(directory) as table, open_job(table, job) as reader:
        if tasks is None:
            _explain(table, reader, None, _explain_job(table, reader), as_json=as_json)
            return
        for task in selected(reader, select_in(reader, tasks, MAX_TASKS)):
            found = [_explain_task(table, reader, task, directory)]
            _explain(table, reader, task, found, as_json=as_json)


def _explain(
    table: Table,
    reader: JobReader,
    task: TaskRecord | None,
    found: list[_Finding],
    *,
    as_json: bool,
) -> None:
    example = task or _next_task(reader)
    may_run = example and example.code not in (StateCode.SKIPPED, StateCode.CANCELLED)
    expected = estimate_task(table, reader, example) if example and may_run else None
    if as_json:
        more = {"estimate": expected and expected.row(), "index": task and task.index}
        show(({**one.row(), **more} for one in found), (), as_json=True)
        return
    for one in found:
        subject = label(task) if task else plural(one.tasks, "task")
        why = one.why_with_hosts or one.why
        line(f"{subject} {one.state}" + (f": {why}" if why else ""))
    if expected and expected.upper_seconds >= NOTABLE_S:
        line("\n".join(expected.lines()))


def _next_task(reader: JobReader) -> TaskRecord | None:
    """Returns the job's first unfinished task, or its first task if all have ended."""
    ended = {counts.chunk for counts in reader.changed_counts() if counts.done == counts.size}
    chunks = reader.chunks()
    if (chunk := next((one for one in chunks if one not in ended), None)) is None:
        return next(reader.tasks(chunks), None)
    return min(reader.tasks([chunk]), key=lambda task: task.code not in UNFINISHED, default=None)


def _attempt(state: str, before: str, places: Sequence[Place], after: str = "") -> _Finding:
    """A finding about one attempt, with the attempt's nodes named between `before` and `after`."""
    bare, full = ", ".join(node for node, _ in places), printable(spelled(places))
    return _Finding(1, state, before + bare + after, places, before + full + after)


def _ready(table: Table, waits: Iterable[tuple[str, int]]) -> Iterator[_Finding]:
    """These reasons come from running nodes, so the nodes that they name are of this epoch."""
    known = places_in(table.view) if isinstance(table, Session) else {}
    for why, tasks in waits:
        places = [known[word] for word in dict.fromkeys(_WORD.findall(why)) if word in known]
        full = _WORD.sub(lambda word: str(known.get(word[0], word[0])), why)
        yield _Finding(tasks, "ready", why, places, printable(full))


def _waits(table: Table, reader: JobReader, task: TaskRecord | None = None) -> Counter[str]:
    """Counts the ready tasks by pending reason, according to the nodes that hold them."""
    waits: Counter[str] = Counter()
    statuses = table.ask_nodes(GetStatus(reader.id)) if isinstance(table, Session) else {}
    for node, status in statuses.items():
        for queued in status.queued:
            for tasks in queued.ranges:
                if task is None or (
                    tasks.chunk == task.chunk and tasks.start <= task.offset < tasks.stop
                ):
                    waits[f"waiting on {node} for {queued.reason}"] += len(tasks)
    return waits


def _unheld(table: Table, reader: JobReader) -> str:
    """The reason to give for a ready task that no node reported."""
    if reader.job.overrides.is_held:
        return f"waiting for `matrix release {reader.id}`: the job is held"
    if isinstance(table, Session):
        return "about to start, just ended, or on a node that does not answer"
    allocations = Allocations.read(table)
    if allocations.rows:
        return f"waiting for an allocation: {len(allocations.rows)} requested"
    how = "`matrix work`" if reader.job.eligibility.is_queued else "`matrix up`"
    return "; ".join(
        [*map(printable, allocations.troubles), f"no cluster is up; {how} continues the job"]
    )


def _explain_job(table: Table, reader: JobReader) -> list[_Finding]:
    [row] = job_rows(table, [reader])
    ready = row["ready"]
    assert isinstance(ready, int)
    waits = _waits(table, reader)
    waits += Counter({_unheld(table, reader): ready - waits.total()})
    # A running job's counts are fresh, and it may have very many chunks to recount.
    counted = sorted(counts.chunk for counts in reader.changed_counts() if counts.failed)
    failed = reader.tasks(counted if isinstance(table, Session) else reader.failed_chunks())
    causes = Counter(cause(task) for task in failed if STATES[task.code] == "failed")
    plain = {state: row[state] for state in ("running", "succeeded", "cancelled")}
    return [
        *_explain_blocked(reader, StateCode.WAITING, row["waiting"]),
        *_ready(table, waits.most_common()),
        *(_Finding(n, state) for state, n in plain.items() if isinstance(n, int) and n),
        *(_Finding(count, "failed", why) for why, count in causes.most_common()),
        *_explain_blocked(reader, StateCode.SKIPPED, row["skipped"]),
    ]


def _explain_blocked(reader: JobReader, code: int, count: object) -> list[_Finding]:
    """Explains waiting or skipped tasks. Each may have its own reason, so only a few are read."""
    assert isinstance(count, int)
    if not count:
        return []
    reasons, state = PendingReasons(reader), STATES[code]
    if reason := reasons.of_every_task(code):
        return [_Finding(count, state, reason)]
    clear = {one.chunk for one in reader.changed_counts() if one.succeeded == one.size}
    chunks = (
        one for one in reader.chunks() if one not in clear and code in reader.state(one).codes
    )
    tasks = islice((task for task in reader.tasks(chunks) if task.code == code), TASKS_SHOWN)
    found = [_Finding(1, state, _sentence(task, reasons.of(task))) for task in tasks]
    if (rest := count - len(found)) > 0:
        found.append(_Finding(rest, state, f"see `matrix explain {reader.id} INDEX`"))
    return found


def _sentence(task: TaskRecord, reason: str) -> str:
    return f"{label(task)}, {'as ' * (task.code == StateCode.SKIPPED)}{reason}"


def _explain_task(
    table: Table, reader: JobReader, task: TaskRecord, directory: Directory
) -> _Finding:
    state = STATES[task.code]
    if task.code in UNFINISHED and (
        run := attempt_of(reader.job, task.chunk, task.offset, running_tasks(table))
    ):
        return _attempt("running", f"attempt {run.attempt} on ", places_of(run.nodes, run.hosts))
    if task.code in (StateCode.WAITING, StateCode.SKIPPED):
        return _Finding(1, state, PendingReasons(reader).of(task))
    if state == "ready":
        why = next(iter(_waits(table, reader, task)), _unheld(table, reader))
        return next(_ready(table, [(why, 1)]))
    attempt = f"attempt {task.attempts} on "
    if state != "failed":
        return _attempt(state, attempt, ran_on(task)) if task.result else _Finding(1, state)
    said = telling_lines(directory.output(reader.id), task, 10)
    if error := raised_by(task):
        said[-1:] = map(printable, error.traceback.splitlines()[-TRACEBACK_LINES:])
    details = "\n  | ".join([f"\n  {printable(command_of(task) or b'?')}", *said])
    if task.result is None:
        return _Finding(1, state, cause(task) + details)
    return _attempt(state, f"{cause(task)} ({attempt}", ran_on(task), f"){details}")
