"""Decides what a new epoch takes over from the last, also when partitions are missing."""

from collections.abc import Callable
from contextlib import suppress
from itertools import starmap
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from matrix.cluster.recovery.snapshot import MissingPartition, Snapshot
from matrix.daemon.epoch import Epoch
from matrix.home import keys
from matrix.model.errors import ClusterError
from matrix.model.job import IDENTITY_BYTES, Chunk
from matrix.model.records import ChunkCounts, ChunkState, Job, Layout, Summary
from matrix.model.requests import CATALOGUE, home_of
from matrix.model.states import StateCode
from novht import StoreError

Items = dict[bytes, bytes]


class Inheritance(NamedTuple):
    """What a starter must know of the table that its epoch begins with."""

    last_job: int
    unfinished: list[int]


def is_carried(key: bytes, record_of: Callable[[int], Job | None]) -> bool:
    """Whether a new epoch has any use for a key.

    It has none for a job with no record, which was never committed or has been forgotten. Nor has
    it for blobs, unless their job is durable: they served futures, which ended with their cluster.
    """
    if (job := keys.job_in(key)) is None:
        return True
    record = record_of(job)
    return record is not None and (record.run is not None or not key.startswith(keys.blob(job)))


def durable_among(last: Epoch, jobs: set[int]) -> set[int]:
    """A job whose record cannot be read counts as durable, since its store may yet be put back."""
    durable = set(jobs)
    with suppress(ClusterError, StoreError, OSError), Snapshot(last) as snapshot:
        for job in jobs:
            with suppress(MissingPartition):
                stored = snapshot.get(home_of(job, 0, snapshot.partitions), keys.record(job))
                if stored is None or msgpack.decode(stored, type=Job).run is None:
                    durable.remove(job)
    return durable


class _Span(NamedTuple):
    """The tasks of a chunk."""

    first_index: int
    size: int


class Carryover:
    """The constructor reads every byte, so that damage shows before anything is decided."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._missing: set[int] = set()
        self._jobs: dict[int, Job] = {}
        self._spans: dict[int, dict[int, _Span]] = {}
        """By job and chunk."""
        self._referenced: set[int] = set()
        """Jobs that some surviving key refers to."""
        self.last_job = 0
        self.unfinished: list[int] = []
        for partition in range(snapshot.partitions):
            try:
                self._index(dict(snapshot.scan(partition, b"")))
            except MissingPartition:
                self._missing.add(partition)
        self.unfinished.sort()

    def _index(self, items: Items) -> None:
        for key, value in items.items():
            job = keys.job_in(key)
            if key == keys.LAST_ID:
                self.last_job = max(self.last_job, msgpack.decode(value))
            if job is None:
                continue
            self.last_job = max(self.last_job, job)
            if key == keys.record(job):
                self._jobs[job] = msgpack.decode(value, type=Job)
            elif key == keys.active_job(job):
                self.unfinished.append(job)
            else:
                self._referenced.add(job)
            if key == keys.layout(job):
                layout = msgpack.decode(value, type=Layout)
                spans = zip(layout.starts, layout.sizes, strict=True)
                self._spans[job] = dict(enumerate(starmap(_Span, spans)))
            elif key.startswith(keys.counts_by_stamp(job)) and job in self._spans:
                # An open job has an empty layout, which sorts before its chunks' counts.
                counts = msgpack.decode(value, type=ChunkCounts)
                self._spans[job].setdefault(counts.chunk, _Span(counts.first, counts.size))

    def refuse_loss(self) -> None:
        if not self._missing:
            return
        gone = sorted(job for job in self._referenced if self._home(job) in self._missing)
        damaged = sorted(job.id for job in self._jobs.values() if self._lost_chunks(job))
        if not (gone or damaged or CATALOGUE in self._missing):
            return  # The catalogue names every job, so the missing partitions were empty.
        lines = [
            f"every copy of {len(self._missing)} partitions is gone:",
            *(f"  {problem}" for problem in self._snapshot.problems.values()),
        ]
        if CATALOGUE in self._missing:
            lines.append(
                "The list of jobs is lost, so more jobs may be missing than are named here."
            )
        if gone:
            lines.append(f"Jobs that are lost whole: {_listed(gone)}.")
        if damaged:
            lines.append(f"Jobs that have lost some of their tasks: {_listed(damaged)}.")
        lines.append(
            "Put those stores back, or go on with what is left: `matrix up --accept-loss`. Lost "
            "tasks then count as failed, and `matrix run --resume`, or a durable job's script, "
            "runs them again."
        )
        raise ClusterError("\n".join(lines))

    def items(self, partition: int) -> Items:
        """What the new epoch starts with in this partition."""
        if partition in self._missing:
            items = self._placeholders(partition)
        else:
            items = {
                key: value
                for key, value in self._snapshot.scan(partition, b"")
                if is_carried(key, self._jobs.get)
            }
            if self._missing:
                self._stop_expecting(items)
        if partition == CATALOGUE:
            items[keys.LAST_ID] = msgpack.encode(self.last_job)
            for job in self._jobs.values():
                items[keys.name(job.id)] = name = msgpack.encode(job.spec.name)
                if job.run is not None:
                    items[keys.durable(job.id)] = name
        return items

    def _stop_expecting(self, items: Items) -> None:
        """An open job would wait for ever for a chunk that was lost before it sent any counts."""
        for job in self._jobs.values():
            if job.open_in_epoch is not None and keys.active_job(job.id) in items:
                summary = msgpack.decode(items[keys.summary(job.id)], type=Summary)
                # The next epoch closes the job, and sees if it has finished, only if it is open.
                summary = replace(summary, total=0, is_open=True).expecting(summary.counted)
                items[keys.summary(job.id)] = msgpack.encode(summary)

    def _placeholders(self, partition: int) -> Items:
        """Records that stand in for a lost partition's chunks, with every task NODE_LOST."""
        items: Items = {}
        for job in self._jobs.values():
            lost = [c for c in self._lost_chunks(job) if self._home(job.id, c) == partition]
            home = self._home(job.id)
            for chunk in lost:
                counted = self._snapshot.get(home, keys.chunk_counts(job.id, chunk))
                version = msgpack.decode(counted, type=ChunkCounts).version + 1 if counted else 1
                start, size = self._spans[job.id][chunk]
                codes = bytearray([StateCode.NODE_LOST]) * size
                state = ChunkState(codes, job.generation, version, is_lost=True, first=start)
                items[keys.state(job.id, chunk)] = msgpack.encode(state)
                items[keys.inputs(job.id, chunk)] = msgpack.encode(
                    Chunk([(start, start + size, 1)])
                )
                items[keys.active_chunk(job.id, chunk)] = b""
                if job.run is not None:
                    # They match no call. So a rerun withdraws the tasks, and leaves their numbers.
                    items[keys.identities(job.id, chunk)] = bytes(size * IDENTITY_BYTES)
        return items

    def _lost_chunks(self, job: Job) -> list[int]:
        return [one for one in self._spans[job.id] if self._home(job.id, one) in self._missing]

    def _home(self, job: int, chunk: int = 0) -> int:
        return home_of(job, chunk, self._snapshot.partitions)


def _listed(jobs: list[int]) -> str:
    return ", ".join(map(str, jobs[:20])) + (f" and {len(jobs) - 20} more" if jobs[20:] else "")
