"""Which tasks are running. Only the nodes know, as the table does not record it."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from matrix.client.query.clock import time_of
from matrix.client.query.reader import Table
from matrix.client.session import Session
from matrix.model.job import CHUNK_TASKS
from matrix.model.node_requests import GetStatus, Running
from matrix.model.records import Job

RunningTasks = Mapping[tuple[int, int, int], Running]
"""By job, chunk and offset."""


class Activity(NamedTuple):
    running: RunningTasks
    now: float
    """The cluster's time, or this host's if no node has answered."""


def read_activity(table: Table) -> Activity:
    statuses = table.ask_nodes(GetStatus()).values() if isinstance(table, Session) else ()
    running = {(run.job, run.chunk, run.offset): run for one in statuses for run in one.running}
    return Activity(running, max(map(time_of, statuses), default=time.time()))


def running_tasks(table: Table) -> RunningTasks:
    return read_activity(table).running


def attempt_of(job: Job, chunk: int, offset: int, running: RunningTasks) -> Running | None:
    """The task's own running attempt, or the one that it has adopted."""
    adopted = job.adopted.get(chunk * CHUNK_TASKS + offset)
    theirs = running.get((adopted.job, adopted.chunk, adopted.offset)) if adopted else None
    return running.get((job.id, chunk, offset)) or theirs
