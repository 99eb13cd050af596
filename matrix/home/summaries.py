"""How a chunk's new counts change its job's summary."""

from matrix.model.job import FIRST_CHILD_CHUNK
from matrix.model.records import ChunkCounts, Job, Summary


def with_counts(job: Job, summary: Summary, old: ChunkCounts, new: ChunkCounts) -> Summary:
    """`old` has version 0 if the chunk has sent no counts before."""
    added, withdrawn = new.size - old.size, new.withdrawn - old.withdrawn
    children = added if new.chunk >= FIRST_CHILD_CHUNK else 0
    # Until an open job's chunk has sent counts, no retry waits for it.
    was_behind = old.generation < job.generation and (old.version > 0 or job.open_in_epoch is None)
    changed = Summary(
        summary.total + children - withdrawn,
        new.stamp,
        summary.succeeded + new.succeeded - old.succeeded,
        summary.failed + new.failed - old.failed,
        summary.cancelled + new.cancelled - old.cancelled,
        summary.behind - was_behind + (new.generation < job.generation),
        summary.skipped + new.skipped - old.skipped,
        summary.waiting + new.waiting - old.waiting,
        summary.is_open,
        summary.counted + added - children,
        summary.children + children,
        summary.withdrawn + withdrawn,
    )
    return changed.expecting(changed.counted)
