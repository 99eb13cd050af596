"""Finds the parents and earlier jobs for which a task is waiting, or was skipped."""

from functools import cache, lru_cache
from typing import NamedTuple

from matrix.client.query.reader import JobReader, TaskRecord
from matrix.model.job import Parent
from matrix.model.records import ChunkState, Summary
from matrix.model.states import UNFINISHED, StateCode


class BlockingParent(NamedTuple):
    """A parent that has not succeeded."""

    job: int
    chunk: int
    offset: int
    code: int | None
    """Its state. None if its chunk has been forgotten, or is not stored yet."""

    @property
    def has_ended(self) -> bool:
        return self.code not in UNFINISHED


class Ancestry:
    """Reads each record once, so that many questions about one graph stay linear."""

    def __init__(self, reader: JobReader) -> None:
        self._reader = cache(reader.related)
        self._state = cache(self._read_state)
        self._parents = lru_cache(maxsize=64)(self._read_parents)

    def blocking_jobs(self, job: int) -> dict[int, Summary | None]:
        """The summaries of the jobs that keep this job from starting. None: it is forgotten."""
        reader = self._reader(job)
        if reader is None or reader.job.after_state == "open":
            return {}
        spec = reader.job.spec
        found: dict[int, Summary | None] = {}
        for earlier in (*spec.after, *spec.after_any):
            summary = other.summary() if (other := self._reader(earlier)) else None
            has_failed = summary is None or summary.succeeded < summary.total
            if (summary and not summary.is_finished) or (has_failed and earlier in spec.after):
                found[earlier] = summary
        return found

    def blocking_parents(self, job: int, chunk: int, offset: int) -> list[BlockingParent]:
        found = []
        for parent in self._parents(job, chunk).get(offset, ()):
            its_job = job if parent.job is None else parent.job
            state = self._state(its_job, parent.chunk)
            code = state.codes[parent.offset] if state else None
            if code != StateCode.SUCCEEDED and not (parent.may_fail and code == StateCode.FAILED):
                found.append(BlockingParent(its_job, parent.chunk, parent.offset, code))
        return found

    def origin(self, parent: BlockingParent) -> BlockingParent:
        """The ancestor with which a chain of skipped tasks began."""
        while parent.code == StateCode.SKIPPED:
            above = self.blocking_parents(parent.job, parent.chunk, parent.offset)
            ended = [one for one in above if one.has_ended]
            if not ended:
                break
            parent = ended[0]
        return parent

    def task(self, parent: BlockingParent) -> TaskRecord | None:
        reader, state = self._reader(parent.job), self._state(parent.job, parent.chunk)
        return reader.task(parent.chunk, parent.offset, state, None) if reader and state else None

    def _read_state(self, job: int, chunk: int) -> ChunkState | None:
        return reader.state_if_stored(chunk) if (reader := self._reader(job)) else None

    def _read_parents(self, job: int, chunk: int) -> dict[int, list[Parent]]:
        return reader.parents(chunk) if (reader := self._reader(job)) else {}
