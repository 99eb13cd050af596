"""Threads for calls that may never return."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

Work = Callable[[], object]


class DaemonThreads:
    """Up to `limit` threads, started as needed. Unlike an executor's, they never delay an exit.

    An exception in the work is a bug, and goes to `on_bug`.
    """

    def __init__(self, limit: int, name: str, on_bug: Callable[[Exception], None]) -> None:
        self._limit = limit
        self._name = name
        self._on_bug = on_bug
        self._queue: SimpleQueue[Work | None] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._started = 0
        self._is_closed = False
        self._lock = threading.Lock()

    def submit(self, work: Work) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._queue.put(work)
            if not self._idle.acquire(blocking=False) and self._started < self._limit:
                self._started += 1
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()

    def close(self) -> None:
        """Returns at once. Each thread ends when the queue is empty, and later work is dropped."""
        with self._lock:
            self._is_closed = True
            for _ in range(self._started):
                self._queue.put(None)

    def _serve(self) -> None:
        while (work := self._queue.get()) is not None:
            try:
                work()
            except Exception as error:
                self._on_bug(error)
            self._idle.release()


def post(loop: asyncio.AbstractEventLoop, action: Callable[..., None], *arguments: object) -> None:
    """Hand something to the loop, from a thread that may have outlived it."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(action, *arguments)
