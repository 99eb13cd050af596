"""Divides what a job's record says of its tasks among the homes of their chunks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeVar

from msgspec.structs import replace

from matrix.model.job import CHUNK_TASKS
from matrix.model.records import Job
from matrix.model.requests import Release

T = TypeVar("T")


def releases_of(job: Job, homes: int, partitions: int) -> Iterator[Release]:
    """For the homes of the first `homes` chunks."""
    scope = job.retry_scope
    adopted = _by_home(job.adopted, CHUNK_TASKS, partitions)
    cancelled = _by_home(job.cancels.tasks, CHUNK_TASKS, partitions)
    retried = _by_home(scope.only or {}, 1, partitions)
    for chunk in range(homes):
        yield Release(
            job.id,
            job.revision,
            job.generation,
            job.spec.entry,
            job.after_state,
            replace(job.cancels, tasks=cancelled[chunk]),
            job.assignment,
            adopted[chunk],
            replace(scope, only=scope.only and retried[chunk]),
            job.run.number if job.run else 0,
        )


def _by_home(
    items: Mapping[int, T], per_chunk: int, partitions: int
) -> defaultdict[int, dict[int, T]]:
    """By the first chunk that has the same home. The keys count `per_chunk` for each chunk."""
    found = defaultdict[int, dict[int, T]](dict)
    for key, item in items.items():
        found[key // per_chunk % partitions][key] = item
    return found
