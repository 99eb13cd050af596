"""The future of one task."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NoReturn, Protocol, TypeVar

from matrix.futures.blobs import BlobHandle
from matrix.futures.wire import Shell
from zht.client.futures import LazyFuture

T = TypeVar("T")


class Owner(Protocol):
    def cancel(self, future: "TaskFuture[Any]") -> bool: ...

    def is_running(self, future: "TaskFuture[Any]") -> bool: ...


class TaskFuture(LazyFuture[T]):
    """Pending until it is done, as far as its base knows: only the nodes can tell what runs."""

    def __init__(self, owner: Owner, name: bytes) -> None:
        # An attribute that is first set later costs each future a dictionary of its own.
        super().__init__()
        self.owner = owner
        self.name = name
        self.claims: list[BlobHandle] = []
        self.place: tuple[int, int] | None = None
        """Its chunk and offset. None while it waits in the client for another executor's future."""
        self.shell: Shell | None = None
        self.parents: Sequence[Future[Any]] = ()
        """Held until it is done, which keeps their large results stored."""
        self.value: bytes | None = None
        """Its result as it came, if that is small enough to be repeated in its dependants."""
        self.is_unrecorded = False
        """It has a result that the table may not have, so its dependants must still wait there."""

    def cancel(self) -> bool:
        return self.cancelled() if self.done() else self.owner.cancel(self)

    def running(self) -> bool:
        return not self.done() and self.owner.is_running(self) and not self.done()

    @property
    def title(self) -> str:
        return repr(self.name[:100].decode(errors="replace"))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a future cannot be part of a function. Pass it as an argument instead.")
