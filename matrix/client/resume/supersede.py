"""Cancels an earlier job, except for the running attempts that the new job may adopt."""

import time
from collections.abc import Callable, Collection

from matrix.client.query.follow import await_end, follow
from matrix.client.query.reader import JobReader
from matrix.client.query.running import RunningTasks, running_tasks
from matrix.client.session import Session
from matrix.model.job import CHUNK_TASKS
from matrix.model.requests import Cancel
from matrix.model.states import UNFINISHED

SETTLE_S = 1.0
"""Once a job starts nothing more, its nodes know within this time what is running."""


def supersede(
    session: Session, reader: JobReader, is_wanted: Callable[[int, int], bool]
) -> RunningTasks:
    """Returns the attempts that are spared, when all the job's other tasks have ended.

    `is_wanted` is given a task's chunk and offset.
    """
    if reader.summary().is_finished or not session.has_our_format:
        session.call(session.home_of(reader.id), Cancel(reader.id, supersede=True))
        await_end(session, reader)
        return {}
    session.call(session.home_of(reader.id), Cancel(reader.id, supersede=True, only_queued=True))
    deadline = time.monotonic() + SETTLE_S
    while True:
        summary = reader.summary()
        running = {at: one for at, one in running_tasks(session).items() if one.job == reader.id}
        if summary.total - summary.done <= len(running) or time.monotonic() > deadline:
            break
        time.sleep(SETTLE_S / 50)
    spared = {at: one for at, one in sorted(running.items()) if is_wanted(one.chunk, one.offset)}
    cancel_all_but(session, reader, spared)
    return spared


def cancel_all_but(
    session: Session, reader: JobReader, spared: Collection[tuple[int, int, int]]
) -> None:
    """Returns when the others are dead. A task is given by its job, chunk and offset."""
    positions = frozenset(chunk * CHUNK_TASKS + offset for _, chunk, offset in spared)
    session.call(session.home_of(reader.id), Cancel(reader.id, supersede=True, spared=positions))
    for summary, _ in follow(session, reader, "nothing"):
        # These are read after the summary, so an end in between makes us wait, not return.
        codes = {chunk: reader.state(chunk).codes for chunk in {chunk for _, chunk, _ in spared}}
        going_on = sum(codes[chunk][offset] in UNFINISHED for _, chunk, offset in spared)
        if summary.total - summary.done <= going_on:
            return
