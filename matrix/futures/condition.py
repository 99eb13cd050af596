"""The part of `threading.Condition` that a future uses, in fewer objects."""

import threading


class LazyCondition:
    """Only a lock until a thread waits on it, and most futures are done before one does.

    With a whole `Condition` in each future, garbage collection takes half of a busy client's time.
    """

    __slots__ = ("_awaited", "_lock")

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._awaited: threading.Condition | None = None

    def acquire(self) -> bool:
        return self._lock.acquire()

    def release(self) -> None:
        self._lock.release()

    __enter__ = acquire

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._lock.release()

    def wait(self, timeout: float | None = None) -> bool:
        if self._awaited is None:
            self._awaited = threading.Condition(self._lock)
        return self._awaited.wait(timeout)

    def notify_all(self) -> None:
        if self._awaited is not None:
            self._awaited.notify_all()
