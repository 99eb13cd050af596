"""The home of chunks: hands their tasks out, records results, and reports to the job's home."""

from collections.abc import Mapping
from functools import partial

from msgspec import msgpack

from matrix.home import keys, tasks
from matrix.model.parcels import Grant
from matrix.model.records import PENDING, RECOVERED, TRUSTED, ChunkState, Lot, Mark, Tally
from matrix.model.requests import PutChunks, Record, Release, Starting, Tallies
from matrix.peers import Peers
from zht.service import Partition

Held = Mapping[tuple[int, int], list[Lot]]
"""By job and chunk."""


class ChunkHome:
    """Keeps no chunk in memory, so its size does not depend on the number of tasks."""

    def __init__(self, partition: Partition, peers: Peers) -> None:
        self._partition = partition
        self._peers = peers
        self._recovered_in = 0
        self._is_lost = False
        self._untold: dict[int, dict[int, Tally]] = {}
        """By job and chunk: what the job's home has yet to hear."""
        self._telling: set[int] = set()

    def on_gain(self) -> None:
        for job, chunk, state in self._open_chunks():
            self._tell(job, state.tally(chunk))

    def on_loss(self) -> None:
        self._is_lost = True

    def put(self, request: PutChunks) -> None:
        for number, chunk in request.chunks.items():
            if self._load(request.job, number) is None:
                self._partition.put(keys.inputs(request.job, number), msgpack.encode(chunk))
                self._store(request.job, number, ChunkState(bytearray(len(chunk))))

    def release(self, request: Release) -> None:
        lots: list[Lot] = []
        for key, stored in list(self._partition.scan(keys.state(request.job))):
            state, chunk = msgpack.decode(stored, type=ChunkState), keys.chunk_in(key)
            if state.generation < request.generation:
                lots += tasks.release(state, chunk, request.generation)
                self._partition.put(keys.open_chunk(request.job, chunk), b"")
                self._save(request.job, chunk, state)
        # Until this view's recovery has run, it is the one to hand these out.
        if lots and self._recovered_in == self._peers.view.number:
            self._grant({request.job: lots}, request.entry)

    def recover(self, held: Held) -> None:
        """Given what every member held on entering this view, requeue what nobody holds."""
        view = self._peers.view
        if self._recovered_in == view.number:
            return
        self._recovered_in = view.number
        epoch = self._peers.cluster.epoch
        lost = {(epoch, d.member.name, d.member.incarnation) for d in view.departed if d.lost}
        caution = RECOVERED if lost else TRUSTED
        lots: dict[int, list[Lot]] = {}
        for job, chunk, state in self._open_chunks():
            marks: dict[int, Mark] = dict(state.marks)
            found = tasks.recover(
                state, chunk, held.get((job, chunk), ()), lost.__contains__, caution
            )
            if state.marks != marks:
                self._save(job, chunk, state)
            if found:
                lots.setdefault(job, []).extend(found)
        if lots:
            self._grant(lots, None)

    def starting(self, request: Starting) -> None:
        lot = request.lot
        if state := self._load(request.job, lot.chunk):
            for offset in range(lot.start, min(lot.stop, len(state.codes))):
                if state.codes[offset] == PENDING:
                    state.marks[offset] = request.mark
            self._store(request.job, lot.chunk, state)

    def record(self, request: Record) -> None:
        state = self._load(request.job, request.chunk)
        if state is None:
            return
        pending = state.codes.count(PENDING)
        kept = [
            result
            for result in request.results
            if tasks.finish(state, result.offset, result.generation, result.code, result.attempts)
        ]
        for lot, code in request.closed:
            for offset in range(lot.start, lot.stop):
                tasks.finish(state, offset, lot.generation, code, lot.attempts)
        if kept:
            key = keys.results(request.job, request.chunk, state.batches)
            self._partition.put(key, msgpack.encode(kept))
            state.batches += 1
        if state.codes.count(PENDING) < pending:
            self._save(request.job, request.chunk, state)

    def _grant(self, lots: dict[int, list[Lot]], entry: str | None) -> None:
        peers = self._peers
        view = peers.view

        def send() -> None:
            # In a later view, recovery finds that nobody holds them.
            if peers.view is view:
                peers.send(entry if entry in peers.workers else peers.me, Grant(lots))

        self._partition.after_commit(send)

    def _save(self, job: int, chunk: int, state: ChunkState) -> None:
        state.version += 1
        self._store(job, chunk, state)
        tally = state.tally(chunk)
        if state.generation > 0 or (state.generation == 0 and any(state.codes)):
            self._tell(job, tally)

    def _tell(self, job: int, tally: Tally) -> None:
        def on_commit() -> None:
            self._untold.setdefault(job, {})[tally.chunk] = tally
            self._send_tallies(job)

        self._partition.after_commit(on_commit)

    def _send_tallies(self, job: int) -> None:
        if job in self._untold and job not in self._telling:
            self._telling.add(job)
            request = Tallies(job, list(self._untold.pop(job).values()))
            self._peers.call(self._peers.home_of(job), request, partial(self._on_told, request))

    def _on_told(self, request: Tallies, _: None) -> None:
        if self._is_lost:
            return
        self._telling.remove(request.job)
        for tally in request.tallies:
            state = self._load(request.job, tally.chunk)
            if state and state.version == tally.version and PENDING not in state.codes:
                self._partition.remove(keys.open_chunk(request.job, tally.chunk))
        self._send_tallies(request.job)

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
