"""Jobs, tasks and nodes as the rows that tables and --json show."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import get_args

from matrix.cli.render.terminal import Row
from matrix.client.query.jobs import STATES, JobReader, Table, TaskRecord
from matrix.client.query.running import RunningTasks, attempt_of, running_tasks
from matrix.client.tables import current_summary
from matrix.daemon.epoch import Epoch
from matrix.formats.places import by_number, short_host
from matrix.model.records import Job, Summary
from matrix.model.resources import CORES, GPUS, MEMORY
from matrix.model.settings import ClusterSettings
from matrix.model.states import UNFINISHED, State
from matrix.peers import pilot_of, settings_of
from zht.view import Member, View

JOB_COLUMNS = ("job", "name", "total", *get_args(State))
TASK_COLUMNS = (
    *("index", "state", "exit_code", "reason", "attempts"),
    *("nodes", "hosts", "seconds", "command"),
)


def job_rows(table: Table, readers: Iterable[JobReader]) -> Iterator[Row]:
    running = running_tasks(table)
    own = Counter(job for job, _, _ in running)
    for reader in readers:
        adopted = sum((t.job, t.chunk, t.offset) in running for t in reader.job.adopted.values())
        yield job_row(reader.job, current_summary(table, reader), own[reader.id], adopted)


def job_row(job: Job, summary: Summary, running: int, adopted: int = 0) -> Row:
    """`adopted` counts those that are stored as waiting, but whose adopted attempts are running."""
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
    }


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


def task_row(job: Job, task: TaskRecord, running: RunningTasks) -> Row:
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
    return row


def with_brief_hosts(task: Row) -> Row:
    """Shortens a task's row for a table: a host is named once, however many nodes it has."""
    if not isinstance(hosts := task["hosts"], list):
        return task
    return {**task, "hosts": list(map(short_host, dict.fromkeys(hosts)))}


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
