"""The home of chunks: grants their tasks once they are ready, and records their results."""

from collections.abc import Container, Mapping
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys, transitions
from matrix.home.adoption import Successes, adopted_in, fetch_successes
from matrix.home.chunk_records import ChunkRecords, new_state
from matrix.home.dependencies import Dependants, DependencyTracker, Resolved
from matrix.home.grants import Granter
from matrix.home.pipelining import PipelinedTasks
from matrix.model.compression import deflated
from matrix.model.job import CHUNK_TASKS, Adopted, Parent
from matrix.model.peer_messages import ParentsFinished
from matrix.model.records import NO_RESULT, ChunkId, ChunkState, TaskRange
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


class ChunkHome:
    """Keeps in memory only the tasks that wait, so its size does not grow with finished work."""

    def __init__(self, partition: Partition, peers: Peers, dependencies: DependencyTracker) -> None:
        self._partition = partition
        self._peers = peers
        self._dependencies = dependencies
        self._waiting: dict[ChunkId, Dependants] = {}
        self._pipelines: dict[ChunkId, PipelinedTasks] = {}
        """For those of `_waiting` that have any."""
        self._granter = Granter(partition, peers)
        self._held: Held = {}
        """The tasks that members reported on entering the last view in which `recover` has run."""
        self._records = ChunkRecords(partition, peers, dependencies)
        self.publish = self._records.publish
        self._is_lost = False

    def on_gain(self) -> None:
        for job, chunk, state in self._records.active_chunks():
            self._records.send_counts(job, state.chunk_counts(chunk))
            if StateCode.WAITING in state.codes:
                release = self._records.latest_release(job)
                if release.after_state == "open":
                    self._await_parents(release, chunk, state)

    def on_loss(self) -> None:
        self._is_lost = True
        self._records.close()
        for dependants in self._waiting.values():
            dependants.abandon()

    def put(self, request: PutChunks) -> None:
        states = {number: new_state(chunk) for number, chunk in request.chunks.items()}
        for number, chunk in request.chunks.items():
            if self._records.load(request.job, number) is None:
                self._records.store_inputs(request.job, number, chunk)
                self._records.store(request.job, number, states[number])

    def append(self, request: Append) -> None:
        """A task that comes alone has a speculative start: it is granted before the commit.

        If the partition moves just then, the Append is resent to a home that has never seen it. By
        then the task either has a holder, which has reported it, or has left an early result.

        Not so in a durable job. If its script died too, the next run would give the chunk's number
        to another call, and that would get this one's result.
        """
        job, number, state = request.job, request.number, new_state(request.chunk)
        release = self._records.latest_release(job)
        if request.run is not None and request.run < release.run:
            raise Refused(f"a later run of the script has taken over job {job}")
        if self._records.load(job, number) is not None:
            return
        state.result_positions = [NO_RESULT] * len(state.codes)
        if generation := release.cancels.first_generation(release.generation):
            state.generations = dict.fromkeys(range(len(state.codes)), generation)
        inputs = self._records.store_inputs(job, number, request.chunk)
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
        state = self._records.load(request.job, request.chunk)
        if state is None or request.offset >= len(state.codes):
            return None
        is_held = request.offset in self._held_ahead(request.job, request.chunk)
        if is_held and state.codes[request.offset] == StateCode.WAITING:
            return StateCode.PROCESSING
        if transitions.cancel_one(state, request.offset):
            self._records.save(request.job, request.chunk, state)
        return state.codes[request.offset]

    def mark_outdated(self, request: MarkOutdated) -> None:
        if state := self._records.load(request.job, request.chunk):
            added = (offset for offset in request.add if offset < len(state.codes))
            state.outdated = state.outdated.union(added).difference(request.remove)
            self._partition.put(keys.active_chunk(request.job, request.chunk), b"")
            self._records.save(request.job, request.chunk, state)

    def on_parents_finished(self, node: str, finished: ParentsFinished) -> None:
        key = finished.job, finished.chunk
        if (pipeline := self._pipelines.get(key)) and (state := self._records.load(*key)):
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
            self._records.save(job, chunk, state)
        return self._records.with_start_orders(job, chunk, state, ranges)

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
            pipelined, fused = self._records.pipelined(job, chunk, state)
            parents |= {at: list(dict.fromkeys(parents[at])) for at in pipelined if at in parents}
            dependants = Dependants((job, chunk), state.generation, parents, pipelined, on_resolved)
            self._waiting[job, chunk] = dependants
            if dependants.pipelined:
                pipeline = PipelinedTasks(self._peers, dependants, fused)
                self._pipelines[job, chunk] = pipeline
                if earlier_pipeline:
                    pipeline.follow(earlier_pipeline, state)
                elif self._granter.is_open:
                    pipeline.on_reconciled(())
            self._dependencies.add(dependants, parents)
        return [offset for offset in offsets if offset not in parents]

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
        if self._is_lost or (state := self._records.load(job, chunk)) is None:
            return
        results = [
            replace(result, offset=at, generation=state.generations.get(at, 0))
            for at, result in successes.items()
            if result and state.codes[at] == StateCode.WAITING
        ]
        transitions.make_ready(state, chunk, [result.offset for result in results])
        self._records.store(job, chunk, state)
        self.record_results(RecordResults(job, chunk, results))
        self._resolve(job, chunk, Resolved([at for at in successes if not successes[at]], [], []))

    def _resolve(self, job: int, chunk: int, resolved: Resolved) -> None:
        state = self._records.load(job, chunk)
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
        self._records.save(job, chunk, state)
        if pipeline := self._pipelines.get((job, chunk)):
            near, others = pipeline.with_crashes(near), pipeline.with_crashes(others)
        release = self._records.latest_release(job)
        self._granter.grant(release, self._records.with_start_orders(job, chunk, state, others))
        self._granter.grant_near(release, near, input_files)

    def _stop_waiting(self, job: int, chunk: int) -> None:
        self._pipelines.pop((job, chunk), None)
        if dependants := self._waiting.pop((job, chunk), None):
            dependants.abandon()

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
        for job, chunk, state in self._records.active_chunks():
            before = dict(state.started_on), bytes(state.codes)
            if pipeline := self._pipelines.get((job, chunk)):
                pipeline.on_reconciled(held.get((job, chunk), ()))
                cancels = self._records.latest_release(job).cancels
                transitions.cancel_waiting(state, chunk, cancels, pipeline.under_way(state))
            found = transitions.recover(
                state, chunk, held.get((job, chunk), ()), lost.__contains__, crashes
            )
            if pipeline:
                pipeline.on_recovered([*found, *held.get((job, chunk), ())])
            if (state.started_on, bytes(state.codes)) != before:
                self._records.save(job, chunk, state)
            if found:
                found = self._records.with_start_orders(job, chunk, state, found)
                ranges.setdefault(job, []).extend(found)
        for job, found in ranges.items():
            self._granter.grant(self._records.latest_release(job), found)

    def record_start(self, request: RecordStart) -> None:
        tasks = request.task_range
        if state := self._records.load(request.job, tasks.chunk):
            for offset in range(tasks.start, min(tasks.stop, len(state.codes))):
                if state.codes[offset] == StateCode.PROCESSING:
                    state.started_on[offset] = request.started_on
            self._records.store(request.job, tasks.chunk, state)

    def record_results(self, request: RecordResults) -> None:
        state = self._records.load(request.job, request.chunk)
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
            self._records.save(request.job, request.chunk, state)
