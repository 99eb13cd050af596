"""The future of one task."""

import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from concurrent.futures._base import FINISHED
from typing import Any, NoReturn, Protocol, TypeVar

from matrix.futures.results.downloads import LazyResult
from matrix.futures.sweeper import Handle
from matrix.futures.waiting import waiting
from matrix.futures.wire import ShellCall
from zht.client.futures import LazyFuture

T = TypeVar("T")

Location = tuple[int, int]
"""A task's chunk and offset. A plain tuple, which the garbage collector does not track."""


class Owner(Protocol):
    def cancel(self, future: "TaskFuture[Any]") -> bool: ...

    def is_running(self, future: "TaskFuture[Any]") -> bool: ...

    def cancel_all(self, *, only_queued: bool) -> None: ...


class TaskFuture(LazyFuture[T]):
    """Its own state goes from pending straight to done, so `running` has to ask the nodes."""

    __slots__ = (
        "handles",
        "has_file",
        "is_intermediate",
        "is_streamed",
        "is_unrecorded",
        "location",
        "name",
        "owner",
        "parents",
        "shell",
        "value",
    )

    def __init__(self, owner: Owner, name: bytes, shell: ShellCall | None = None) -> None:
        super().__init__()
        self.owner = owner
        self.name = name
        self.handles: tuple[Handle, ...] = ()
        """They keep its function and arguments stored until it is recorded, and then its result."""
        self.location: Location | None = None
        """None until the task is in a chunk, as while it waits for another executor's future."""
        self.shell = shell
        self.parents: Sequence[Future[Any]] = ()
        """Kept until this call is recorded, so that the parents' large results stay stored."""
        self.value: bytes | None = None
        """Its result as it came, if that is small enough to be repeated in its dependants."""
        self.is_unrecorded = False
        """Its result came from a peek, so the table may lack it, and dependants must wait there."""
        self.is_intermediate = False
        """Only its dependants want its value, so the client never unpickles that."""
        self.has_file = False
        """Its result is in a value file, so its dependants should start near that."""
        self.is_streamed = False

    def result(self, timeout: float | None = None) -> T:
        """Downloads a large result, which `timeout` does not limit."""
        if self._state == FINISHED:
            result = self._result
            if self._exception is None and type(result) is not LazyResult:
                return result  # type: ignore[return-value]
        try:
            with waiting(0 if self.done() else timeout):
                result = super().result(timeout)
            if type(result) is LazyResult:
                self._download()
                result = super().result()
            if self._exception is not None:  # `Future` overlooks one whose truth value is false.
                raise self._exception
            return result
        finally:
            del self  # Or the future, its exception and this frame would be a reference cycle.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self.done():
            return super().exception()
        with waiting(timeout):
            return super().exception(timeout)

    def _download(self) -> None:
        lazy: object = self._result
        if isinstance(lazy, LazyResult):
            result, self._exception = lazy.outcome()
            # One that has failed stays lazy, so that no thread can take None for the result.
            if self._exception is None:
                self._result = result

    def _download_for_good(self) -> None:
        try:
            self._download()
        except (MemoryError, OSError) as error:
            self._exception = error.with_traceback(None)

    @property
    def is_downloaded(self) -> bool:
        return type(self._result) is not LazyResult

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        # asyncio would download on its event loop, and wait for ever if `result` then raised.
        if getattr(fn, "__module__", None) == "asyncio.futures":
            super().add_done_callback(TaskFuture._download_for_good)  # type: ignore[arg-type]
        super().add_done_callback(fn)

    def _invoke_callbacks(self) -> None:
        """They are forgotten, as one that refers to a future would keep its value stored."""
        super()._invoke_callbacks()  # type: ignore[misc]
        self._done_callbacks.clear()

    def set_exception(self, exception: BaseException | None) -> None:
        if self.location is None:
            self.release_inputs()
            if exception is not None and exception.__traceback__:
                # Its frames have the arguments, and this future. The text keeps neither alive.
                frames = "".join(traceback.format_tb(exception.__traceback__))
                exception.with_traceback(None).add_note(f"As it was submitted:\n{frames}".rstrip())
        super().set_exception(exception)

    def release_inputs(self) -> None:
        """Its task will not run again."""
        self.parents = self.handles = ()

    def cancel(self) -> bool:
        return self.cancelled() if self.done() else self.owner.cancel(self)

    def running(self) -> bool:
        return not self.done() and self.owner.is_running(self) and not self.done()

    @property
    def title(self) -> str:
        return repr(self.name[:100].decode(errors="replace"))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a future cannot be part of a function. Pass it as an argument instead.")
