"""The future of an answer. It cannot be cancelled, as a request cannot be taken back."""

import threading
from concurrent.futures import Future
from concurrent.futures._base import FINISHED, RUNNING
from typing import Any, TypeVar

T = TypeVar("T")

_watching = threading.Lock()


class AnswerFuture(Future[T]):
    """Makes its condition only for somebody who looks before the answer is there.

    Few of a pipeline's futures are ever waited for, and collecting the garbage of a standard one
    costs more than its operation.
    """

    _state = RUNNING
    _result = _exception = None
    _is_watched = False

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        with _watching:
            if not self._is_watched:
                self._condition = threading.Condition()
                self._waiters, self._done_callbacks = [], []  # type: ignore[var-annotated]
                self._is_watched = True
        return object.__getattribute__(self, name)

    def resolve(self, answer: Any) -> None:
        if isinstance(answer, Exception):
            self.set_exception(answer)
            return
        with _watching:
            if not self._is_watched:
                self._result, self._state = answer, FINISHED
                return
        self.set_result(answer)

    def result(self, timeout: float | None = None) -> T:
        if self._state == FINISHED and self._exception is None:
            return self._result  # type: ignore[return-value]
        return super().result(timeout)
