"""`matrix explain`."""

from collections import Counter
from itertools import islice

import click

from matrix.cli import options as o
from matrix.cli import rows
from matrix.cli.estimates import expectation
from matrix.cli.obstacles import Obstacles, label
from matrix.cli.terminal import Row, line, printable, show
from matrix.cli.verdict import cause, stderr_lines
from matrix.client.queries import STATES, JobReader, Table, Task, find_job
from matrix.client.session import Session
from matrix.client.tables import open_table
from matrix.cluster.directory import Directory
from matrix.formats.wording import plural
from matrix.model.records import CANCELLED, SKIPPED, UNFINISHED, WAITING
from matrix.model.requests import Inspect

TASKS_SHOWN = 10
NOTABLE_S = 0.1


@click.command("explain")
@o.job_argument()
@click.argument("index", type=o.INDEX, required=False)
@o.common
def explain_command(directory: Directory, as_json: bool, job: str, index: int | None) -> None:
    """Say why tasks wait, failed or were skipped.

    If such tasks have run before, it also says how long they should take.
    """
    with open_table(directory) as table:
        reader = find_job(table, job)
        task = None if index is None else reader.find(index)
        found = (
            [_explain_task(table, reader, task, directory)] if task else _explain_job(table, reader)
        )
        example = task or _next_task(reader)
        may_run = example and example.code not in (SKIPPED, CANCELLED)
        expected = expectation(table, reader, example) if example and may_run else None
        if as_json:
            show(
                ({**row, "estimate": expected and expected.row()} for row in found),
                (),
                as_json=True,
            )
            return
        for row in found:
            count = row["tasks"]
            assert isinstance(count, int)
            subject = label(task) if task else plural(count, "task")
            line(f"{subject} {row['state']}" + (f": {row['why']}" if row["why"] else ""))
        if expected and expected.upper_seconds >= NOTABLE_S:
            line("\n".join(expected.lines()))


def _next_task(reader: JobReader) -> Task | None:
    """The first that is unfinished, or else the very first."""
    ended = {
        t.chunk for t in reader.news() if t.succeeded + t.failed + t.cancelled + t.skipped == t.size
    }
    chunks = reader.chunks()
    chunk = next((one for one in chunks if one not in ended), chunks[0] if chunks else None)
    if chunk is None:
        return None
    return min(reader.tasks([chunk]), key=lambda task: task.code not in UNFINISHED)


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
    causes = Counter(cause(task) for task in failed if STATES[task.code] == "failed")
    plain = {state: counts[state] for state in ("running", "succeeded", "cancelled")}
    return [
        *_explain_obstacles(reader, WAITING, counts["waiting"]),
        *(_row(count, "ready", why) for why, count in waits.most_common()),
        *(_row(count, state) for state, count in plain.items() if isinstance(count, int) and count),
        *(_row(count, "failed", why) for why, count in causes.most_common()),
        *_explain_obstacles(reader, SKIPPED, counts["skipped"]),
    ]


def _explain_obstacles(reader: JobReader, code: int, count: object) -> list[Row]:
    """Each task may have a reason of its own, so only the first few are looked into."""
    assert isinstance(count, int)
    if not count:
        return []
    obstacles, state = Obstacles(reader), STATES[code]
    if reason := obstacles.of_every_task(code):
        return [_row(count, state, reason)]
    chunks = (chunk for chunk in reader.chunks() if code in reader.state(chunk).codes)
    tasks = islice((task for task in reader.tasks(chunks) if task.code == code), TASKS_SHOWN)
    found = [_row(1, state, _sentence(task, obstacles.of(task))) for task in tasks]
    if (rest := count - len(found)) > 0:
        found.append(_row(rest, state, f"see `matrix explain {reader.id} INDEX`"))
    return found


def _sentence(task: Task, reason: str) -> str:
    return f"{label(task)}, {'as ' * (task.code == SKIPPED)}{reason}"


def _explain_task(table: Table, reader: JobReader, task: Task, directory: Directory) -> Row:
    state = STATES[task.code]
    if task.code in (WAITING, SKIPPED):
        return _row(1, state, Obstacles(reader).of(task))
    if state == "ready":
        if run := rows.running_tasks(table).get((reader.id, task.chunk, task.offset)):
            return _row(1, "running", f"attempt {run.attempt} on {', '.join(run.nodes)}")
        return _row(1, state, next(iter(_waits(table, reader, task)), _unheld(table)))
    where = f"attempt {task.attempts} on {', '.join(task.result.nodes)}" if task.result else None
    if state != "failed":
        return _row(1, state, where)
    lines = [
        cause(task) + (f" ({where})" if where else ""),
        f"  {printable(rows.command_of(task) or b'?')}",
        *(f"  | {said}" for said in stderr_lines(directory.output(reader.id), task, 10)),
    ]
    return _row(1, state, "\n".join(lines))
