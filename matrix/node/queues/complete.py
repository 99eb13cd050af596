"""The complete queue: a node holds a finished task until its home has recorded the result.

A chunk has one batch under way at a time: its value files are persisted, and then it is sent. So
results are recorded in the order in which they came, and never before their values are safe.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

from matrix.model.records import ChunkId, Result, TaskRange
from matrix.model.requests import RecordResults
from matrix.model.states import StateCode
from matrix.node.queues.inputs import Inputs
from matrix.node.queues.parents import UnrecordedParents
from matrix.node.queues.result_batch import BATCH_BYTES, ResultBatch
from matrix.node.values import NodeValues
from matrix.peers import Peers

PACE_S = 0.25
"""A busy node records this often. A commit costs as much as starting several tasks."""
PACED_NODES, PACED_RESULTS, SLOWEST_PACE_S = 8, 100, 1.0
"""A node records less often in a larger cluster, as the counts of all nodes end at one job's home.
It also does when its batches are larger, as it is then short of CPU."""
MAX_BYTES = 32 << 20
"""With this much unrecorded, the node starts nothing."""
MAX_FILE_BYTES = 1 << 30
"""Nor does it while more than this waits to be persisted, behind less."""
MAX_IN_FLIGHT = 256
REPEATED_BYTES = 64 << 10


class CompleteQueue:
    def __init__(self, peers: Peers, values: NodeValues) -> None:
        self._peers = peers
        self._values = values
        self.parents = UnrecordedParents(peers)
        self._gathering: dict[ChunkId, ResultBatch] = {}
        self._unhurried: dict[ChunkId, float] = {}
        """The gathering batches that have only dropped calls, oldest first, with when each is due.

        No client waits for them, and the longer they stay, the more of their files can be deleted.
        """
        self._in_flight: dict[ChunkId, ResultBatch] = {}
        self._awaited: dict[ChunkId, Callable[[], object]] = {}
        self._bytes = self._gathered = 0
        self._gathered_file_bytes = self._persisting_bytes = 0
        self._is_urgent = False
        self._sent_at = -math.inf
        self._pacer = peers.clock.timer(lambda: None)

    def __bool__(self) -> bool:
        return bool(self._gathering or self._in_flight)

    def __len__(self) -> int:
        return sum(len(tasks) for _, tasks in self.held())

    @property
    def is_full(self) -> bool:
        return self._bytes >= MAX_BYTES or (
            self._gathered_file_bytes > MAX_FILE_BYTES
            and 0 < self._persisting_bytes < self._gathered_file_bytes
        )

    def add(
        self, job: int, chunk: int, result: Result, inputs: Inputs, *, is_passed_on: bool = False
    ) -> None:
        """A value that `is_passed_on` went to a fused call, whose result is added in this turn."""
        self._gathered += 1
        if result.outcome.value_file:
            self._gathered_file_bytes += result.outcome.value_file.size
        if inputs.dependants:
            self._add_to_graph((job, chunk), result, inputs, is_passed_on=is_passed_on)
        else:
            self._bytes += self._batch((job, chunk)).add(result)

    def add_all(self, job: int, chunk: int, results: list[Result]) -> None:
        """They have no value files, and their chunk has no pipelined calls."""
        self._gathered += len(results)
        self._bytes += self._batch((job, chunk)).add_all(results)

    def _add_to_graph(
        self, key: ChunkId, result: Result, inputs: Inputs, *, is_passed_on: bool
    ) -> None:
        is_dropped = result.offset in inputs.chunk.dropped and result.code == StateCode.SUCCEEDED
        is_costly = result.offset in inputs.dependants and _is_costly_to_repeat(result, inputs)
        batch = self._batch(key, is_awaited=is_costly or not is_dropped)
        self._bytes += batch.add(result)
        if is_passed_on:
            batch.keep_whole()
        elif is_costly:
            self.hurry()
        else:
            self.parents.add(key, inputs, result)
        for offset in self.parents.on_dependant_finished(key, result.offset):
            if file := batch.take_file(offset):
                self._gathered_file_bytes -= file.size
                self._values.discard(key[0], file)

    def add_unfinished(self, job: int, chunk: int, attempt: Result) -> None:
        """Have an attempt's output recorded, while its task stays in the run queue."""
        self._bytes += self._batch((job, chunk)).add_unfinished(attempt)

    def add_without_result(self, job: int, ranges: Iterable[TaskRange], code: int) -> None:
        """End tasks that have no Result, as they were not running."""
        for tasks in ranges:
            self._batch((job, tasks.chunk)).record.closed.append((tasks, code))

    def when_recorded(self, job: int, chunk: int, then: Callable[[], object]) -> None:
        """Call `then` once what has just been added for this chunk is recorded."""
        self._awaited[job, chunk] = then
        self._unhurried.pop((job, chunk), None)
        self.hurry()

    def hurry(self) -> None:
        """Record at once: somebody is waiting, or no more results are coming to share the batch."""
        self._is_urgent = len(self._gathering) > len(self._unhurried)

    def hurry_all(self) -> None:
        """Also the dropped calls."""
        self._unhurried.clear()
        self.hurry()

    def hurry_parents(self, job: int, chunk: int, offsets: Container[int]) -> None:
        """A dependant on another node needs these results, dropped or not."""
        batch = self._gathering.get((job, chunk))
        if batch and any(result.offset in offsets for result in batch.record.results):
            self._unhurried.pop((job, chunk), None)
            self.hurry()

    def held(self) -> Iterator[tuple[int, TaskRange]]:
        for batch in (*self._gathering.values(), *self._in_flight.values()):
            yield from ((batch.record.job, tasks) for tasks in batch.held())

    def flush(self) -> None:
        self.parents.announce()
        if self._unhurried:
            self._hurry_overdue()
        if len(self._gathering) == len(self._unhurried):
            return
        strain = max(1, len(self._peers.capacities) / PACED_NODES, self._gathered / PACED_RESULTS)
        pace_s = min(PACE_S * strain, SLOWEST_PACE_S)
        wait_s = self._sent_at + pace_s - self._peers.clock.now
        if wait_s > 0 and not self._is_urgent and self._bytes < BATCH_BYTES:
            self._pacer.set_within(wait_s + 0.001)
            return
        self._gathered = 0
        for key in list(self._gathering):
            if len(self._in_flight) >= MAX_IN_FLIGHT:
                break
            if key not in self._in_flight and key not in self._unhurried:
                self._send(key)
        self.hurry()

    def _hurry_overdue(self) -> None:
        if self._bytes >= BATCH_BYTES:
            self.hurry_all()
        while self._unhurried:
            key, due = next(iter(self._unhurried.items()))
            if (wait_s := due - self._peers.clock.now) > 0:
                self._pacer.set_within(wait_s + 0.001)
                return
            del self._unhurried[key]
            self.hurry()

    def _send(self, key: ChunkId) -> None:
        batch, rest = self._gathering.pop(key).split()
        if rest is not None:
            self._gathering[key] = rest
        self._in_flight[key], self._sent_at = batch, self._peers.clock.now
        then = None if rest else self._awaited.pop(key, None)
        file_bytes = sum(file.size for file in batch.files.values())
        self._gathered_file_bytes -= file_bytes
        self._persisting_bytes += file_bytes

        def on_persisted(errors: Mapping[str, str]) -> None:
            self._persisting_bytes -= file_bytes
            for file in batch.files.values():
                if file.name in errors:
                    self._values.discard(key[0], file)
            self._peers.call(self._peers.home_of(*key), batch.request(errors), on_recorded)

        def on_recorded(_: None) -> None:
            del self._in_flight[key]
            self._bytes -= batch.size
            self.parents.on_recorded(key, batch.record.results)
            if then is not None:
                then()

        if batch.files:
            self._values.persist(key[0], list(batch.files.values()), on_persisted)
        else:
            on_persisted({})

    def _batch(self, key: ChunkId, *, is_awaited: bool = True) -> ResultBatch:
        if (batch := self._gathering.get(key)) is None:
            batch = self._gathering[key] = ResultBatch(RecordResults(*key, []))
            if not is_awaited:
                self._unhurried[key] = self._peers.clock.now + SLOWEST_PACE_S
        elif is_awaited and self._unhurried:
            self._unhurried.pop(key, None)
        return batch


def _is_costly_to_repeat(result: Result, inputs: Inputs) -> bool:
    """Each pipelined dependant is sent its own copy. From the table, a batch of them shares one."""
    size = 0 if result.outcome.value_file else len(result.outcome.value or b"")
    return size * inputs.dependants[result.offset] > REPEATED_BYTES
