"""The complete queue: a node holds a finished task until its home has recorded the result."""

import math
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from matrix.model.records import Result, TaskRange
from matrix.model.requests import RecordResults
from matrix.peers import Peers

PACE_S = 0.25
"""A busy node records this often. A commit costs as much as starting several tasks."""
PACED_NODES, PACED_RESULTS, SLOWEST_PACE_S = 8, 100, 1.0
"""A node records less often in a larger cluster, as the counts of all nodes end at one job's home.
It also does when its batches are larger, as it is then short of CPU."""
BATCH_BYTES = 2 << 20
MAX_BYTES = 32 << 20
"""With this much unrecorded, the node starts nothing."""
MAX_IN_FLIGHT = 256
_RESULT_BYTES = 256


class CompleteQueue:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._gathering: dict[tuple[int, int], RecordResults] = {}
        self._in_flight: dict[tuple[int, int], RecordResults] = {}
        self._awaited: dict[tuple[int, int], Callable[[], object]] = {}
        self._bytes = self._gathered = 0
        self._is_urgent = False
        self._sent_at = -math.inf
        self._pacer = peers.clock.timer(lambda: None)

    def __bool__(self) -> bool:
        return bool(self._gathering or self._in_flight)

    def __len__(self) -> int:
        return sum(len(tasks) for _, tasks in self.held())

    @property
    def is_full(self) -> bool:
        return self._bytes >= MAX_BYTES

    def add(self, job: int, chunk: int, result: Result) -> None:
        self._record(job, chunk).results.append(result)
        self._bytes += _size(result)
        self._gathered += 1

    def add_unfinished(self, job: int, chunk: int, attempt: Result) -> None:
        """Have an attempt's output recorded, while its task stays in the run queue."""
        self._record(job, chunk).unfinished.append(attempt)
        self._bytes += _size(attempt)

    def add_without_result(self, job: int, ranges: Iterable[TaskRange], code: int) -> None:
        """End tasks that have no Result, as they were not running."""
        for tasks in ranges:
            self._record(job, tasks.chunk).closed.append((tasks, code))

    def when_recorded(self, job: int, chunk: int, then: Callable[[], object]) -> None:
        """Call `then` once what has just been added for this chunk is recorded."""
        self._awaited[job, chunk] = then
        self.hurry()

    def hurry(self) -> None:
        """Record at once: somebody is waiting, or no more results are coming to share the batch."""
        self._is_urgent = bool(self._gathering)

    def held(self) -> Iterator[tuple[int, TaskRange]]:
        for record in (*self._gathering.values(), *self._in_flight.values()):
            for result in record.results:
                yield (
                    record.job,
                    TaskRange(record.chunk, result.offset, result.offset + 1, result.generation),
                )
            for tasks, _ in record.closed:
                yield record.job, tasks

    def flush(self) -> None:
        if not self._gathering:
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
            if key not in self._in_flight:
                self._send(key)
        self._is_urgent = bool(self._gathering)

    def _send(self, key: tuple[int, int]) -> None:
        record = self._gathering.pop(key)
        size = 0
        unfinished, results = record.unfinished, record.results
        # In this order, so that no task's result is recorded before its earlier attempts.
        for count, result in enumerate(unfinished + results):
            if size >= BATCH_BYTES:
                cut = max(0, count - len(unfinished))
                self._gathering[key] = RecordResults(*key, results[cut:], [], unfinished[count:])
                record = replace(record, results=results[:cut], unfinished=unfinished[:count])
                break
            size += _size(result)
        self._in_flight[key], self._sent_at = record, self._peers.clock.now
        then = None if key in self._gathering else self._awaited.pop(key, None)

        def on_recorded(_: None) -> None:
            del self._in_flight[key]
            self._bytes -= size
            if then is not None:
                then()

        self._peers.call(self._peers.home_of(*key), record, on_recorded)

    def _record(self, job: int, chunk: int) -> RecordResults:
        if (record := self._gathering.get((job, chunk))) is None:
            record = self._gathering[job, chunk] = RecordResults(job, chunk, [])
        return record


def _size(result: Result) -> int:
    size = _RESULT_BYTES + len(result.outcome.value or b"")
    for streams in ((result.outcome.stdout, result.outcome.stderr), *result.more_output):
        size += sum(len(output) for output in streams if isinstance(output, bytes))
    return size
