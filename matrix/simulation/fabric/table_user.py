"""A random user of the hash table, whose history must turn out linearizable."""

import contextlib
import itertools
from collections.abc import Callable

from msgspec import msgpack

from matrix.simulation.fabric.client import Call, Script
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.linearizability import Invocation, is_linearizable
from matrix.simulation.fabric.world import Violation
from zht import table
from zht.errors import Unreachable
from zht.view import partition_of

KEYS = (b"a", b"b")


class TableUser:
    def __init__(self, cluster: SimulatedCluster) -> None:
        self._cluster = cluster
        self._world = cluster.world
        self._histories: dict[bytes, list[Invocation]] = {key: [] for key in KEYS}
        self._values = itertools.count()

    def audit(self) -> Script[None]:
        for key, history in self._histories.items():
            yield from self._operate(table.Lookup(key))
            if not is_linearizable(history):
                raise Violation(f"the history of {key!r} is not linearizable: {history}")

    def use(self, is_done: Callable[[], bool]) -> Script[None]:
        random = self._world.random
        seen: dict[bytes, bytes | None] = dict.fromkeys(KEYS)
        while not is_done():
            key, value = random.choice(KEYS), b"%d." % next(self._values)
            operations: list[table.Operation | table.Watch] = [
                table.Lookup(key),
                table.Lookup(key),
                table.Insert(key, value),
                table.Append(key, value),
                table.Append(key, value),
                table.Remove(key),
                table.CompareSwap(key, seen[key], value),
                table.Watch(key, seen[key]),
            ]
            yield from self._operate(random.choice(operations), seen)
            yield random.choice((0.0, 0.5, 1.5))

    def _operate(
        self,
        operation: table.Operation | table.Watch,
        seen: dict[bytes, bytes | None] | None = None,
    ) -> Script[None]:
        is_read = isinstance(operation, table.Lookup | table.Watch)
        partition = partition_of(operation.key, self._cluster.view.partitions)
        timeout_s = 3.0 if isinstance(operation, table.Watch) else 15.0
        event = Invocation(operation, self._world.now)
        with contextlib.suppress(Unreachable):
            body = yield Call(
                partition, table.TABLE, msgpack.encode([operation]), not is_read, timeout_s
            )
            event.answered, [event.result] = self._world.now, table.results.decode(body)
            if is_read and seen is not None and isinstance(event.result, bytes | None):
                seen[operation.key] = event.result
        self._histories[operation.key].append(event)
