"""A partition's chunks as they are stored, and who hears when one of them changes."""

from functools import lru_cache, partial

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys
from matrix.home.assignment import with_start_orders
from matrix.home.counts import CountSender
from matrix.home.dependencies import DependencyTracker
from matrix.model.compression import deflated
from matrix.model.job import CHUNK_TASKS, Chunk
from matrix.model.peer_messages import ChunkCodes
from matrix.model.records import ChunkCounts, ChunkState, TaskRange
from matrix.model.requests import Release
from matrix.peers import Peers
from zht.errors import Refused
from zht.service import Partition

_decode_release = lru_cache(maxsize=4)(msgpack.Decoder(Release).decode)
"""A Release names every task that was ever cancelled by itself, and is needed for each grant."""


class ChunkRecords:
    def __init__(self, partition: Partition, peers: Peers, dependencies: DependencyTracker) -> None:
        self._partition = partition
        self._peers = peers
        self._dependencies = dependencies
        self._count_sender = CountSender(peers, self._on_counts_delivered)

    def close(self) -> None:
        self._count_sender.close()

    def load(self, job: int, chunk: int) -> ChunkState | None:
        return keys.load(self._partition, keys.state(job, chunk), ChunkState)

    def store(self, job: int, chunk: int, state: ChunkState) -> None:
        """Unlike `save`, this tells nobody."""
        self._partition.put(keys.state(job, chunk), msgpack.encode(state))

    def active_chunks(self) -> list[tuple[int, int, ChunkState]]:
        found = [
            (keys.job_in(k) or 0, keys.chunk_in(k))
            for k, _ in self._partition.scan(keys.ACTIVE_CHUNKS)
        ]
        return [(job, chunk, state) for job, chunk in found if (state := self.load(job, chunk))]

    def latest_release(self, job: int) -> Release:
        stored = self._partition.get(keys.release(job))
        return _decode_release(stored) if stored else Release(job)

    def store_inputs(self, job: int, number: int, chunk: Chunk) -> Chunk:
        """Returns the part that its tasks' holders need."""
        if chunk.parents:
            self._partition.put(keys.parents(job, number), msgpack.encode(chunk.parents))
        if chunk.start_orders:
            self._partition.put(keys.start_orders(job, number), msgpack.encode(chunk.start_orders))
        if chunk.identities:
            self._partition.put(keys.identities(job, number), chunk.identities)
        chunk = replace(chunk, parents={}, start_orders=None, identities=None)
        stored = deflated(msgpack.encode(chunk), len(chunk.rows or ()))
        self._partition.put(keys.inputs(job, number), stored)
        return chunk

    def with_start_orders(
        self, job: int, chunk: int, state: ChunkState, ranges: list[TaskRange]
    ) -> list[TaskRange]:
        if not (ranges and state.has_start_order):
            return ranges
        return with_start_orders(
            ranges, keys.load(self._partition, keys.start_orders(job, chunk), list[int]) or []
        )

    def pipelined(
        self, job: int, chunk: int, state: ChunkState
    ) -> tuple[dict[int, list[int]], dict[int, int]]:
        """The chunk's `pipelined` and `fused`, which only an open job's can have."""
        key = keys.inputs(job, chunk)
        inputs = keys.load(self._partition, key, Chunk) if state.is_appended else None
        return (inputs.pipelined, inputs.fused) if inputs else ({}, {})

    def save(self, job: int, chunk: int, state: ChunkState) -> None:
        """Store a new version, and notify long polls, watchers and the job's home."""
        state.version += 1
        self.store(job, chunk, state)
        self._partition.wake(keys.state(job, chunk))
        self.publish(job, chunk, state)
        # The job's home assumes that a first release leaves every task PROCESSING (code 0).
        is_unexpected = state.generation > 0 or any(state.codes) or state.is_appended
        if not state.is_inert and (is_unexpected or state.version > 1):
            # Counts are delayed in a large cluster, to limit the load on the job's home, and for an
            # open job, whose client does not wait for them.
            is_paced = self._peers.is_large or state.is_appended
            self.send_counts(job, state.chunk_counts(chunk), is_paced=is_paced)

    def publish(self, job: int, chunk: int, state: ChunkState | None = None) -> None:
        """Once our writes are replicated, send the chunk's codes to the nodes that watch it."""
        if self._dependencies.is_watched(job, chunk):
            state = state or self.load(job, chunk)
            codes = ChunkCodes(job, chunk, 0, None)
            if state:
                files = dict(state.value_files)
                codes = ChunkCodes(job, chunk, state.generation, bytes(state.codes), files)
            self._partition.after_commit(partial(self._dependencies.publish, codes))

    def send_counts(self, job: int, counts: ChunkCounts, *, is_paced: bool = False) -> None:
        self._partition.after_commit(
            partial(self._count_sender.send, job, counts, is_paced=is_paced)
        )

    def _on_counts_delivered(self, job: int, counts: ChunkCounts) -> None:
        state = self.load(job, counts.chunk)
        if state and state.version == counts.version and state.is_finished:
            self._partition.remove(keys.active_chunk(job, counts.chunk))


def new_state(chunk: Chunk) -> ChunkState:
    """Of a chunk that a client has sent, which is refused if it is malformed."""
    size = _size_of(chunk)
    if not (0 < size <= CHUNK_TASKS and _has_whole_columns(chunk, size) and _is_dag(chunk, size)):
        raise Refused("malformed chunk")
    return ChunkState(
        bytearray(size),
        first=chunk.indexes[0][0],
        spec_id=chunk.spec_id,
        has_parents=bool(chunk.parents),
        has_start_order=bool(chunk.start_orders),
        spec_ids=chunk.spec_ids,
    )


def _size_of(chunk: Chunk) -> int:
    """0 if any of its ranges is empty. One that is huge is not counted to its end."""
    if not all(step > 0 and start < stop for start, stop, step in chunk.indexes):
        return 0
    return sum(len(range(*span)[: CHUNK_TASKS + 1]) for span in chunk.indexes)


def _has_whole_columns(chunk: Chunk, size: int) -> bool:
    """One estimate may stand for all."""
    columns = chunk.rows, chunk.start_orders, chunk.spec_ids
    has_estimates = len(chunk.estimates or ()) in (0, 1, size)
    return has_estimates and all(column is None or len(column) == size for column in columns)


def _is_dag(chunk: Chunk, size: int) -> bool:
    """Each pipelined call follows its parents, and a call is fused only to its own dependant."""
    return all(
        parents and all(0 <= parent < at < size for parent in parents)
        for at, parents in chunk.pipelined.items()
    ) and all(parent in chunk.pipelined.get(at, ()) for parent, at in chunk.fused.items())
