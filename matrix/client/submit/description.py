"""A job of commands as its submitter describes it, and every step from there to the table."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from matrix.client.history.samples import History
from matrix.client.query.reader import JobReader
from matrix.client.resume.result import ResumeResult
from matrix.client.session import Session
from matrix.client.submit.fit import Supply
from matrix.client.submit.start_order import OrderingOptions, StartOrderPlanner
from matrix.client.submit.submission import NamedSpec, Upload, for_process, lineage_of, submit
from matrix.formats.lines import Say
from matrix.model.job import Chunk, JobSpec


class Requirements(NamedTuple):
    name_of: Callable[[int], str] = "task {}".format
    """A task by its index, for a message."""
    sources_of: Callable[[int], list[bytes] | None] = lambda index: None
    """Those of a task's inputs that no other task may make for it. None means all."""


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
    """With `owns`, this process stays to watch the job, and `--resume` may not take it over.

    The step of each option is imported only if the option is given.
    """
    spec, specs = description.spec, description.specs
    if spec.fill_until is not None:
        from matrix.client.submit.fill import refuse_unfillable

        refuse_unfillable(session, description.window_s)
    if earlier.after or earlier.after_any or earlier.after_each:
        from matrix.client.submit.after import with_earlier_jobs

        spec = with_earlier_jobs(session, spec, earlier)
    ordering = description.ordering._replace(
        specs=[for_process(session, one) for one in description.ordering.specs]
    )
    planner = StartOrderPlanner(
        ordering, history or History(session), Supply(session).capacities(), say
    )
    chunks = planner.arrange(description.chunks)
    spec = replace(spec, order=planner.order)
    if description.window_s < math.inf:
        from matrix.client.query.clock import read_clock

        until = read_clock(session).now + description.window_s
        spec = replace(spec, fill_until=until)
        specs = [NamedSpec(replace(one.spec, fill_until=until), one.task) for one in specs]
    lineage = lineage_of(session.directory, spec, description.workflow)
    if spec.earlier_jobs:
        from matrix.client.submit.after import generations_of, with_parents_in_earlier

        chunks = with_parents_in_earlier(session, spec, chunks)
        lineage = replace(lineage, generations=generations_of(session, spec.after_any))
    all_specs = [spec, *description.ordering.specs[1:]]
    if earlier.resume or any(one.inputs for one in all_specs):
        from matrix.client.files import StampCollector
        from matrix.client.submit.inputs import with_inputs_checked

        files = StampCollector(session.directory, session)
        chunks = with_inputs_checked(chunks, all_specs, description.requirements, files)
    resumed = ResumeResult()
    if not earlier.resume:

        def announce_presence(upload: Upload) -> None:
            planner.register(upload)
            session.announce_presence(upload.job if owns else None)

        return submit(session, spec, chunks, announce_presence, specs, lineage), resumed
    from matrix.client.resume.inherit import SameWork, inherit, share
    from matrix.client.resume.new_tasks import new_tasks

    with new_tasks(all_specs, lineage, description.resource_columns) as new:

        def before_commit(upload: Upload) -> None:
            nonlocal resumed
            resumed = inherit(session, new, upload, files, earlier.redo, may_share=owns)
            planner.register(upload)

        try:
            reader = submit(
                session, spec, new.register(chunks), before_commit, specs, lineage, inherits=True
            )
        except SameWork as same:
            share(session, reader := same.reader)
            resumed = ResumeResult(reader.summary().succeeded, is_shared=True)
    return reader, resumed
