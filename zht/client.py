"""The table's operations, for blocking code."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

from zht import table
from zht.connection import Connection, pending_future, resolve
from zht.errors import Refused, Unreachable
from zht.keys import Key
from zht.pipeline import Pipeline

MAX_PIPELINED = 1 << 16


class Client:
    """Connects to a table through any of its servers' addresses. Threads may share one Client.

    Keys and values are bytes. An operation returns once every copy has synced it, or raises
    Unreachable after `timeout` seconds.
    """

    def __init__(self, addresses: Sequence[str], key: Key, *, timeout: float = 30.0) -> None:
        self._connection = Connection(key, seeds=addresses)
        visitor = self._connection.visitor
        greeted = threading.Event()

        def greet() -> None:
            if visitor.caller.view is None:
                visitor.caller.ask_for_view()
                alarm.set(visitor.effects.timing.resend_s)

        alarm = visitor.effects.agenda.alarm(greet)
        visitor.before_sending = lambda: None if visitor.caller.view is None else greeted.set()
        self._connection.post(greet)
        greeted.wait(timeout)
        if visitor.caller.view is None:
            self.close()
            raise Unreachable(f"no server with this key answered at {', '.join(addresses)}")
        self._pipeline = Pipeline(visitor.caller, visitor.caller.view.partitions, timeout)
        visitor.before_sending = self._pipeline.flush
        self.pipelined = Pipelined(self._connection, self._pipeline)
        """The same operations, returning futures at once. Those on one key keep their order."""

    def insert(self, key: bytes, value: bytes) -> None:
        self.pipelined.insert(key, value).result()

    def lookup(self, key: bytes) -> bytes | None:
        return self.pipelined.lookup(key).result()

    def remove(self, key: bytes) -> bool:
        """Whether the key was there."""
        return self.pipelined.remove(key).result()

    def append(self, key: bytes, value: bytes) -> None:
        """Add to the end of a value. A missing key counts as empty."""
        self.pipelined.append(key, value).result()

    def compare_swap(self, key: bytes, expected: bytes | None, value: bytes | None) -> bool:
        """Set the key if it holds `expected`, and say whether it did. None stands for no key."""
        return self.pipelined.compare_swap(key, expected, value).result()

    def watch(self, key: bytes, seen: bytes | None, timeout: float = 30.0) -> bytes | None:
        """Wait until the key's value is not `seen`, and return it, or raise TimeoutError."""
        _measure(key, seen or b"")
        future: Future[bytes | None] = pending_future()
        watch = table.Watch(key, seen)
        self._connection.post(
            partial(self._pipeline.watch, watch, timeout, partial(resolve, future))
        )
        try:
            return future.result()
        except Unreachable as error:
            raise TimeoutError(f"saw no change to {key!r} in {timeout} s") from error

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Pipelined:
    """Blocks only while MAX_PIPELINED operations are unanswered."""

    def __init__(self, connection: Connection, pipeline: Pipeline) -> None:
        self._connection = connection
        self._pipeline = pipeline
        self._room = threading.Semaphore(MAX_PIPELINED)

    def insert(self, key: bytes, value: bytes) -> Future[None]:
        return self._add(table.Insert(key, value), _measure(key, value))

    def lookup(self, key: bytes) -> Future[bytes | None]:
        return self._add(table.Lookup(key), _measure(key))

    def remove(self, key: bytes) -> Future[bool]:
        return self._add(table.Remove(key), _measure(key))

    def append(self, key: bytes, value: bytes) -> Future[None]:
        return self._add(table.Append(key, value), _measure(key, value))

    def compare_swap(self, key: bytes, expected: bytes | None, value: bytes | None) -> Future[bool]:
        size = _measure(key, *(item for item in (expected, value) if item is not None))
        return self._add(table.CompareSwap(key, expected, value), size)

    def _add(self, operation: table.Operation, size: int) -> Future[Any]:
        future = pending_future()

        def done(answer: object) -> None:
            self._room.release()
            resolve(future, answer)

        self._room.acquire()
        self._connection.post(partial(self._pipeline.add, operation, size, done))
        return future


def _measure(*items: bytes) -> int:
    """Their total size. One bad item must be refused here, before it can spoil a whole batch."""
    for item in items:
        if not isinstance(item, bytes):
            raise TypeError(f"keys and values are bytes, not {type(item).__name__}")
        if len(item) > table.MAX_ITEM_BYTES:
            raise Refused(f"a key or value may have {table.MAX_ITEM_BYTES} bytes, not {len(item)}")
    return sum(map(len, items))
