"""The table's operations, for blocking code."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from zht import table
from zht.client.connection import Connection, ConnectionClosed
from zht.client.futures import AnswerFuture
from zht.client.pipeline import Pipeline
from zht.errors import Refused, Unreachable
from zht.keys import Key
from zht.net.calls import Caller
from zht.net.transport import is_address
from zht.view import View

MAX_PIPELINED = 1 << 16

T = TypeVar("T")


class Client:
    """Connects to a table through any of its servers' addresses. Threads may share one Client.

    Keys and values are bytes. An operation returns once every copy has synced it, or raises
    Unreachable after `timeout` seconds.
    """

    def __init__(self, addresses: str | Sequence[str], key: Key, *, timeout: float = 30.0) -> None:
        seeds = [addresses] if isinstance(addresses, str) else list(addresses)
        if not (seeds and all(map(is_address, seeds))):
            raise ValueError(f"expected addresses such as tcp://127.0.0.1:7000, not {addresses!r}")
        _check_timeout(timeout)
        self._timeout_s = timeout
        self._has_view = threading.Event()
        self._connection = Connection(key, seeds=seeds, before_sending=self._before_sending)
        try:
            self._await_view(seeds)
        except BaseException:
            self.close()
            raise
        self.pipelined = Pipelined(self._connection, self._pipeline)
        """The same operations, returning futures at once. Those on one key keep their order."""

    def _before_sending(self, caller: Caller) -> None:
        """The pipeline is made when the first view arrives, as it must know the partitions."""
        if self._has_view.is_set():
            self._pipeline.flush()
        elif caller.view is not None:
            self._pipeline: Pipeline = Pipeline(caller, caller.view.partitions, self._timeout_s)
            self._has_view.set()

    def _await_view(self, seeds: list[str]) -> None:
        machine = self._connection.machine

        def ask() -> None:
            if machine.caller.view is None:
                machine.caller.ask_for_view()
                timer.set(machine.effects.timing.resend_s)

        timer = machine.effects.clock.timer(ask)
        self._connection.post(ask)
        if not self._has_view.wait(min(self._timeout_s, threading.TIMEOUT_MAX)):
            raise Unreachable(f"no server with this key answered at {', '.join(seeds)}")

    @property
    def view(self) -> View:
        """The table's members and copies, as of the last answer. A new server joins with it."""
        view = self._connection.machine.caller.view
        assert view is not None
        return view

    def insert(self, key: bytes, value: bytes) -> None:
        self._wait(self.pipelined.insert, key, value)

    def lookup(self, key: bytes) -> bytes | None:
        return self._wait(self.pipelined.lookup, key)

    def remove(self, key: bytes) -> bool:
        """Returns whether the key was there."""
        return self._wait(self.pipelined.remove, key)

    def append(self, key: bytes, value: bytes) -> None:
        """Add to the end of a value. A missing key counts as empty."""
        self._wait(self.pipelined.append, key, value)

    def compare_swap(self, key: bytes, expected: bytes | None, value: bytes | None) -> bool:
        """Set the key if its value is `expected`, and return whether it was. None: no such key."""
        return self._wait(self.pipelined.compare_swap, key, expected, value)

    def watch(self, key: bytes, seen: bytes | None, timeout: float = 30.0) -> bytes | None:
        """Wait until the key's value is not `seen`, and return it, or raise TimeoutError."""
        _measure(key, *_present(seen))
        _check_timeout(timeout)
        try:
            return self._wait(self._watch, table.Watch(key, seen), timeout)
        except Unreachable as error:
            if self._connection.is_closed:
                raise
            raise TimeoutError(f"saw no change to {key!r} in {timeout} s") from error

    def _watch(self, watch: table.Watch, timeout: float) -> Future[bytes | None]:
        future: AnswerFuture[bytes | None] = AnswerFuture()
        self._connection.post(partial(self._pipeline.watch, watch, timeout, future.resolve))
        return future

    def _wait(self, start: Callable[..., Future[T]], *arguments: object) -> T:
        if self._connection.is_own_thread:
            raise RuntimeError("a future's callback cannot wait for an answer: use `pipelined`")
        return start(*arguments).result()

    def close(self) -> None:
        """Operations that are still unanswered fail with Unreachable."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _PipelinedFuture(AnswerFuture[Any]):
    """Its own callback for the pipeline, as each further object in flight costs garbage collection.

    `tokens` is the semaphore that its operation took a token from, if it took one.
    """

    __slots__ = ("tokens",)
    tokens: SimpleQueue[None] | None

    def __call__(self, answer: object) -> None:
        if self.tokens is not None:
            self.tokens.put(None)
        self.resolve(answer)


class Pipelined:
    """`Client.pipelined`. A method blocks only while MAX_PIPELINED operations are unanswered."""

    def __init__(self, connection: Connection, pipeline: Pipeline) -> None:
        self._connection = connection
        self._pipeline = pipeline
        self._tokens: SimpleQueue[None] = SimpleQueue()
        """A semaphore, several times faster than threading's."""
        for _ in range(MAX_PIPELINED):
            self._tokens.put(None)

    def insert(self, key: bytes, value: bytes) -> Future[None]:
        return self._add(table.Insert(key, value), _measure(key, value))

    def lookup(self, key: bytes) -> Future[bytes | None]:
        return self._add(table.Lookup(key), _measure(key))

    def remove(self, key: bytes) -> Future[bool]:
        return self._add(table.Remove(key), _measure(key))

    def append(self, key: bytes, value: bytes) -> Future[None]:
        return self._add(table.Append(key, value), _measure(key, value))

    def compare_swap(self, key: bytes, expected: bytes | None, value: bytes | None) -> Future[bool]:
        size = _measure(key, *_present(expected, value))
        return self._add(table.CompareSwap(key, expected, value), size)

    def _add(self, operation: table.Operation, size: int) -> Future[Any]:
        future = _PipelinedFuture()
        # A callback that waited for a token would stop the thread that gives tokens back.
        if self._connection.is_own_thread:
            future.tokens = None
        else:
            self._tokens.get()
            future.tokens = self._tokens
        try:
            self._connection.post(Pipeline.add, self._pipeline, operation, size, future)
        except ConnectionClosed:
            future(None)
            raise
        return future


def _check_timeout(timeout: float) -> None:
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")


def _present(*items: bytes | None) -> list[bytes]:
    return [item for item in items if item is not None]


def _measure(*items: bytes) -> int:
    """Returns their total size. A bad item is refused here, or it would fail a whole batch."""
    for item in items:
        if not isinstance(item, bytes):
            raise TypeError(f"keys and values are bytes, not {type(item).__name__}")
        if len(item) > table.MAX_ITEM_BYTES:
            raise Refused(f"a key or value may have {table.MAX_ITEM_BYTES} bytes, not {len(item)}")
    return sum(map(len, items))
