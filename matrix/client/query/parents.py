"""What stands in the way of a task that is waiting or was skipped."""

from functools import cache, lru_cache
from typing import NamedTuple

from matrix.client.query.jobs import JobReader, Task
from matrix.model.job import Parent
from matrix.model.records import ChunkState, Summary
from matrix.model.states import UNFINISHED, StateCode


class BlockingParent(NamedTuple):
    """A parent that has not succeeded."""

    job: int
    chunk: int
    offset: int
    code: int | None
    """None if its record is gone, or yet to come."""

    @property
    def has_ended(self) -> bool:
        return self.code not in UNFINISHED


class Ancestry:
    """Reads each record once, so that many questions about one graph stay linear."""

    def __init__(self, reader: JobReader) -> None:
        self._reader = cache(reader.related)
        self._state = cache(self._read_state)
        self._parents = lru_cache(maxsize=64)(self._read_parents)

    def jobs_in_the_way(self, job: int) -> dict[int, Summary | None]:
        """The earlier jobs that keep this one's gate shut. None stands for a forgotten one."""
        reader = self._reader(job)
        if reader is None or reader.job.gate == "open":
            return {}
        spec = reader.job.spec
        found: dict[int, Summary | None] = {}
        for earlier in (*spec.after, *spec.after_any):
            summary = other.summary() if (other := self._reader(earlier)) else None
            has_failed = summary is None or summary.succeeded < summary.total
            if (summary and not summary.is_finished) or (has_failed and earlier in spec.after):
                found[earlier] = summary
        return found

    def obstacles(self, job: int, chunk: int, offset: int) -> list[BlockingParent]:
        found = []
        for parent in self._parents(job, chunk).get(offset, ()):
            its_job = job if parent.job is None else parent.job
            state = self._state(its_job, parent.chunk)
            code = state.codes[parent.offset] if state else None
            if code != StateCode.SUCCEEDED and not (parent.may_fail and code == StateCode.FAILED):
                found.append(BlockingParent(its_job, parent.chunk, parent.offset, code))
        return found

    def origin(self, obstacle: BlockingParent) -> BlockingParent:
        """The ancestor with which a line of skipped tasks began."""
        while obstacle.code == StateCode.SKIPPED:
            ended = [one for one in self.obstacles(*obstacle[:3]) if one.has_ended]
            if not ended:
                break
            obstacle = ended[0]
        return obstacle

    def task(self, obstacle: BlockingParent) -> Task | None:
        reader, state = self._reader(obstacle.job), self._state(obstacle.job, obstacle.chunk)
        return (
            reader.task(obstacle.chunk, obstacle.offset, state, None) if reader and state else None
        )

    def _read_state(self, job: int, chunk: int) -> ChunkState | None:
        return reader.state_if_stored(chunk) if (reader := self._reader(job)) else None

    def _read_parents(self, job: int, chunk: int) -> dict[int, list[Parent]]:
        return reader.parents(chunk) if (reader := self._reader(job)) else {}
