"""The home of chunks: grants their tasks, records results, and sends counts to the job's home."""

from collections.abc import Container, Mapping
from functools import lru_cache, partial

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys, transitions
from matrix.home.adoption import Successes, adopted_in, fetch_successes
from matrix.home.assignment import with_start_orders
from matrix.home.counts import CountSender
from matrix.home.dependencies import DependencyTracker, Resolved, WaitingTasks
from matrix.home.grants import Granter
from matrix.home.pipelining import PipelinedTasks
from matrix.model.compression import deflated
from matrix.model.job import CHUNK_TASKS, Adopted, Chunk, Parent
from matrix.model.peer_messages import ChunkCodes, ParentsFinished
from matrix.model.records import NO_RESULT, ChunkCounts, ChunkId, ChunkState, TaskRange
from matrix.model.requests import (
    Append,
    CancelWaiting,
    MarkOutdated,
    PutChunks,
    RecordResults,
    RecordStart,
    Release,
)
from matrix.model.states import Crashes, StateCode
from matrix.peers import Peers
from zht.errors import Refused
from zht.service import Partition

QUICK_RESULT_S = 0.001
"""The commit of a speculative start waits so long, to take a quick task's result along."""

Held = Mapping[ChunkId, list[TaskRange]]
_decode_release = lru_cache(maxsize=4)(msgpack.Decoder(Release).decode)
"""A Release names every task that was ever cancelled by itself, and is needed for each grant."""


