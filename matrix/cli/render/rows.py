"""Jobs, tasks and nodes as the rows that tables and --json show."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from matrix.cli.render.job_command import job_command
from matrix.cli.render.terminal import Row
from matrix.client.query.jobs import STATES, JobReader, Table, TaskRecord
from matrix.client.query.running import RunningTasks, attempt_of, running_tasks
from matrix.client.tables import current_summary
from matrix.daemon.epoch import Epoch
from matrix.formats.places import by_number, short_host
from matrix.formats.wording import size
from matrix.model.records import Job, Summary
from matrix.model.resources import CORES, GPUS, MEMORY
from matrix.model.settings import ClusterSettings
from matrix.model.states import UNFINISHED
from matrix.peers import pilot_of, settings_of
from zht.view import Member, View

TASK_COLUMNS = (
    *("index", "state", "exit_code", "reason", "attempts"),
    *("nodes", "hosts", "seconds", "command"),
)


def job_rows(
    table: Table, readers: Iterable[JobReader], running: RunningTasks | None = None
) -> Iterator[Row]:
    running = running_tasks(table) if running is None else running
    own = Counter(job for job, _, _ in running)
    for reader in readers:
        adopted = sum((t.job, t.chunk, t.offset) in running for t in reader.job.adopted.values())
        yield job_row(reader, current_summary(table, reader), own[reader.id], adopted)


def job_row(reader: JobReader, summary: Summary, running: int, adopted: int = 0) -> Row:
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


def task_row(job: Job, task: TaskRecord, running: RunningTasks, now: float | None = None) -> Row:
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


def for_table(task: Row) -> Row:
    """A running task's seconds are those so far. A host is named once, for all its nodes."""
    hosts, memory = task["hosts"], task["max_rss_bytes"]
    return {
        **task,
        "hosts": list(map(short_host, dict.fromkeys(hosts))) if isinstance(hosts, list) else None,
        "seconds": seconds_so_far(task),
        "memory": size(memory) if isinstance(memory, int) else None,
    }


def seconds_so_far(task: Row) -> object:
    return task["running_seconds" if task["state"] == "running" else "seconds"]


def node_columns(nodes: list[Row]) -> tuple[str, ...]:
    is_renamed = any(node["slurm_node"] not in (None, node["host"]) for node in nodes)
    has_several = len({node["allocation"] for node in nodes}) > 1
    where = ("name", "host", *["slurm_node"] * is_renamed)
    return (*where, "pid", "state", "cores", "gpus", *["allocation"] * has_several)


def node_rows(epoch: Epoch, view: View, *, is_up: bool) -> list[Row]:
    nodes = {
        gone.member.name: (gone.member, "lost" if gone.lost else "left") for gone in view.departed
    }
    heartbeats = epoch.heartbeats()
    for member in view.members:
        heartbeat = heartbeats.get(member.name)
        # With no majority, or no space for a new view, a dead node stays in the last one.
        if is_up and (heartbeat is None or heartbeat.may_be_alive):
            state = "draining" if member.draining else "up"
        else:
            state = "left" if heartbeat is not None and heartbeat.has_stopped else "lost"
        nodes[member.name] = (member, state)
    ordered = sorted(nodes, key=by_number)
    private = {name: epoch.within(Path(one.part)) for name, one in epoch.private_parts().items()}
    cluster = epoch.settings()
    return [_node_row(private.get(name, epoch), cluster, *nodes[name]) for name in ordered]


def _node_row(epoch: Epoch, cluster: ClusterSettings, member: Member, state: str) -> Row:
    settings, pilot = settings_of(member), pilot_of(member, cluster)
    return {
        "name": member.name,
        "host": member.host,
        "pid": settings.pid,
        "state": state,
        "cores": settings.capacity[CORES],
        "memory_bytes": settings.capacity[MEMORY],
        "gpus": settings.capacity[GPUS],
        "state_dir": str(epoch.store(member.name)),
        "log": str(epoch.log(member.name)),
        "slurm_node": settings.slurm_node,
        "allocation": pilot.allocation,
        "stops_at": pilot.stops_at if pilot.walltime else None,
    }
