"""A client's table operations, as a state machine: batched per partition, and kept in order."""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

from msgspec import msgpack

from zht import table
from zht.errors import Refused, Unreachable
from zht.net.calls import Answer, Caller
from zht.net.wire import MALFORMED
from zht.view import partition_of

BATCH_OPERATIONS = 4096

Done = Callable[[bytes | bool | Refused | Unreachable | None], None]
_Entry = tuple[table.Operation, int, Done]
"""An operation, its size and its callback. A plain tuple, as there is one for each operation."""


class Pipeline:
    """Each partition has one request in flight; operations gather behind it."""

    def __init__(self, caller: Caller, partitions: int, timeout_s: float) -> None:
        self._caller = caller
        self._partitions = partitions
        self._timeout_s = timeout_s
        self._queues: defaultdict[int, deque[_Entry]] = defaultdict(deque)
        self._busy: set[int] = set()
        self._touched: dict[int, None] = {}
        """An ordered set of the partitions that the next `flush` must look at."""

    def add(self, operation: table.Operation, size: int, done: Done) -> None:
        partition = partition_of(operation.key, self._partitions)
        self._queues[partition].append((operation, size, done))
        self._touched[partition] = None

    def watch(self, watch: table.Watch, timeout_s: float, done: Done) -> None:
        def on_answer(answer: Answer) -> None:
            results = _decode(answer)
            _finish(done, results[0] if isinstance(results, list) else results)

        partition = partition_of(watch.key, self._partitions)
        body = msgpack.encode([watch])
        self._caller.call(partition, table.TABLE, body, on_answer, timeout_s=timeout_s)

    def flush(self) -> None:
        touched, self._touched = self._touched, {}
        for partition in touched:
            queue = self._queues[partition]
            if partition in self._busy or not queue:
                continue
            batch: list[_Entry] = []
            size = 0
            while queue and len(batch) < BATCH_OPERATIONS and size < table.MAX_ITEM_BYTES // 2:
                batch.append(queue.popleft())
                size += batch[-1][1]
            operations = [operation for operation, _, _ in batch]
            self._busy.add(partition)
            self._caller.call(
                partition,
                table.TABLE,
                msgpack.encode(operations),
                partial(self._on_answer, partition, batch),
                timeout_s=self._timeout_s,
                once=not all(isinstance(operation, table.Lookup) for operation in operations),
            )

    def _on_answer(self, partition: int, batch: list[_Entry], answer: Answer) -> None:
        self._busy.discard(partition)
        self._touched[partition] = None
        queue = self._queues[partition]
        results = _decode(answer)
        if isinstance(results, list):
            queue.extendleft(reversed(batch[len(results) :]))
            for (_, _, done), result in zip(batch, results, strict=False):
                _finish(done, result)
            return
        # The batch may yet take effect, and what was queued behind it must not overtake it.
        if isinstance(results, Unreachable):
            batch += queue
            queue.clear()
        for _, _, done in batch:
            done(results)


def _decode(answer: Answer) -> list[table.Result] | Refused | Unreachable:
    if not isinstance(answer, bytes):
        return answer
    try:
        results = table.results.decode(answer)
    except MALFORMED:
        results = []
    return results or Unreachable("the server's answer was malformed")


def _finish(done: Done, result: table.Result | Refused | Unreachable) -> None:
    done(Refused(result.reason) if isinstance(result, table.Refusal) else result)