class ChunkHome:
    """Keeps in memory only the tasks that wait, so its size does not grow with finished work."""

    def __init__(self, partition: Partition, peers: Peers, dependencies: DependencyTracker) -> None:
        self._partition = partition
        self._peers = peers
        self._dependencies = dependencies
        self._waiting: dict[ChunkId, WaitingTasks] = {}
        self._pipelines: dict[ChunkId, PipelinedTasks] = {}
        """For those of `_waiting` that have any."""
        self._granter = Granter(partition, peers)
        self._held: Held = {}
        """The tasks that members reported on entering the last view in which `recover` has run."""
        self._count_sender = CountSender(peers, self._on_counts_delivered)
        self._is_lost = False

    def on_gain(self) -> None:
        for job, chunk, state in self._active_chunks():
            self._send_counts(job, state.chunk_counts(chunk))
            if StateCode.WAITING in state.codes:
                release = self._latest_release(job)
                if release.after_state == "open":
                    self._await_parents(release, chunk, state)

    def on_loss(self) -> None:
        self._is_lost = True
        self._count_sender.close()
        for children in self._waiting.values():
            children.abandon()

    def put(self, request: PutChunks) -> None:
        states = {number: _new_state(chunk) for number, chunk in request.chunks.items()}
        for number, chunk in request.chunks.items():
            if self._load(request.job, number) is None:
                self._store_inputs(request.job, number, chunk)
                self._store(request.job, number, states[number])

    def append(self, request: Append) -> None:
        """A task that comes alone has a speculative start: it is granted before the commit.

        If the partition moves just then, the Append is resent to a home that has never seen it. By
        then the task either has a holder, which has reported it, or has left an early result.

        Not so in a durable job. If its script died too, the next run would give the chunk's number
        to another call, and that would get this one's result.
        """
        job, number, state = request.job, request.number, _new_state(request.chunk)
        release = self._latest_release(job)
        if request.run is not None and request.run < release.run:
            raise Refused(f"a later run of the script has taken over job {job}")
        if self._load(job, number) is not None:
            return
        state.result_positions = [NO_RESULT] * len(state.codes)
        if generation := release.cancels.first_generation(release.generation):
            state.generations = dict.fromkeys(range(len(state.codes)), generation)
        inputs = self._store_inputs(job, number, request.chunk)
        ranges = self._apply_release(release, number, state)
        if early := keys.load(self._partition, keys.early_result(job, number), RecordResults):
            self._partition.remove(keys.early_result(job, number))
            self.record_results(early)
        elif (job, number) not in self._held:
            is_speculative = len(state.codes) == 1 and request.run is None
            self._granter.grant(release, ranges, inputs=inputs, is_speculative=is_speculative)
            if is_speculative and ranges:
                self._partition.linger(QUICK_RESULT_S)

    def release(self, release: Release) -> None:
        stored = keys.load(self._partition, keys.release(release.job), Release)
        if stored is not None and stored.revision >= release.revision:
            return
        self._partition.put(keys.release(release.job), msgpack.encode(release))
        ranges: list[TaskRange] = []
        for key, value in list(self._partition.scan(keys.state(release.job))):
            state = msgpack.decode(value, type=ChunkState)
            ranges += self._apply_release(release, keys.chunk_in(key), state)
        self._granter.grant(release, ranges, release.entry)

    def cancel_waiting(self, request: CancelWaiting) -> int | None:
        state = self._load(request.job, request.chunk)
        if state is None or request.offset >= len(state.codes):
            return None
        is_held = request.offset in self._held_ahead(request.job, request.chunk)
        if is_held and state.codes[request.offset] == StateCode.WAITING:
            return StateCode.PROCESSING
        if transitions.cancel_one(state, request.offset):
            self._save(request.job, request.chunk, state)
        return state.codes[request.offset]

    def mark_outdated(self, request: MarkOutdated) -> None:
        if state := self._load(request.job, request.chunk):
            added = (offset for offset in request.add if offset < len(state.codes))
            state.outdated = state.outdated.union(added).difference(request.remove)
            self._partition.put(keys.active_chunk(request.job, request.chunk), b"")
            self._save(request.job, request.chunk, state)

    def on_parents_finished(self, node: str, finished: ParentsFinished) -> None:
        key = finished.job, finished.chunk
        if (pipeline := self._pipelines.get(key)) and (state := self._load(*key)):
            pipeline.on_finished(node, finished.files, state)

    def _held_ahead(self, job: int, chunk: int) -> Container[int]:
        pipeline = self._pipelines.get((job, chunk))
        return pipeline.held if pipeline else ()

    def _apply_release(self, release: Release, chunk: int, state: ChunkState) -> list[TaskRange]:
        """Bring one chunk up to date with a Release. Returns the tasks that now need a holder."""
        job, before = release.job, (state.generation, bytes(state.codes))
        if state.generation < release.generation:
            transitions.begin_generation(state, chunk, release.generation, release.retry_scope)
            self._partition.put(keys.active_chunk(job, chunk), b"")
        elif StateCode.WAITING not in state.codes:
            return []
        pipeline = self._pipelines.get((job, chunk))
        under_way = pipeline.under_way(state) if pipeline else ()
        transitions.cancel_waiting(state, chunk, release.cancels, under_way)
        ranges = []
        if release.after_state == "failed":
            transitions.skip_all(state)
        elif release.after_state == "open" and (state.has_parents or release.adopted):
            free = self._await_parents(release, chunk, state)
            ranges = transitions.make_ready(state, chunk, free)
        elif release.after_state == "open":
            ranges = transitions.make_all_ready(state, chunk)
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

    def _await_parents(self, release: Release, chunk: int, state: ChunkState) -> list[int]:
        """Watch the parents, once in each generation. Returns the waiting tasks with no parent.

        An adopted task's own parents have succeeded, so it waits only for the task that it adopted.
        """
        job, adopted = release.job, adopted_in(release, chunk)
        earlier_pipeline = self._pipelines.get((job, chunk))
        if earlier := self._waiting.get((job, chunk)):
            if earlier.generation == state.generation:
                return []
            self._stop_waiting(job, chunk)
        edges = keys.load(self._partition, keys.parents(job, chunk), dict[int, list[Parent]]) or {}
        edges |= {at: [Parent(one.chunk, one.offset, one.job)] for at, one in adopted.items()}
        offsets = transitions.waiting(state)
        if parents := {offset: edges[offset] for offset in offsets if edges.get(offset)}:
            on_resolved = partial(self._on_parents_ended, job, chunk, adopted)
            pipelined, fused = self._pipelined(job, chunk) if state.is_appended else ({}, {})
            parents |= {at: list(dict.fromkeys(parents[at])) for at in pipelined if at in parents}
            children = WaitingTasks((job, chunk), state.generation, parents, pipelined, on_resolved)
            self._waiting[job, chunk] = children
            if children.pipelined:
                pipeline = PipelinedTasks(self._peers, children, fused)
                self._pipelines[job, chunk] = pipeline
                if earlier_pipeline:
                    pipeline.follow(earlier_pipeline, state)
                elif self._granter.is_open:
                    pipeline.on_reconciled(())
            self._dependencies.add(children, parents)
        return [offset for offset in offsets if offset not in parents]

    def _pipelined(self, job: int, chunk: int) -> tuple[dict[int, list[int]], dict[int, int]]:
        """The chunk's `pipelined` and `fused`."""
        inputs = keys.load(self._partition, keys.inputs(job, chunk), Chunk)
        return (inputs.pipelined, inputs.fused) if inputs else ({}, {})

    def _on_parents_ended(
        self, job: int, chunk: int, adopted: dict[int, Adopted], resolved: Resolved
    ) -> None:
        ended = {at: adopted[at] for some in resolved for at in some if at in adopted}
        others = Resolved(*([at for at in some if at not in ended] for some in resolved))
        if any(others):
            self._resolve(job, chunk, others)
        fetch_successes(self._peers, ended, partial(self._on_adopted_ended, job, chunk))

    def _on_adopted_ended(self, job: int, chunk: int, successes: Successes) -> None:
        """If the partition has moved, its new home finds the tasks waiting, and asks again."""
        if self._is_lost or (state := self._load(job, chunk)) is None:
            return
        results = [
            replace(result, offset=at, generation=state.generations.get(at, 0))
            for at, result in successes.items()
            if result and state.codes[at] == StateCode.WAITING
        ]
        transitions.make_ready(state, chunk, [result.offset for result in results])
        self._store(job, chunk, state)
        self.record_results(RecordResults(job, chunk, results))
        self._resolve(job, chunk, Resolved([at for at in successes if not successes[at]], [], []))

    def _resolve(self, job: int, chunk: int, resolved: Resolved) -> None:
        state = self._load(job, chunk)
        ended = (*resolved.ready, *resolved.skipped)
        if state is not None and any(state.codes[at] == StateCode.WAITING for at in ended):
            transitions.skip(state, resolved.skipped)
            self._make_ready(job, chunk, state, resolved.ready)
        if state is not None and (pipeline := self._pipelines.get((job, chunk))):
            pipeline.advance(resolved.closer, state)
        if state is None or StateCode.WAITING not in state.codes:
            self._stop_waiting(job, chunk)

    def _make_ready(self, job: int, chunk: int, state: ChunkState, offsets: list[int]) -> None:
        waiting, held = self._waiting.get((job, chunk)), self._held_ahead(job, chunk)
        input_files = waiting.input_files if waiting else {}
        transitions.make_ready(state, chunk, [at for at in offsets if at in held])
        near = transitions.make_ready(state, chunk, [at for at in offsets if at in input_files])
        others = transitions.make_ready(state, chunk, offsets)
        self._save(job, chunk, state)
        if pipeline := self._pipelines.get((job, chunk)):
            near, others = pipeline.with_crashes(near), pipeline.with_crashes(others)
        release = self._latest_release(job)
        self._granter.grant(release, self._with_start_orders(job, chunk, state, others))
        self._granter.grant_near(release, near, input_files)

    def _stop_waiting(self, job: int, chunk: int) -> None:
        self._pipelines.pop((job, chunk), None)
        if children := self._waiting.pop((job, chunk), None):
            children.abandon()

    def _latest_release(self, job: int) -> Release:
        stored = self._partition.get(keys.release(job))
        return _decode_release(stored) if stored else Release(job)

    def _store_inputs(self, job: int, number: int, chunk: Chunk) -> Chunk:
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

    def recover(self, held: Held) -> None:
        """Given what every member held on entering this view, grant the tasks that none held."""
        if self._granter.is_open:
            return
        self._granter.open()
        view, self._held = self._peers.view, held
        epoch = self._peers.cluster.epoch
        lost = {(epoch, d.member.name, d.member.incarnation) for d in view.departed if d.lost}
        crashes = Crashes.RECOVERED if lost else Crashes.NONE
        ranges: dict[int, list[TaskRange]] = {}
        for job, chunk, state in self._active_chunks():
            before = dict(state.started_on), bytes(state.codes)
            if pipeline := self._pipelines.get((job, chunk)):
                pipeline.on_reconciled(held.get((job, chunk), ()))
                cancels = self._latest_release(job).cancels
                transitions.cancel_waiting(state, chunk, cancels, pipeline.under_way(state))
            found = transitions.recover(
                state, chunk, held.get((job, chunk), ()), lost.__contains__, crashes
            )
            if pipeline:
                pipeline.on_recovered([*found, *held.get((job, chunk), ())])
            if (state.started_on, bytes(state.codes)) != before:
                self._save(job, chunk, state)
            if found:
                ranges.setdefault(job, []).extend(self._with_start_orders(job, chunk, state, found))
        for job, found in ranges.items():
            self._granter.grant(self._latest_release(job), found)

    def record_start(self, request: RecordStart) -> None:
        tasks = request.task_range
        if state := self._load(request.job, tasks.chunk):
            for offset in range(tasks.start, min(tasks.stop, len(state.codes))):
                if state.codes[offset] == StateCode.PROCESSING:
                    state.started_on[offset] = request.started_on
            self._store(request.job, tasks.chunk, state)

    def record_results(self, request: RecordResults) -> None:
        state = self._load(request.job, request.chunk)
        if state is None:
            if request.is_of_first_task:
                key = keys.early_result(request.job, request.chunk)
                self._partition.put(key, msgpack.encode(request))
            return
        if attempts := request.unfinished:
            # Named by its first attempt, so that a repeated request stores nothing new.
            name = msgpack.encode((attempts[0].offset, attempts[0].outcome.started))
            key = keys.unfinished_attempts(request.job, request.chunk, name)
            self._partition.put(key, deflated(msgpack.encode(attempts), len(attempts)))
        before, pipeline = bytes(state.codes), self._pipelines.get((request.job, request.chunk))
        pipelined = pipeline.parents if pipeline else {}
        kept = []
        for result in request.results:
            offset = result.offset
            if offset in pipelined and result.generation == state.generations.get(offset, 0):
                transitions.admit_pipelined(state, offset, pipelined[offset])
            if transitions.finish(state, offset, result.generation, result.code, result.attempts):
                kept.append(result)
                if file := result.outcome.value_file:
                    state.value_files[offset] = file
                if caveats := result.outcome.caveats:
                    state.with_killed += bool(caveats.killed)
                    state.with_unmet += bool(caveats.unmet)
                if result.times_shed:
                    state.with_shed += 1
        for tasks, code in request.closed:
            for offset in range(tasks.start, tasks.stop):
                if offset in pipelined and tasks.generation == state.generations.get(offset, 0):
                    transitions.admit_pipelined(state, offset, ())
                transitions.finish(state, offset, tasks.generation, code, tasks.attempts)
        if state.result_positions is not None:
            for position, result in enumerate(kept, state.batches * CHUNK_TASKS):
                state.result_positions[result.offset] = position
        if kept:
            key = keys.results(request.job, request.chunk, state.batches)
            self._partition.put(key, deflated(msgpack.encode(kept), len(kept)))
            state.batches += 1
        if state.codes != before:
            self._save(request.job, request.chunk, state)

    def _save(self, job: int, chunk: int, state: ChunkState) -> None:
        """Store a new version, and notify long polls, watchers and the job's home."""
        state.version += 1
        self._store(job, chunk, state)
        self._partition.wake(keys.state(job, chunk))
        self.publish(job, chunk, state)
        # The job's home assumes that a first release leaves every task PROCESSING (code 0).
        is_unexpected = state.generation > 0 or any(state.codes) or state.is_appended
        if not state.is_inert and (is_unexpected or state.version > 1):
            # Counts are delayed in a large cluster, to limit the load on the job's home, and for an
            # open job, whose client does not wait for them.
            is_paced = self._peers.is_large or state.is_appended
            self._send_counts(job, state.chunk_counts(chunk), is_paced=is_paced)

    def publish(self, job: int, chunk: int, state: ChunkState | None = None) -> None:
        """Once our writes are replicated, send the chunk's codes to the nodes that watch it."""
        if self._dependencies.is_watched(job, chunk):
            state = state or self._load(job, chunk)
            codes = ChunkCodes(job, chunk, 0, None)
            if state:
                files = dict(state.value_files)
                codes = ChunkCodes(job, chunk, state.generation, bytes(state.codes), files)
            self._partition.after_commit(partial(self._dependencies.publish, codes))

    def _send_counts(self, job: int, counts: ChunkCounts, *, is_paced: bool = False) -> None:
        self._partition.after_commit(
            partial(self._count_sender.send, job, counts, is_paced=is_paced)
        )

    def _on_counts_delivered(self, job: int, counts: ChunkCounts) -> None:
        state = self._load(job, counts.chunk)
        if state and state.version == counts.version and state.is_finished:
            self._partition.remove(keys.active_chunk(job, counts.chunk))

    def _active_chunks(self) -> list[tuple[int, int, ChunkState]]:
        found = [
            (keys.job_in(k) or 0, keys.chunk_in(k))
            for k, _ in self._partition.scan(keys.ACTIVE_CHUNKS)
        ]
        return [(job, chunk, state) for job, chunk in found if (state := self._load(job, chunk))]

    def _load(self, job: int, chunk: int) -> ChunkState | None:
        return keys.load(self._partition, keys.state(job, chunk), ChunkState)

    def _store(self, job: int, chunk: int, state: ChunkState) -> None:
        self._partition.put(keys.state(job, chunk), msgpack.encode(state))


def _new_state(chunk: Chunk) -> ChunkState:
    spans = chunk.indexes
    is_valid = spans and all(step > 0 and start < stop for start, stop, step in spans)
    size = sum(len(range(*span)[: CHUNK_TASKS + 1]) for span in spans) if is_valid else 0
    columns = chunk.rows, chunk.start_orders, chunk.spec_ids
    lengths = {len(column) for column in columns if column is not None}
    if chunk.estimates and len(chunk.estimates) > 1:
        lengths.add(len(chunk.estimates))
    edges = ((parent, at) for at, parents in chunk.pipelined.items() for parent in parents)
    is_ordered = all(0 <= parent < at < size for parent, at in edges)
    is_ordered &= all(parent in chunk.pipelined.get(at, ()) for parent, at in chunk.fused.items())
    if not (0 < size <= CHUNK_TASKS and is_ordered and all(chunk.pipelined.values())) or lengths - {
        size
    }:
        raise Refused("malformed chunk")
    return ChunkState(
        bytearray(size),
        first=spans[0][0],
        spec_id=chunk.spec_id,
        has_parents=bool(chunk.parents),
        has_start_order=bool(chunk.start_orders),
        spec_ids=chunk.spec_ids,
    )
