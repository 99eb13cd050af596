"""At a job's home: what its tasks have submitted, as children or in inner jobs of their own.

When a task fails or is cancelled, so is what it has left unfinished. If the home moves just then,
the children run to their ends, and an inner job is cancelled when this one has finished. When a
task is withdrawn, so are its children that have not succeeded.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec import msgpack

from matrix.home import keys
from matrix.model.job import CHILD_CHUNKS, CHUNK_TASKS, FIRST_CHILD_CHUNK, MAX_CHILDREN
from matrix.model.records import ChunkState, Summary
from matrix.model.requests import (
    AddInnerJob,
    CancelIfOpen,
    Get,
    MarkOutdated,
    ReserveChunks,
    Reserved,
)
from matrix.model.states import UNFINISHED, StateCode
from matrix.peers import Peers
from zht.errors import Refused
from zht.service import Partition

_LAST_CHUNK = (1 << 31) - 1
_NOT_FAILED = (StateCode.SUCCEEDED, *UNFINISHED)


class _Offspring(NamedTuple):
    offset: int
    """The parent's."""
    number: int
    is_job: bool
    """`number` is the id of an inner job, and not the first of a block of chunks."""
    is_cancelled: bool = False

    @property
    def chunks(self) -> range:
        return range(self.number, self.number + CHILD_CHUNKS)


class Families:
    def __init__(
        self, partition: Partition, peers: Peers, cancel: Callable[[int, dict[int, int]], None]
    ) -> None:
        """`cancel` takes a job, and generations by position."""
        self._partition = partition
        self._peers = peers
        self._cancel = cancel
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True

    def reserve(self, request: ReserveChunks) -> Reserved:
        partition, job = self._partition, request.job
        if (summary := keys.load(partition, keys.summary(job), Summary)) is None:
            raise Refused(f"there is no job {job}")
        first = keys.load(partition, keys.next_child_chunk(job), int) or FIRST_CHILD_CHUNK
        if summary.children >= MAX_CHILDREN or first + CHILD_CHUNKS > _LAST_CHUNK:
            raise Refused(f"the tasks of one job may submit at most {MAX_CHILDREN:,} tasks in all")
        partition.put(keys.next_child_chunk(job), msgpack.encode(first + CHILD_CHUNKS))
        earlier = []
        blocks = partition.scan(keys.family_block(job, request.family)) if request.adopts else ()
        for key, parent in list(blocks):
            earlier.append(block := keys.chunk_in(key))
            partition.remove(_key(job, msgpack.decode(parent), block, is_job=False))
        for block in (*earlier, first):
            key = keys.family_block(job, request.family, block)
            partition.put(key, msgpack.encode(request.parent))
            self._add(job, request.parent, block, is_job=False)
        return Reserved(first, earlier)

    def add_inner(self, request: AddInnerJob) -> None:
        if self._partition.get(keys.active_job(request.job)) is not None:
            self._partition.put(keys.inner_job(request.job, request.inner), b"")
            if request.parent is not None:
                self._add(request.job, request.parent, request.inner, is_job=True)

    def on_finished(self, job: int) -> None:
        for key, _ in list(self._partition.scan(keys.inner_job(job))):
            self._partition.remove(key)
            self._cancel_inner(keys.chunk_in(key))

    def on_unsuccessful(self, job: int, chunk: int) -> None:
        """More of this chunk's tasks have failed, or been cancelled or withdrawn."""
        if next(iter(self._partition.scan(keys.offspring(job, chunk))), None):
            self._read_states(job, [chunk], partial(self._on_parents, job, chunk))

    def _on_parents(self, job: int, chunk: int, states: dict[int, ChunkState]) -> None:
        if (state := states.get(chunk)) is None:
            return
        blocks: dict[bytes, _Offspring] = {}
        for key, stored in list(self._partition.scan(keys.offspring(job, chunk))):
            one = msgpack.decode(stored, type=_Offspring)
            if one.offset >= len(state.codes) or state.codes[one.offset] in _NOT_FAILED:
                continue
            if one.is_job:
                self._partition.remove(key)
                self._cancel_inner(one.number)
            elif state.is_withdrawn(one.offset) or not one.is_cancelled:
                blocks[key] = one
        chunks = [chunk for one in blocks.values() for chunk in one.chunks]
        self._read_states(job, chunks, partial(self._on_orphans, job, state, blocks))

    def _on_orphans(
        self,
        job: int,
        parents: ChunkState,
        blocks: dict[bytes, _Offspring],
        states: dict[int, ChunkState],
    ) -> None:
        unfinished: dict[int, int] = {}
        for key, block in blocks.items():
            if self._partition.get(key) is None:
                continue  # Another task has just adopted them.
            self._partition.put(key, msgpack.encode(block._replace(is_cancelled=True)))
            for chunk in filter(states.__contains__, block.chunks):
                unfinished |= _unfinished(chunk, states[chunk])
                if parents.is_withdrawn(block.offset):
                    self._withdraw(job, chunk, states[chunk])
            if parents.is_withdrawn(block.offset):
                self._partition.remove(key)
        if unfinished:
            self._cancel(job, unfinished)

    def _withdraw(self, job: int, chunk: int, state: ChunkState) -> None:
        if offsets := [at for at, code in enumerate(state.codes) if code != StateCode.SUCCEEDED]:
            request = MarkOutdated(job, chunk, offsets, [])
            self._peers.call(self._peers.home_of(job, chunk), request, lambda _: None)

    def _read_states(
        self, job: int, chunks: list[int], then: Callable[[dict[int, ChunkState]], None]
    ) -> None:
        """Calls `then` with those that exist, unless there are no `chunks`."""
        states: dict[int, ChunkState] = {}
        awaited = set(chunks)

        def on_answer(chunk: int, stored: bytes | None) -> None:
            awaited.remove(chunk)
            if stored is not None:
                states[chunk] = msgpack.decode(stored, type=ChunkState)
            if not (awaited or self._is_closed):
                then(states)

        for chunk in chunks:
            home = self._peers.home_of(job, chunk)
            self._peers.call(home, Get(keys.state(job, chunk)), partial(on_answer, chunk))

    def _add(self, job: int, parent: int, number: int, *, is_job: bool) -> None:
        record = _Offspring(parent % CHUNK_TASKS, number, is_job)
        self._partition.put(_key(job, parent, number, is_job=is_job), msgpack.encode(record))

    def _cancel_inner(self, job: int) -> None:
        home, request = self._peers.home_of(job), CancelIfOpen(job)
        self._partition.after_commit(partial(self._peers.call, home, request, lambda _: None))


def _key(job: int, parent: int, number: int, *, is_job: bool) -> bytes:
    return keys.offspring(job, parent // CHUNK_TASKS) + bytes([is_job]) + number.to_bytes(4)


def _unfinished(chunk: int, state: ChunkState) -> dict[int, int]:
    """Generations by position."""
    offsets = (at for at, code in enumerate(state.codes) if code in UNFINISHED)
    return {chunk * CHUNK_TASKS + at: state.generations.get(at, 0) for at in offsets}
