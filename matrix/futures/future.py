"""The future of one task."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NoReturn, Protocol, TypeVar

from matrix.futures.blobs import BlobHandle
from matrix.futures.wire import ShellCall
from zht.client.futures import LazyFuture

T = TypeVar("T")

Location = tuple[int, int]
"""A task's chunk and offset. A plain tuple, which the garbage collector does not track."""


class Owner(Protocol):
    def cancel(self, future: "TaskFuture[Any]") -> bool: ...

    def is_running(self, future: "TaskFuture[Any]") -> bool: ...


class TaskFuture(LazyFuture[T]):
    """Its own state goes from pending straight to done, so `running` has to ask the nodes."""

    def __init__(self, owner: Owner, name: bytes, shell: ShellCall | None = None) -> None:
        # An attribute that is first set later costs each future a dictionary of its own.
        super().__init__()
        self.owner = owner
        self.name = name
        self.handles: list[BlobHandle] = []
        """They keep the blobs of its function, its arguments and its result."""
        self.location: Location | None = None
        """None until the task is in a chunk, as while it waits for another executor's future."""
        self.shell = shell
        self.parents: Sequence[Future[Any]] = ()
        """Kept until this future is done, so that the parents' large results stay stored."""
        self.value: bytes | None = None
        """Its result as it came, if that is small enough to be repeated in its dependants."""
        self.is_unrecorded = False
        """Its result came from a peek, so the table may lack it, and dependants must wait there."""
        self.is_intermediate = False
        """Only its dependants want its value, so the client never unpickles that."""
        self.has_file = False
        """Its result is in a value file, so its dependants should start near that."""

    def cancel(self) -> bool:
        return self.cancelled() if self.done() else self.owner.cancel(self)

    def running(self) -> bool:
        return not self.done() and self.owner.is_running(self) and not self.done()

    @property
    def title(self) -> str:
        return repr(self.name[:100].decode(errors="replace"))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a future cannot be part of a function. Pass it as an argument instead.")
