"""What the harness does as a client. These calls block, so it makes them on threads."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from matrix.client import access
from matrix.client.query.follow import await_end
from matrix.client.query.jobs import find_job
from matrix.client.query.output import JobOutput, Stream
from matrix.client.query.reader import STATES, TaskRecord
from matrix.client.submit import submission
from matrix.cluster.directory import Directory
from matrix.formats.chunking import chunk_rows
from matrix.model.command import Command
from matrix.model.job import JobSpec
from matrix.model.outcome import Reason
from matrix.model.pattern import Pattern, Placeholder
from matrix.model.resources import Demand
from matrix.model.states import State


@dataclass(frozen=True)
class TaskResult:
    """A task's final state, and its last attempt."""

    index: int
    state: State
    reason: Reason | None
    exit_code: int | None
    attempts: int
    nodes: tuple[str, ...]
    stdout: bytes
    stderr: bytes


def submit(directory: Directory, commands: Sequence[str], demand: Demand, retries: int) -> int:
    spec = JobSpec(
        command=Command(script=Pattern((Placeholder(1),))),
        directory=os.getcwdb(),
        environment=dict(os.environb),
        demand=demand,
        retries=retries,
    )
    chunks = chunk_rows([os.fsencode(command)] for command in commands)
    with access.require(directory) as session:
        return submission.submit(session, spec, chunks).id


def results(directory: Directory, job: int) -> list[TaskResult]:
    with access.require(directory) as session:
        reader = find_job(session, str(job))
        await_end(session, reader)
        with JobOutput(directory.output(job)) as kept:
            return [_result(kept, task) for task in reader.tasks()]


def _result(kept: JobOutput, task: TaskRecord) -> TaskResult:
    last = task.result

    def output(stream: Stream) -> bytes:
        return b"".join(kept.read(last, stream)) if last else b""

    return TaskResult(
        index=task.index,
        state=STATES[task.code],
        reason=task.reason,
        exit_code=last.outcome.exit_code if last else None,
        attempts=task.attempts,
        nodes=last.nodes if last else (),
        stdout=output("stdout"),
        stderr=output("stderr"),
    )
