"""Every recorded attempt of a task, also in the jobs whose work `--resume` has carried on."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import lru_cache

from matrix.client.query.reader import JobReader, TaskRecord
from matrix.model.records import Result
from matrix.model.states import StateCode


class AttemptFinder:
    def __init__(self, reader: JobReader) -> None:
        self._reader = reader
        self._attempts = lru_cache(maxsize=8)(JobReader.attempts)
        self._earlier: dict[Hashable, list[tuple[JobReader, int, int]]] = defaultdict(list)
        """The job, chunk and offset of each task that had an attempt without success."""
        for job in filter(None, map(reader.related, sorted(reader.job.lineage.campaign))):
            for chunk in job.chunks():
                for offset, attempts in job.attempts(chunk).items():
                    if any(map(_is_unsuccessful, attempts)):
                        task = job.task_of(chunk, attempts[0])
                        self._earlier[_key(task)].append((job, chunk, offset))

    def of(self, task: TaskRecord) -> Iterator[tuple[int, Result]]:
        """Oldest first, each with the job that has its output."""
        for job, chunk, offset in self._earlier.get(_key(task), ()) if self._earlier else ():
            attempts = filter(_is_unsuccessful, self._attempts(job, chunk)[offset])
            yield from ((job.id, attempt) for attempt in attempts)
        own = self._attempts(self._reader, task.chunk).get(task.offset, [])
        yield from ((self._reader.id, attempt) for attempt in own)


def _is_unsuccessful(attempt: Result) -> bool:
    """A success that still counts has been inherited by the later job."""
    return attempt.code != StateCode.SUCCEEDED


def _key(task: TaskRecord) -> Hashable:
    if task.name or task.values is None:
        return task.name
    return task.spec.command.line(task.index, task.values), *task.values
