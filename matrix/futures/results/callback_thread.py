"""The thread that settles futures, and so the one that runs users' callbacks."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from matrix.futures.errors import broken_pool


class CallbackThread:
    """Runs posted actions, and keeps the set of unfinished futures.

    Only the thread that takes a future out of that set settles it, so it is settled once. The
    callback thread ends when it is closing and no future is unfinished.
    """

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._actions: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.post = self._actions.put
        """Safe on any thread, and in a finalizer."""
        self.unfinished: dict[Future[Any], bool] = {}
        self._admitting = threading.Lock()
        """Orders each admission with closing and breaking: what is admitted is settled."""
        self._is_closing = False
        self.broken_reason: str | None = None
        """Why the executor has lost its cluster, if it has."""
        self._refusal: tuple[str, BaseException | None] | None = None
        """Why it is broken, for that reason or another, and the cause."""
        self.thread = threading.Thread(target=self._run, name="matrix-futures", daemon=True)

    def admit(self, future: Future[Any], *, is_follow_up: bool = False) -> None:
        """A follow-up is the next slice of an unfinished `map`, so closing does not refuse it."""
        try:
            with self._admitting:
                if self._is_closing or self._refusal:
                    self.refuse_if_ended(is_follow_up=is_follow_up)
                self.unfinished[future] = True
        except BaseException:
            self.cancel(future)  # After Ctrl-C here, closing would wait for it for ever.
            raise

    def refuse_if_ended(self, *, is_follow_up: bool = False) -> None:
        if self._is_closing and not is_follow_up:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self._refusal is not None:
            raise broken_pool(*self._refusal)

    @property
    def is_closing(self) -> bool:
        return self._is_closing

    def close(self) -> None:
        with self._admitting:
            self._is_closing = True
        self._wake()

    def take(self, future: Future[Any]) -> bool:
        """Returns True to one caller only, which must then settle the future."""
        return self.unfinished.pop(future, False)

    def succeed(self, future: Future[Any], result: object) -> None:
        if self.take(future):
            future.set_result(result)

    def fail(self, future: Future[Any], error: BaseException) -> None:
        if self.take(future):
            future.set_exception(error)
            self._wake()

    def cancel(self, future: Future[Any]) -> None:
        if self.take(future):
            self.announce_cancelled(future)

    def announce_cancelled(self, future: Future[Any]) -> None:
        Future.cancel(future)
        future.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`.
        self._wake()

    def break_down(self, reason: str) -> None:
        with self._admitting:
            self.broken_reason = self.broken_reason or reason
        self.refuse(reason)

    def refuse(self, reason: str, cause: BaseException | None = None) -> bool:
        """Fail every future, and admit no more. Returns whether this is the first reason."""
        with self._admitting:
            is_first = self._refusal is None
            self._refusal = self._refusal or (reason, cause)
        self.post(self._fail_all)
        return is_first

    def _fail_all(self) -> None:
        assert self._refusal is not None
        for future in list(self.unfinished):
            self.fail(future, broken_pool(*self._refusal))

    def _wake(self) -> None:
        self.post(lambda: None)

    def _run(self) -> None:
        try:
            while not self._is_closing or self.unfinished or not self._actions.empty():
                self._actions.get()()
        except BaseException as error:
            self.break_down(f"the executor has failed: {error!r}")
            self._fail_all()
            raise
        finally:
            self._on_end()
