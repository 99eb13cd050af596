"""Futures that are cheap to make by the million.

A standard future comes with a `Condition` and two lists. Collecting that garbage takes half of a
busy client's time, though most futures have their result before anybody looks at them.
"""

import os
import threading
from _thread import RLock
from concurrent.futures import Future
from concurrent.futures._base import FINISHED, PENDING, RUNNING
from typing import Any, Self, TypeVar

T = TypeVar("T")

_watching = threading.RLock()
"""Orders the first look at a future with its result. A finalizer or a signal may re-enter it."""
os.register_at_fork(after_in_child=_watching._at_fork_reinit)  # type: ignore[attr-defined]


class _Lock(RLock):  # type: ignore[misc]
    """Stands in for the condition of a future on which no thread has blocked."""

    __slots__ = ()

    def notify_all(self) -> None:
        pass


class LazyFuture(Future[T]):
    """A future that makes each of its parts when that is first needed.

    It is *watched* once `Future`'s code has asked for its lock or its lists, as a callback or
    `concurrent.futures.wait` does. The lock becomes a `Condition` when a thread blocks on it.
    """

    # Without slots, an attribute that is set late would cost each future a dictionary of its own.
    __slots__ = ("_callback_list", "_exception", "_lock", "_result", "_state", "_waiter_list")
    _first_state = PENDING

    def __init__(self) -> None:
        self._state = self._first_state
        self._result = self._exception = None
        self._lock: Any = None
        """None until the future is watched."""

    # These three are what `Future.__init__` would have made.
    _condition: Any = property(lambda self: self._lock or self._watch()._lock)
    _waiters: Any = property(lambda self: (self if self._lock else self._watch())._waiter_list)
    _done_callbacks = property(lambda self: (self if self._lock else self._watch())._callback_list)

    def _watch(self) -> Self:
        parts: tuple[list[object], list[object], _Lock] = [], [], _Lock()
        with _watching:
            if self._lock is None:
                self._waiter_list, self._callback_list, self._lock = parts
        return self

    def done(self) -> bool:
        return self._state != PENDING and self._state != RUNNING

    def cancelled(self) -> bool:
        return self.done() and self._state != FINISHED

    @property
    def has_callbacks(self) -> bool:
        return self._lock is not None and bool(self._callback_list)

    def set_result(self, result: T) -> None:
        if self._lock is None:
            with _watching:
                if self._lock is None and self._state != FINISHED:
                    self._result, self._state = result, FINISHED
                    return
        super().set_result(result)

    def result(self, timeout: float | None = None) -> T:
        if self._state == FINISHED and self._exception is None:
            return self._result  # type: ignore[return-value]
        self._prepare_to_block()
        try:
            return super().result(timeout)
        finally:
            del self  # Or the future, its exception and this frame would be a reference cycle.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state == FINISHED:
            return self._exception
        self._prepare_to_block()
        return super().exception(timeout)

    def _prepare_to_block(self) -> None:
        """The condition wraps the same lock, so a thread that has only the lock is still safe."""
        with self._condition:
            if isinstance(self._lock, _Lock):
                self._lock = threading.Condition(self._lock)


class AnswerFuture(LazyFuture[T]):
    """The future of a request's answer. It cannot be cancelled, as no request can be taken back."""

    _first_state = RUNNING

    def resolve(self, answer: Any) -> None:
        if isinstance(answer, Exception):
            self.set_exception(answer)
        else:
            self.set_result(answer)
