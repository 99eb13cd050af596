"""Reading a job and its tasks, alike from a running cluster and from what a stopped one left."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from itertools import chain
from typing import NamedTuple, TypeVar

from msgspec import Struct, msgpack

from matrix.client.query.read_ahead import (
    RemoteTable,
    StoredChunk,
    ask_all,
    chunk_batches,
    in_batches,
    read_batch,
)
from matrix.client.query.read_ahead import Table as Table
from matrix.home import keys
from matrix.model.compression import inflated
from matrix.model.errors import InputError
from matrix.model.job import CHUNK_TASKS, FIRST_CHILD_CHUNK, Chunk, JobSpec, Limits, Parent
from matrix.model.outcome import Reason
from matrix.model.records import ChunkCounts, ChunkState, Job, Layout, Result, Summary
from matrix.model.requests import Get, home_of
from matrix.model.states import State, StateCode

T = TypeVar("T")

STATES: dict[int, State] = {
    StateCode.PROCESSING: "ready",
    StateCode.SUCCEEDED: "succeeded",
    StateCode.FAILED: "failed",
    StateCode.CANCELLED: "cancelled",
    StateCode.UNPLACEABLE: "failed",
    StateCode.NODE_LOST: "failed",
    StateCode.SKIPPED: "skipped",
    StateCode.WAITING: "waiting",
}
_REASONS: dict[int, Reason] = {
    StateCode.UNPLACEABLE: "unplaceable",
    StateCode.NODE_LOST: "node-lost",
}


class TaskRecord(Struct, frozen=True):
    """What the table says of one task."""

    chunk: int
    offset: int
    index: int
    values: list[bytes] | None
    """None if they were lost. For a function call, only the function's name."""
    code: int
    attempts: int
    last: Result | None
    """Its last recorded attempt, which may be from before a retry."""
    spec: JobSpec
    name: str | None
    spec_id: int = 0

    @property
    def result(self) -> Result | None:
        """The attempt that gave it its present state."""
        return self.last if self.last is not None and self.last.code == self.code else None

    @property
    def reason(self) -> Reason | None:
        return self.result.outcome.reason if self.result else _REASONS.get(self.code)


class ChunkInputs(NamedTuple):
    chunk: Chunk
    indexes: list[int]
    """Its tasks' indexes, by offset."""


def current_offsets(state: ChunkState) -> Sequence[int]:
    """Those of the tasks that are not withdrawn."""
    offsets = range(len(state.codes))
    return [at for at in offsets if not state.is_withdrawn(at)] if state.outdated else offsets


def read_job(table: Table, job: int) -> "JobReader | None":
    stored = table.get(home_of(job, 0, table.partitions), keys.record(job))
    return None if stored is None else JobReader(table, msgpack.decode(stored, type=Job))


class Forgotten(InputError):
    """Part of a job has gone since its record was read."""

    def __init__(self, job: int) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        return f"job {self.job} has been forgotten"


