"""A job of commands as its submitter describes it, and every step from there to the table."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from matrix.client.files import FileChecker
from matrix.client.history.samples import History
from matrix.client.query.clock import read_clock
from matrix.client.query.jobs import find_job
from matrix.client.query.reader import JobReader
from matrix.client.resume.inherit import ResumeResult, SameWork, inherit, share
from matrix.client.resume.new_tasks import new_tasks
from matrix.client.session import Session
from matrix.client.submit.after import after_each, find_earlier
from matrix.client.submit.fill import refuse_unfillable
from matrix.client.submit.fit import Supply
from matrix.client.submit.inputs import Requirements, with_inputs_checked
from matrix.client.submit.start_order import OrderingOptions, StartOrderPlanner
from matrix.client.submit.submission import NamedSpec, Upload, for_process, lineage_of, submit
from matrix.formats.lines import Say
from matrix.model.job import Chunk, JobSpec


class JobDescription(NamedTuple):
    spec: JobSpec
    chunks: Iterator[Chunk]
    ordering: OrderingOptions
    """What decides the tasks' start order and widths."""
    specs: Sequence[NamedSpec] = ()
    """By spec id, if tasks have options of their own. Any other job has just `spec`."""
    requirements: Requirements = Requirements()
    workflow: bytes | None = None
    """As in `Lineage`."""
    resource_columns: frozenset[int] = frozenset()
    """The values that only say how much a task needs, and so are no part of what it does."""
    window_s: float = math.inf
    """Of `--fill`. It opens when the job is submitted."""


class EarlierWork(NamedTuple):
    """How a new job stands to earlier ones: the options of these names, as typed."""

    after: Sequence[str] = ()
    after_any: Sequence[str] = ()
    after_each: Sequence[str] = ()
    resume: bool = False
    redo: Sequence[str] = ()


def submit_described(
    session: Session,
    description: JobDescription,
    earlier: EarlierWork,
    say: Say,
    *,
    owns: bool,
    history: History | None = None,
) -> tuple[JobReader, ResumeResult]:
    """With `owns`, this process stays to watch the job, and `--resume` may not take it over."""
    if description.spec.fill_until is not None:
        refuse_unfillable(session, description.window_s)
    spec = replace(
        description.spec,
        after=find_earlier(session, earlier.after, must_succeed=True),
        after_any=find_earlier(session, earlier.after_any, must_succeed=False),
        after_each=find_earlier(session, earlier.after_each, must_succeed=True),
    )
    ordering = description.ordering._replace(
        specs=[for_process(session, one) for one in description.ordering.specs]
    )
    planner = StartOrderPlanner(
        ordering, history or History(session), Supply(session).capacities(), say
    )
    chunks, specs = planner.arrange(description.chunks), description.specs
    spec = replace(spec, order=planner.order)
    if description.window_s < math.inf:
        until = read_clock(session).now + description.window_s
        spec = replace(spec, fill_until=until)
        specs = [NamedSpec(replace(one.spec, fill_until=until), one.task) for one in specs]
    for job in spec.after_each:
        chunks = after_each(chunks, find_job(session, str(job)))
    all_specs = [spec, *description.ordering.specs[1:]]
    files = FileChecker(session.directory, session)
    chunks = with_inputs_checked(chunks, all_specs, description.requirements, files)
    lineage = lineage_of(session.directory, spec, description.workflow)
    generations = (find_job(session, str(job)).job.generation for job in spec.after_any)
    lineage, resumed = replace(lineage, generations=tuple(generations)), ResumeResult(0, [], [])
    if not earlier.resume:

        def announce_presence(upload: Upload) -> None:
            planner.register(upload.job)
            session.announce_presence(upload.job if owns else None)

        return submit(session, spec, chunks, announce_presence, specs, lineage), resumed
    with new_tasks(all_specs, lineage, description.resource_columns) as new:

        def before_commit(upload: Upload) -> None:
            nonlocal resumed
            resumed = inherit(session, new, upload, files, earlier.redo, may_share=owns)
            planner.register(upload.job)

        try:
            reader = submit(
                session, spec, new.register(chunks), before_commit, specs, lineage, inherits=True
            )
        except SameWork as same:
            share(session, reader := same.reader)
            resumed = ResumeResult(reader.summary().succeeded, [], [], is_shared=True)
    return reader, resumed
