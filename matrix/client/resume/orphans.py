"""The jobs that come after a superseded one, and so lose what they were waiting for."""

from collections.abc import Iterable
from typing import NamedTuple

from matrix.client.query.reader import JobReader
from matrix.client.resume.earlier import EarlierJobs


class OrphanedJob(NamedTuple):
    """A job that still needed one that is now superseded."""

    reader: JobReader
    needed: int


def find_orphans(earlier: EarlierJobs, to_supersede: Iterable[JobReader]) -> list[OrphanedJob]:
    return [
        OrphanedJob(later, reader.id)
        for reader in to_supersede
        if not reader.job.superseded
        for later in earlier.dependants(reader.id)
        if _is_orphaned(later, reader.id) and not earlier.overlaps(later)
    ]


def has_losses(reader: JobReader) -> bool:
    summary = reader.summary()
    return summary.done > summary.succeeded


def _is_orphaned(later: JobReader, job: int) -> bool:
    """Whether tasks of `later` are waiting for the job, or for a retry of it."""
    record = later.job
    if record.superseded or record.cancels.job >= record.generation:
        return False
    if job in record.spec.after_each:
        summary = later.recount()
        return bool(summary.waiting or summary.skipped)
    return record.after_state == "closed" or (
        record.after_state == "failed" and job in record.spec.after
    )
