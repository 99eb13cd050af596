"""`matrix cancel` and `forget`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click

from matrix.cli.options import common as o
from matrix.cli.render.terminal import say, show
from matrix.client import control
from matrix.client.query.job_lists import find_job_ids, find_jobs
from matrix.client.query.jobs import find_job
from matrix.client.query.reader import STATES, JobReader, Table, read_job
from matrix.client.query.rows import job_rows
from matrix.client.query.selection import select_in, selected
from matrix.client.queue.agent import writing
from matrix.client.session import Session
from matrix.client.tables import open_table
from matrix.cluster import space
from matrix.cluster.directory import Directory
from matrix.formats.wording import listed, plural
from matrix.model.errors import ClusterError, InputError


@contextmanager
def _writing(directory: Directory, purpose: str) -> Iterator[Session]:
    try:
        with writing(directory) as session:
            yield session
    except space.DiskFull as error:
        if not ((last := directory.bootstrapped()) and (view := last.view())):
            raise
        megabytes = math.ceil(space.needed_bytes(last, view.by_name, math.inf) / (1 << 20))
        raise ClusterError(
            f"{purpose} needs up to {megabytes} MiB in {directory.path}: {error.cause}.\n"
            "Free that much there, and repeat the command."
        ) from error


def _named(ids: Sequence[int]) -> str:
    return f"job{'s' * (len(ids) > 1)} {listed(ids)}"


@click.command("cancel")
@o.jobs_argument()
@o.tasks_argument()
@o.common
def cancel_command(directory: Directory, as_json: bool, jobs: str, tasks: str | None) -> None:
    """Cancel jobs, or some tasks of one. It returns when the processes are dead.

    JOBS is one job, or several as in 1,2,7. TASKS is an index, ranges such as 1,5-9, a workflow
    task's name, or a glob of names.
    """
    with open_table(directory) as table:
        ids = [reader.id for reader in find_jobs(table, jobs)]
    if tasks is not None and len(ids) > 1:
        raise InputError("TASKS belong to one job. Cancel the tasks of each job by themselves.")
    with (
        space.reserve_released(directory) as roomy,
        _writing(roomy, f"cancelling {_named(ids)}") as session,
    ):
        readers = [find_job(session, str(job)) for job in ids]
        if tasks is None:
            _cancel_jobs(session, readers)
        else:
            _cancel_tasks(session, readers[0], tasks)
        if as_json:
            show(job_rows(session, readers), (), as_json=True)


def _cancel_jobs(session: Session, readers: list[JobReader]) -> None:
    before = [reader.summary().cancelled for reader in readers]
    after = control.cancel_all(session, readers)
    for reader, earlier, summary in zip(readers, before, after, strict=True):
        count = summary.cancelled - earlier
        say(f"job {reader.id}: {plural(count, 'task')} cancelled")


def _cancel_tasks(session: Session, reader: JobReader, tasks: str) -> None:
    selection = select_in(reader, tasks, control.MAX_CANCELLED)
    control.cancel_tasks(session, reader, selection)
    first, *others = selected(reader, selection)
    states = Counter(STATES[task.code] for task in (first, *others))
    counts = ", ".join(f"{plural(count, 'task')} {state}" for state, count in states.items())
    ended = counts if others else f"task {first.index} {STATES[first.code]}"
    say(f"job {reader.id}: {ended}")


@click.command("forget")
@o.jobs_argument()
@o.common
def forget_command(directory: Directory, as_json: bool, jobs: str) -> None:
    """Delete finished jobs' records and output. --resume then no longer knows them.

    JOBS is one job, or several as in 1,2,7. If any of them must be kept, all are.
    """
    with space.reserve_released(directory) as roomy:
        with open_table(roomy) as table:
            # Oldest first, as a job's output files pass to the later jobs that adopted its tasks.
            ids = sorted(find_job_ids(table, jobs))
            purpose = f"forgetting {_named(ids)}"
            if not _why_kept(table, ids):
                for job in ids:  # A cluster may need their space to go on.
                    control.release_output(table, roomy, job)
                whose = "their" if len(ids) > 1 else "its"
                purpose = (
                    f"the output files of {_named(ids)} are deleted, but deleting {whose} records"
                )
        with _writing(roomy, purpose) as session:
            if reason := _why_kept(session, ids):
                raise InputError(reason)
            readers = filter(None, (read_job(session, job) for job in ids))
            last_seen = list(job_rows(session, readers)) if as_json else []
            for job in ids:
                control.forget(session, job)
                say(f"job {job} is forgotten")
            show(last_seen, (), as_json=True)


def _why_kept(table: Table, ids: list[int]) -> str | None:
    return next(filter(None, (control.why_kept(table, job) for job in ids)), None)
