"""The thread that settles futures, and so the one that runs users' callbacks."""

import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from queue import SimpleQueue
from typing import Any


class CallbackThread:
    """Knows the unfinished work. Whoever strikes a future from it settles it, so that is done once.

    It ends when it is closing and nothing is unfinished.
    """

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._errands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.post = self._errands.put
        """Safe on any thread, and in a finalizer."""
        self.unfinished: dict[Future[Any], bool] = {}
        self._admitting = threading.Lock()
        """Orders each admission with closing and breaking: what is admitted is settled."""
        self._is_closing = False
        self.breakage: str | None = None
        self.thread = threading.Thread(target=self._run, name="matrix-futures", daemon=True)

    def admit(self, future: Future[Any], *, is_sequel: bool = False) -> None:
        """A sequel continues work that is unfinished, so closing does not refuse it."""
        with self._admitting:
            self.refuse_if_ended(is_sequel=is_sequel)
            self.unfinished[future] = True

    def refuse_if_ended(self, *, is_sequel: bool = False) -> None:
        if self._is_closing and not is_sequel:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self.breakage is not None:
            raise BrokenExecutor(self.breakage)

    def close(self) -> None:
        with self._admitting:
            self._is_closing = True
        self._wake()

    def succeed(self, future: Future[Any], result: object) -> None:
        if self.unfinished.pop(future, False):
            future.set_result(result)

    def fail(self, future: Future[Any], error: BaseException) -> None:
        if self.unfinished.pop(future, False):
            future.set_exception(error)
            self._wake()

    def cancel(self, future: Future[Any]) -> None:
        if self.unfinished.pop(future, False):
            self.announce_cancelled(future)

    def announce_cancelled(self, future: Future[Any]) -> None:
        Future.cancel(future)
        future.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`.
        self._wake()

    def break_down(self, reason: str) -> None:
        with self._admitting:
            self.breakage = self.breakage or reason
        self.post(self._fail_all)

    def _fail_all(self) -> None:
        for future in list(self.unfinished):
            self.fail(future, BrokenExecutor(self.breakage))

    def _wake(self) -> None:
        self.post(lambda: None)

    def _run(self) -> None:
        try:
            while not self._is_closing or self.unfinished or not self._errands.empty():
                self._errands.get()()
        except BaseException as error:
            self.break_down(f"the executor has failed: {error!r}")
            self._fail_all()
            raise
        finally:
            self._on_end()