class JobReader:
    def __init__(self, table: Table, job: Job) -> None:
        self._table = table
        self.job = job
        self.id = job.id
        self._appended: dict[int, ChunkCounts] = {}
        """In an open job: each chunk's counts, as of the summary's version `_stamp`."""
        self._stamp = 0
        self._has_sought_uncounted = False
        self._inputs_ahead: dict[int, bytes] = {}

    # Each cache is made at its first use, as `status` has a reader for every job.
    @cached_property
    def inputs(self) -> Callable[[int], ChunkInputs]:
        return lru_cache(maxsize=32)(self._inputs)

    @cached_property
    def spec(self) -> Callable[[int], JobSpec]:
        return cache(self._spec)

    @cached_property
    def layout(self) -> Callable[[], Layout]:
        return cache(self._layout)

    def related(self, job: int) -> "JobReader | None":
        """Any job of the same table, as it is now."""
        return read_job(self._table, job)

    def chunks(self) -> Sequence[int]:
        """Chunk numbers, ascending. An open job's chunks arrive in any order, so may have gaps."""
        if self.job.open_in_epoch is None:
            return range(self.job.chunks)
        for counts in self.changed_counts(self._stamp):
            self._stamp = counts.stamp
            self._appended[counts.chunk] = counts
        if self.job.run and not self._has_sought_uncounted:
            self._has_sought_uncounted = True
            self._appended |= {one: self.state(one).chunk_counts(one) for one in self._uncounted()}
        return sorted(self._appended)

    def _uncounted(self) -> set[int]:
        """The chunks of a durable job whose first counts had not reached its home at the stop."""
        from matrix.cluster.recovery.snapshot import MissingPartition, Snapshot

        table, active = self._table, set[int]()
        for partition in range(table.partitions) if isinstance(table, Snapshot) else ():
            with suppress(MissingPartition):
                found = table.scan(partition, keys.active_chunk(self.id))
                active.update(keys.chunk_in(key) for key, _ in found)
        return active - self._appended.keys()

    def appended_indexes(self, chunk: int) -> Chunk:
        """Of one of an open job's `chunks`, with no read. It has nothing but the indexes."""
        counts = self._appended[chunk]
        return Chunk([(counts.first, counts.first + counts.size, 1)])

    def first_index(self, chunk: int) -> int:
        """Of one of `chunks`, without reading that."""
        is_open = self.job.open_in_epoch is not None
        return self._appended[chunk].first if is_open else self.layout().starts[chunk]

    def specs(self) -> list[JobSpec]:
        """All the job's specs, starting with its own."""
        found = self._scan(0, keys.spec(self.id, 0)[:-4], b"")
        return [self.job.spec, *(msgpack.decode(stored, type=JobSpec) for _, stored in found)]

    def summary(self) -> Summary:
        return self._load(0, keys.summary(self.id), Summary)

    def all_counts(self) -> list[ChunkCounts]:
        """Like `recount`, it does not trust stale counts."""
        return self.changed_counts() if self.summary().is_finished else self._recounted()

    def failed_chunks(self) -> list[int]:
        """Those with a failed task, in order."""
        return sorted(counts.chunk for counts in self.all_counts() if counts.failed)

    def _recounted(self) -> list[ChunkCounts]:
        final = {
            counts.chunk: counts
            for counts in self.changed_counts()
            if counts.generation == self.job.generation and counts.done == counts.size
        }
        return [final.get(one) or self.state(one).chunk_counts(one) for one in self.chunks()]

    def recount(self) -> Summary:
        """A summary from the chunks' own states, as a stop may have lost their last counts."""
        summary = self.summary()
        if summary.is_finished:
            return summary
        all_counts = self._recounted()
        children = sum(counts.size for counts in all_counts if counts.chunk >= FIRST_CHILD_CHUNK)
        counted = sum(counts.size for counts in all_counts) - children
        expected = max(counted, summary.total - summary.children + summary.withdrawn)
        return Summary(
            expected + children - sum(counts.withdrawn for counts in all_counts),
            summary.version,
            sum(counts.succeeded for counts in all_counts),
            sum(counts.failed for counts in all_counts),
            sum(counts.cancelled for counts in all_counts),
            sum(counts.generation < self.job.generation for counts in all_counts),
            sum(counts.skipped for counts in all_counts),
            sum(counts.waiting for counts in all_counts),
            summary.is_open,
        )

    def changed_counts(self, after: int = 0) -> list[ChunkCounts]:
        """The chunk counts that changed after this version of the summary."""
        found = self._scan(
            0, keys.counts_by_stamp(self.id), keys.counts_by_stamp(self.id, after + 1)
        )
        return [msgpack.decode(stored, type=ChunkCounts) for _, stored in found]

    def state(self, chunk: int) -> ChunkState:
        return self._load(chunk, keys.state(self.id, chunk), ChunkState)

    def states(self, chunks: Iterable[int]) -> Iterator[ChunkState]:
        """A running cluster is asked for many at once."""
        table = self._table
        for some in in_batches(chunks):
            homes = ((home_of(self.id, chunk, table.partitions), chunk) for chunk in some)
            requests = [(home, Get(keys.state(self.id, chunk))) for home, chunk in homes]
            for chunk, stored in zip(some, ask_all(table, requests), strict=True):
                yield _decoded(stored, ChunkState) if stored else self.state(chunk)

    def state_if_stored(self, chunk: int) -> ChunkState | None:
        return self._find(chunk, keys.state(self.id, chunk), ChunkState)

    def parents(self, chunk: int) -> dict[int, list[Parent]]:
        """The parents of the chunk's tasks, by the tasks' offsets."""
        return self._find(chunk, keys.parents(self.id, chunk), dict[int, list[Parent]]) or {}

    def start_orders(self, chunk: int) -> list[int] | None:
        return self._find(chunk, keys.start_orders(self.id, chunk), list[int])

    def _layout(self) -> Layout:
        return self._load(0, keys.layout(self.id), Layout)

    def batches(self, chunk: int, first: int = 0) -> Iterator[list[Result]]:
        start = keys.results(self.id, chunk, first)
        for _, stored in self._scan(chunk, keys.results(self.id, chunk), start):
            yield msgpack.decode(inflated(stored), type=list[Result])

    def attempts(self, chunk: int) -> dict[int, list[Result]]:
        """By offset, oldest first: every result, and the other attempts that printed anything."""
        found = self._scan(chunk, keys.unfinished_attempts(self.id, chunk), b"")
        unfinished = (msgpack.decode(inflated(stored), type=list[Result]) for _, stored in found)
        attempts: dict[int, list[Result]] = {}
        recorded = (one for some in chain(unfinished, self.batches(chunk)) for one in some)
        for attempt in sorted(recorded, key=lambda one: (one.generation, one.outcome.started)):
            attempts.setdefault(attempt.offset, []).append(attempt)
        return attempts

    def tasks(self, chunks: Iterable[int] | None = None) -> Iterator[TaskRecord]:
        """In index order, but for the withdrawn ones."""
        for chunk, state, results in self.read_chunks(chunks):
            yield from self.tasks_at(chunk, state, results, current_offsets(state))

    def tasks_at(
        self, chunk: int, state: ChunkState, results: list[Result], offsets: Iterable[int]
    ) -> Iterator[TaskRecord]:
        last = {result.offset: result for result in results}
        return (self.task(chunk, offset, state, last.get(offset)) for offset in offsets)

    def read_chunks(
        self, chunks: Iterable[int] | None = None
    ) -> Iterator[tuple[int, ChunkState, list[Result]]]:
        """Each with its state, and with at least the results that this counts."""
        for chunk, stored in self._read_ahead(self.chunks() if chunks is None else chunks):
            if stored is None:
                state, batches = self.state(chunk), self.batches(chunk)
            else:
                self._inputs_ahead = {chunk: stored.inputs}
                state = _decoded(stored.state, ChunkState)
                batches = (_decoded(batch, list[Result]) for batch in stored.batches)
            yield chunk, state, list(chain.from_iterable(batches))

    def _read_ahead(self, chunks: Iterable[int]) -> Iterator[tuple[int, StoredChunk | None]]:
        table, known = self._table, self._appended
        if not (known and isinstance(chunks, Sequence) and isinstance(table, RemoteTable)):
            yield from ((chunk, None) for chunk in chunks)
            return
        sizes = [known[chunk].size if chunk in known else CHUNK_TASKS for chunk in chunks]
        for batch in chunk_batches(chunks, sizes):
            found = read_batch(table, self.id, batch) if batch[1:] else {}
            yield from ((chunk, found.get(chunk)) for chunk in batch)

    def all_inputs(self) -> Iterator[tuple[int, Chunk]]:
        """The chunks with their numbers, but for those whose values are lost."""
        has_rows = False
        for chunk in self.chunks():
            inputs = self.inputs(chunk).chunk
            has_rows |= inputs.rows is not None
            # An array stands in for a lost chunk. The first is lost only with the whole job.
            if inputs.rows is not None or not has_rows:
                yield chunk, inputs

    def without_results(self) -> Iterator[TaskRecord]:
        """The tasks that ended with no attempt to show for it, as when they were cancelled."""
        chunks = {t.chunk for t in self.changed_counts() if t.failed or t.cancelled or t.skipped}
        return (task for task in self.tasks(sorted(chunks)) if task.result is None)

    def task(self, chunk: int, offset: int, state: ChunkState, last: Result | None) -> TaskRecord:
        attempts = max(state.attempts.get(offset, 0), last.attempts if last else 0)
        code, limits = state.codes[offset], last.limits if last else None
        if self.job.overrides.version and not (last and last.code == code):
            limits = self.job.overrides.variant(state.spec_id_at(offset)).limits
        return self._task(chunk, offset, code, attempts, last, limits, is_lost=state.is_lost)

    def task_of(self, chunk: int, result: Result) -> TaskRecord:
        ended = result.code, result.attempts, result, result.limits
        return self._task(chunk, result.offset, *ended, is_lost=False)

    def _task(
        self,
        chunk: int,
        offset: int,
        code: int,
        attempts: int,
        last: Result | None,
        overridden: Limits | None,
        *,
        is_lost: bool,
    ) -> TaskRecord:
        inputs, indexes = self.inputs(chunk)
        index, spec = indexes[offset], self.spec(spec_id := inputs.spec_id_at(offset))
        if limits := inputs.limits.get(offset):
            spec = limits.applied_to(spec)
        if overridden:
            spec = overridden.applied_to(spec)
        values = None if is_lost else inputs.values(offset, index)
        name = inputs.names[offset] if inputs.names else None
        if spec.python and values:
            values, name = values[:1], name or os.fsdecode(values[0])
        return TaskRecord(chunk, offset, index, values, code, attempts, last, spec, name, spec_id)

    def _inputs(self, chunk: int) -> ChunkInputs:
        if stored := self._inputs_ahead.get(chunk):
            inputs = _decoded(stored, Chunk)
        else:
            inputs = self._load(chunk, keys.inputs(self.id, chunk), Chunk)
        return ChunkInputs(inputs, inputs.all_indexes())

    def _spec(self, spec_id: int) -> JobSpec:
        return self._load(0, keys.spec(self.id, spec_id), JobSpec) if spec_id else self.job.spec

    def _load(self, chunk: int, key: bytes, type_: type[T]) -> T:
        if (found := self._find(chunk, key, type_)) is None:
            raise Forgotten(self.id)
        return found

    def _find(self, chunk: int, key: bytes, type_: type[T]) -> T | None:
        stored = self._table.get(home_of(self.id, chunk, self._table.partitions), key)
        return None if stored is None else _decoded(stored, type_)

    def _scan(self, chunk: int, prefix: bytes, start: bytes) -> Iterator[tuple[bytes, bytes]]:
        return self._table.scan(home_of(self.id, chunk, self._table.partitions), prefix, start)


def _decoded(stored: bytes, type_: type[T]) -> T:
    return msgpack.decode(inflated(stored), type=type_)
