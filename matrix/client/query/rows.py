"""Jobs and tasks as the rows that tables, --json and `matrix.Client` show."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from matrix.client.query.job_command import job_command, keys_of_command
from matrix.client.query.read_ahead import ReadAhead, in_batches
from matrix.client.query.reader import STATES, JobReader, Table, TaskRecord
from matrix.client.query.running import RunningTasks, attempt_of, running_tasks
from matrix.client.session import Session
from matrix.client.tables import current_summary
from matrix.home import keys
from matrix.model.records import Job, Summary
from matrix.model.states import UNFINISHED


def job_rows(
    table: Table, readers: Iterable[JobReader], running: RunningTasks | None = None
) -> Iterator[Mapping[str, Any]]:
    running = running_tasks(table) if running is None else running
    own = Counter(job for job, _, _ in running)
    for some in in_batches(readers):
        for reader in _read_ahead(table, some) if isinstance(table, Session) else some:
            job = reader.job
            adopted = sum((t.job, t.chunk, t.offset) in running for t in job.adopted.values())
            yield job_row(reader, current_summary(table, reader), own[job.id], adopted)


def _read_ahead(session: Session, readers: list[JobReader]) -> Iterator[JobReader]:
    jobs = [reader.job for reader in readers]
    wanted = [
        (job.id, key) for job in jobs for key in (keys.summary(job.id), *keys_of_command(job))
    ]
    ahead = ReadAhead(session, wanted)
    return (JobReader(ahead, job) for job in jobs)


def job_row(
    reader: JobReader, summary: Summary, running: int, adopted: int = 0
) -> Mapping[str, Any]:
    """`adopted` counts those that are stored as waiting, but whose adopted attempts are running."""
    job = reader.job
    unfinished = summary.total - summary.done
    # The chunks of a job that was just submitted have not yet reported that their tasks wait.
    waiting = unfinished if job.after_state == "closed" and not summary.counted else summary.waiting
    waiting = max(0, waiting - adopted)
    pending = unfinished - waiting
    # The nodes were asked first, and some of those tasks may have ended since.
    running = min(running + adopted, pending)
    return {
        "job": job.id,
        "name": job.spec.name,
        "total": summary.total,
        "waiting": waiting,
        "ready": pending - running,
        "running": running,
        "succeeded": summary.succeeded,
        "failed": summary.failed,
        "cancelled": summary.cancelled,
        "skipped": summary.skipped,
        "command": job_command(reader),
        "submitted": _as_stored(reader).submitted,
        "held": job.overrides.is_held,
    }


def _as_stored(reader: JobReader) -> Job:
    """The submitter's own copy of a job lacks what the job's home sets: the epoch and the time."""
    stored = reader.related(reader.id) if reader.job.epoch is None else None
    return (stored or reader).job


def command_of(task: TaskRecord) -> bytes | None:
    return None if task.values is None else task.spec.command.line(task.index, task.values)


def _input(job: Job, task: TaskRecord) -> list[str] | None:
    """Empty for a workflow's task or a function call, whose values MATRIX made, not the user.

    Of an executor's command it is the first value. The others fill in its options.
    """
    if task.values is None:
        return None
    count = 0 if task.name else 1 if job.open_in_epoch is not None else None
    return list(map(os.fsdecode, task.values[:count]))


def task_row(
    job: Job, task: TaskRecord, running: RunningTasks, now: float | None = None
) -> Mapping[str, Any]:
    """`now` is the cluster's time, which tells how long a running task has run."""
    command = command_of(task)
    row: dict[str, object] = {
        "index": task.index,
        "name": task.name,
        "command": None if command is None else os.fsdecode(command),
        "input": _input(job, task),
        "state": STATES[task.code],
        "exit_code": None,
        "reason": task.reason,
        "attempts": task.attempts,
        "nodes": None,
        "cpus": None,
        "started": None,
        "ended": None,
        "seconds": None,
        "max_rss_bytes": None,
        "hosts": None,
        "running_seconds": None,
        "memory_limit_bytes": task.spec.demand.memory_bytes or None,
        "kind": task.spec.kind,
    }
    if result := task.result:
        outcome = result.outcome
        row.update(exit_code=outcome.exit_code, nodes=list(result.nodes), cpus=result.cpus)
        row.update(started=outcome.started, ended=outcome.ended)
        row.update(seconds=outcome.seconds, max_rss_bytes=outcome.max_rss_bytes)
        row.update(hosts=list(result.hosts) or None)
    elif task.code in UNFINISHED and (run := attempt_of(job, task.chunk, task.offset, running)):
        row.update(state="running", attempts=run.attempt, started=run.started)
        row.update(nodes=list(run.nodes), cpus=run.cpus, hosts=list(run.hosts) or None)
        row.update(running_seconds=None if now is None else max(0.0, now - run.started))
    return row
