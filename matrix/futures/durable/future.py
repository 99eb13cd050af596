"""The future of a call that a rerun may find."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from matrix.futures.future import TaskFuture
from matrix.futures.job import OpenJob
from matrix.futures.wire import ShellCall

T = TypeVar("T")


class _Thread(threading.local):
    is_in_callback = False


_thread = _Thread()


class CallFuture(TaskFuture[T]):
    def __init__(self, owner: OpenJob, name: bytes, shell: ShellCall | None = None) -> None:
        super().__init__(owner, name, shell)
        self._callback_thread = owner.callbacks
        self.generation = 0
        self.lineage: frozenset[int] = frozenset()

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        """On a rerun, callbacks that each submit the next call would otherwise fill the stack."""
        if _thread.is_in_callback and self.done() and self._callback_thread.thread.is_alive():
            self._callback_thread.post(partial(self.add_done_callback, fn))
            return
        before, _thread.is_in_callback = _thread.is_in_callback, True
        try:
            super().add_done_callback(fn)
        finally:
            _thread.is_in_callback = before
