"""Which tasks are running. Only the nodes know, as the table does not record it."""

from collections.abc import Mapping

from matrix.client.query.jobs import Table
from matrix.client.session import Session
from matrix.model.job import CHUNK_TASKS
from matrix.model.node_requests import GetStatus, Running
from matrix.model.records import Job

RunningTasks = Mapping[tuple[int, int, int], Running]
"""By job, chunk and offset."""


def running_tasks(table: Table) -> RunningTasks:
    statuses = table.ask_nodes(GetStatus()).values() if isinstance(table, Session) else ()
    return {(run.job, run.chunk, run.offset): run for status in statuses for run in status.running}


def attempt_of(job: Job, chunk: int, offset: int, running: RunningTasks) -> Running | None:
    """The task's own running attempt, or the one that it has adopted."""
    adopted = job.adopted.get(chunk * CHUNK_TASKS + offset)
    theirs = running.get((adopted.job, adopted.chunk, adopted.offset)) if adopted else None
    return running.get((job.id, chunk, offset)) or theirs
