"""Jobs that come after other jobs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from matrix.client.query.follow import is_paused
from matrix.client.query.jobs import find_job, job_outlines
from matrix.client.query.reader import JobReader, Table, read_job
from matrix.client.session import Session
from matrix.model.errors import InputError
from matrix.model.job import Chunk, JobSpec, Parent
from matrix.model.records import Outline

if TYPE_CHECKING:
    from matrix.client.submit.description import EarlierWork


def later_jobs(table: Table, job: int) -> Iterator[JobReader]:
    """The jobs that come after this one, however indirectly, oldest first.

    Each record is read only when the iterator reaches it.
    """
    reached = {job}
    for other, outline in job_outlines(table, job).items():
        if reader := _if_after(table, other, outline, reached):
            reached.add(other)
            yield reader


def dependants(
    table: Table, job: int, among: Mapping[int, Outline | None] | None = None
) -> list[JobReader]:
    """The jobs that need this one, finished or not. `among`: outlines that are at hand."""
    outlines = job_outlines(table, job) if among is None else among
    found = (_if_after(table, other, one, {job}) for other, one in outlines.items() if other > job)
    return list(filter(None, found))


def _if_after(
    table: Table, job: int, outline: Outline | None, earlier: set[int]
) -> JobReader | None:
    """The job, if it needs one of `earlier`."""
    if outline and earlier.isdisjoint(outline.earlier_jobs):
        return None
    reader = read_job(table, job)
    return reader if reader and not earlier.isdisjoint(reader.job.needed_jobs) else None


def with_earlier_jobs(session: Session, spec: JobSpec, earlier: "EarlierWork") -> JobSpec:
    return replace(
        spec,
        after=_find_earlier(session, earlier.after, must_succeed=True),
        after_any=_find_earlier(session, earlier.after_any, must_succeed=False),
        after_each=_find_earlier(session, earlier.after_each, must_succeed=True),
    )


def generations_of(table: Table, jobs: Iterable[int]) -> tuple[int, ...]:
    return tuple(find_job(table, str(job)).job.generation for job in jobs)


def with_parents_in_earlier(
    table: Table, spec: JobSpec, chunks: Iterable[Chunk]
) -> Iterable[Chunk]:
    """For `--after-each`."""
    for job in spec.after_each:
        chunks = after_each(chunks, find_job(table, str(job)))
    return chunks


def _find_earlier(session: Session, typed: Sequence[str], *, must_succeed: bool) -> tuple[int, ...]:
    """The jobs that a new one is to come after. Refuses those that it would wait for in vain."""
    readers = {reader.id: reader for reader in (find_job(session, one) for one in typed)}
    for job, reader in readers.items():
        summary = reader.summary()
        if not (summary.is_finished or session.eligibility.is_queued) and is_paused(
            session, reader
        ):
            raise InputError(
                f"job {job} is unfinished, and paused on a temporary cluster, so nothing can come "
                "after it.\nStart a cluster with `matrix up`, which continues it, and try again."
            )
        if must_succeed and reader.job.superseded and summary.succeeded < summary.total:
            raise InputError(f"a resumed job has taken over the tasks of job {job}: name that one.")
    return tuple(readers)


def after_each(chunks: Iterable[Chunk], earlier: JobReader) -> Iterator[Chunk]:
    """Makes each task wait for the one with its index. Both jobs' indexes ascend."""
    if earlier.job.open_in_epoch is not None:
        raise InputError(
            f"job {earlier.id} belongs to a Python program: use --after or --after-any."
        )
    candidates = (
        (index, Parent(chunk, offset, earlier.id))
        for chunk in earlier.chunks()
        for offset, index in enumerate(earlier.inputs(chunk).indexes)
    )
    for chunk in chunks:
        parents = {}
        for offset, index in enumerate(chunk.all_indexes()):
            found, parent = next(((i, p) for i, p in candidates if i >= index), (None, None))
            if parent is None or found != index:
                raise InputError(f"--after-each: job {earlier.id} has no task {index} to wait for.")
            parents[offset] = [*chunk.parents.get(offset, ()), parent]
        yield replace(chunk, parents=parents)
