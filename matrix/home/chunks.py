"""The home of chunks: hands their tasks out, records results, and reports to the job's home."""

from collections.abc import Mapping
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys, transitions
from matrix.home.assignment import assign, with_start_orders
from matrix.home.counts import CountSender
from matrix.home.dependencies import Graph, Watches
from matrix.model.compression import deflated
from matrix.model.job import CHUNK_TASKS, Chunk, Parent
from matrix.model.peer_messages import ChunkCodes, Grant
from matrix.model.records import ChunkCounts, ChunkState, StartedOn, TaskRange
from matrix.model.requests import (
    Append,
    CancelWaiting,
    PutChunks,
    RecordResults,
    RecordStart,
    Release,
)
from matrix.model.states import Crashes, StateCode
from matrix.peers import Peers
from zht.errors import Refused
from zht.service import Partition

Held = Mapping[tuple[int, int], list[TaskRange]]
"""By job and chunk."""


class ChunkHome:
    """Keeps in memory only what tasks wait for, so its size does not grow with finished work."""

    def __init__(self, partition: Partition, peers: Peers, watches: Watches) -> None:
        self._partition = partition
        self._peers = peers
        self._watches = watches
        self._graphs: dict[tuple[int, int], Graph] = {}
        self._recovered_in = 0
        self._held: Held = {}
        """As members reported on entering that view."""
        self._teller = CountSender(peers, self._on_told)

    def on_gain(self) -> None:
        for job, chunk, state in self._open_chunks():
            self._tell(job, state.chunk_counts(chunk))
            if state.has_parents and self._latest_release(job).gate == "open":
                self._await_parents(job, chunk, state)

    def on_loss(self) -> None:
        self._teller.close()
        for graph in self._graphs.values():
            graph.abandon()

    def put(self, request: PutChunks) -> None:
        states = {number: _new_state(chunk) for number, chunk in request.chunks.items()}
        for number, chunk in request.chunks.items():
            if self._load(request.job, number) is None:
                self._store_inputs(request.job, number, chunk)
                self._store(request.job, number, states[number])

    def append(self, request: Append) -> None:
        """A task that comes alone has a speculative start: it is granted before this is committed.

        If the partition moves just then, the Append is resent to a home that has never seen it.
        The task then either has a holder, which has reported it, or has left a stray result.
        """
        job, number, state = request.job, request.number, _new_state(request.chunk)
        if self._load(job, number) is not None:
            return
        state.places = [-1] * len(state.codes)
        inputs = self._store_inputs(job, number, request.chunk)
        notice = self._latest_release(job)
        ranges = self._apply(notice, number, state)
        if stray := keys.load(self._partition, keys.stray(job, number), RecordResults):
            self._partition.remove(keys.stray(job, number))
            self.record(stray)
        elif (job, number) not in self._held:
            self._hand_out(notice, ranges, inputs=inputs, at_once=len(state.codes) == 1)

    def release(self, notice: Release) -> None:
        stored = keys.load(self._partition, keys.release(notice.job), Release)
        if stored is not None and stored.revision >= notice.revision:
            return
        self._partition.put(keys.release(notice.job), msgpack.encode(notice))
        ranges: list[TaskRange] = []
        for key, state in list(self._partition.scan(keys.state(notice.job))):
            ranges += self._apply(
                notice, keys.chunk_in(key), msgpack.decode(state, type=ChunkState)
            )
        self._hand_out(notice, ranges, notice.entry)

    def dismiss(self, request: CancelWaiting) -> int | None:
        state = self._load(request.job, request.chunk)
        if state is None or request.offset >= len(state.codes):
            return None
        if state.codes[request.offset] == StateCode.WAITING:
            state.codes[request.offset] = StateCode.CANCELLED
            self._save(request.job, request.chunk, state)
        return state.codes[request.offset]

    def _apply(self, notice: Release, chunk: int, state: ChunkState) -> list[TaskRange]:
        """Returns the tasks that now need a holder."""
        job, before = notice.job, (state.generation, bytes(state.codes))
        if state.generation < notice.generation:
            transitions.enter(state, notice.generation)
            self._partition.put(keys.open_chunk(job, chunk), b"")
        elif StateCode.WAITING not in state.codes:
            return []
        transitions.cancel_waiting(state, chunk, notice.cancels)
        ranges = []
        if notice.gate == "failed":
            transitions.skip_all(state)
        elif notice.gate == "open" and state.has_parents:
            ranges = transitions.free(state, chunk, self._await_parents(job, chunk, state), ())
        elif notice.gate == "open":
            ranges = transitions.free_all(state, chunk)
        if (state.generation, bytes(state.codes)) != before:
            self._save(job, chunk, state)
        return self._with_start_orders(job, chunk, state, ranges)

    def _with_start_orders(
        self, job: int, chunk: int, state: ChunkState, ranges: list[TaskRange]
    ) -> list[TaskRange]:
        if not (ranges and state.has_start_order):
            return ranges
        return with_start_orders(
            ranges, keys.load(self._partition, keys.start_orders(job, chunk), list[int]) or []
        )

    def _await_parents(self, job: int, chunk: int, state: ChunkState) -> list[int]:
        """Once in each generation. Returns the waiting tasks that have no parent."""
        if earlier := self._graphs.get((job, chunk)):
            if earlier.generation == state.generation:
                return []
            self._graphs.pop((job, chunk)).abandon()
        edges = keys.load(self._partition, keys.parents(job, chunk), dict[int, list[Parent]]) or {}
        waiting = transitions.waiting(state)
        if parents := {offset: edges[offset] for offset in waiting if edges.get(offset)}:
            on_settled = partial(self._on_settled, job, chunk)
            graph = self._graphs[job, chunk] = Graph(job, state.generation, parents, on_settled)
            self._watches.add(graph, parents)
        return [offset for offset in waiting if offset not in parents]

    def _on_settled(self, job: int, chunk: int, ready: list[int], doomed: list[int]) -> None:
        state = self._load(job, chunk)
        if state is not None and StateCode.WAITING in state.codes:
            ranges = transitions.free(state, chunk, ready, doomed)
            self._save(job, chunk, state)
            self._hand_out(
                self._latest_release(job), self._with_start_orders(job, chunk, state, ranges)
            )
        if state is None or StateCode.WAITING not in state.codes:
            self._graphs.pop((job, chunk)).abandon()

    def _latest_release(self, job: int) -> Release:
        return keys.load(self._partition, keys.release(job), Release) or Release(job)

    def _store_inputs(self, job: int, number: int, chunk: Chunk) -> Chunk:
        if chunk.parents:
            self._partition.put(keys.parents(job, number), msgpack.encode(chunk.parents))
        if chunk.start_orders:
            self._partition.put(keys.start_orders(job, number), msgpack.encode(chunk.start_orders))
        chunk = replace(chunk, parents={}, start_orders=None)
        stored = deflated(msgpack.encode(chunk), len(chunk.rows or ()))
        self._partition.put(keys.inputs(job, number), stored)
        return chunk

    def _hand_out(
        self,
        notice: Release,
        ranges: list[TaskRange],
        entry: str | None = None,
        inputs: Chunk | None = None,
        *,
        at_once: bool = False,
    ) -> None:
        # Until this view's recovery has run, it is the one to hand these out.
        if not ranges or self._recovered_in != self._peers.view.number:
            return
        if notice.assignment is not None:
            for node, hand in assign(self._peers, notice.job, ranges, notice.assignment).items():
                self._grant(Grant({notice.job: hand}), node)
        elif at_once:
            self._peers.send(self._peers.me, Grant({notice.job: ranges}, inputs=inputs))
        else:
            self._grant(Grant({notice.job: ranges}, inputs=inputs), entry)

    def recover(self, held: Held) -> None:
        """Given what every member held on entering this view, requeue what nobody holds."""
        view = self._peers.view
        if self._recovered_in == view.number:
            return
        self._recovered_in, self._held = view.number, held
        epoch = self._peers.cluster.epoch
        lost = {(epoch, d.member.name, d.member.incarnation) for d in view.departed if d.lost}
        crashes = Crashes.RECOVERED if lost else Crashes.NONE
        ranges: dict[int, list[TaskRange]] = {}
        for job, chunk, state in self._open_chunks():
            started_on: dict[int, StartedOn] = dict(state.started_on)
            found = transitions.recover(
                state, chunk, held.get((job, chunk), ()), lost.__contains__, crashes
            )
            if state.started_on != started_on:
                self._save(job, chunk, state)
            if found:
                ranges.setdefault(job, []).extend(self._with_start_orders(job, chunk, state, found))
        for job, found in ranges.items():
            self._hand_out(self._latest_release(job), found)

    def starting(self, request: RecordStart) -> None:
        task_range = request.task_range
        if state := self._load(request.job, task_range.chunk):
            for offset in range(task_range.start, min(task_range.stop, len(state.codes))):
                if state.codes[offset] == StateCode.PENDING:
                    state.started_on[offset] = request.started_on
            self._store(request.job, task_range.chunk, state)

    def record(self, request: RecordResults) -> None:
        state = self._load(request.job, request.chunk)
        if state is None:
            if request.is_of_first_task:
                key = keys.stray(request.job, request.chunk)
                self._partition.put(key, msgpack.encode(request))
            return
        pending = state.codes.count(StateCode.PENDING)
        kept = [
            result
            for result in request.results
            if transitions.finish(
                state, result.offset, result.generation, result.code, result.attempts
            )
        ]
        for task_range, code in request.closed:
            for offset in range(task_range.start, task_range.stop):
                transitions.finish(state, offset, task_range.generation, code, task_range.attempts)
        if state.places is not None:
            for place, result in enumerate(kept, state.batches * CHUNK_TASKS):
                state.places[result.offset] = place
        if kept:
            key = keys.results(request.job, request.chunk, state.batches)
            self._partition.put(key, deflated(msgpack.encode(kept), len(kept)))
            state.batches += 1
        if state.codes.count(StateCode.PENDING) < pending:
            self._save(request.job, request.chunk, state)

    def _grant(self, grant: Grant, entry: str | None = None) -> None:
        peers = self._peers
        view = peers.view

        def send() -> None:
            # In a later view, recovery finds that nobody holds them.
            if peers.view is view:
                peers.send(entry if entry in peers.capacities else peers.me, grant)

        self._partition.after_commit(send)

    def _save(self, job: int, chunk: int, state: ChunkState) -> None:
        state.version += 1
        self._store(job, chunk, state)
        self._partition.wake(keys.state(job, chunk))
        self.publish(job, chunk, state)
        is_news = state.generation > 0 or any(state.codes) or state.places is not None
        if state.generation >= 0 and (is_news or state.version > 1):
            # A large cluster must spare the job's home. A growing job's client reads the chunks.
            is_paced = self._peers.is_large or state.places is not None
            self._tell(job, state.chunk_counts(chunk), is_paced=is_paced)

    def publish(self, job: int, chunk: int, state: ChunkState | None = None) -> None:
        """Tell the nodes whose waiting tasks have a parent in this chunk."""
        if self._watches.is_watched(job, chunk):
            state = state or self._load(job, chunk)
            codes = ChunkCodes(
                job, chunk, state.generation if state else 0, bytes(state.codes) if state else None
            )
            self._partition.after_commit(partial(self._watches.publish, codes))

    def _tell(self, job: int, chunk_counts: ChunkCounts, *, is_paced: bool = False) -> None:
        self._partition.after_commit(
            partial(self._teller.tell, job, chunk_counts, is_paced=is_paced)
        )

    def _on_told(self, job: int, chunk_counts: ChunkCounts) -> None:
        state = self._load(job, chunk_counts.chunk)
        if state and state.version == chunk_counts.version and state.is_finished:
            self._partition.remove(keys.open_chunk(job, chunk_counts.chunk))

    def _open_chunks(self) -> list[tuple[int, int, ChunkState]]:
        found = [
            (keys.job_in(k) or 0, keys.chunk_in(k))
            for k, _ in self._partition.scan(keys.OPEN_CHUNKS)
        ]
        return [(job, chunk, state) for job, chunk in found if (state := self._load(job, chunk))]

    def _load(self, job: int, chunk: int) -> ChunkState | None:
        return keys.load(self._partition, keys.state(job, chunk), ChunkState)

    def _store(self, job: int, chunk: int, state: ChunkState) -> None:
        self._partition.put(keys.state(job, chunk), msgpack.encode(state))


def _new_state(chunk: Chunk) -> ChunkState:
    spans = chunk.indexes
    is_sound = spans and all(step > 0 and start < stop for start, stop, step in spans)
    size = sum(len(range(*span)[: CHUNK_TASKS + 1]) for span in spans) if is_sound else 0
    lengths = {len(column) for column in (chunk.rows, chunk.start_orders) if column is not None}
    if chunk.estimates and len(chunk.estimates) > 1:
        lengths.add(len(chunk.estimates))
    if not 0 < size <= CHUNK_TASKS or lengths - {size}:
        raise Refused("malformed chunk")
    return ChunkState(
        bytearray(size),
        first=spans[0][0],
        spec_id=chunk.spec_id,
        has_parents=bool(chunk.parents),
        has_start_order=bool(chunk.start_orders),
    )
