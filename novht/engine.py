"""What a store needs of the library under it."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar, Protocol, Self

Change = tuple[bytes, bytes | None]
"""None removes the key."""


class Engine(Protocol):
    """Any thread may read or compact at any time. One at a time calls the other methods."""

    FORMAT: ClassVar[int]
    FAILURES: ClassVar[tuple[type[Exception], ...]]
    DROPS_LOG_AFTER_DAMAGE: ClassVar[bool]
    """Whether damage to the log also loses every later commit, so that it leaves no gap."""

    @classmethod
    def open(cls, directory: Path, *, is_filling: bool) -> Self:
        """Create the store if the directory has none. The caller holds its lock."""

    @classmethod
    def snapshot(cls, directory: Path) -> AbstractContextManager[Self]:
        """It neither writes to the directory nor asks for a lock, which a dead host may hold."""

    def get(self, key: bytes) -> bytes | None: ...

    def scan(self, prefix: bytes, start: bytes) -> Generator[tuple[bytes, bytes], None, None]:
        """As the store was at the first item."""

    def write(self, changes: Sequence[Change]) -> None:
        """Atomic and synced. No read waits for it."""

    def fill(self, items: Iterable[tuple[bytes, bytes]]) -> None:
        """Neither atomic nor synced."""

    def end_filling(self) -> None:
        """Sync what was filled. If that fails, so does this call or the next write."""

    def compact(self) -> None: ...

    def close(self) -> None: ...
