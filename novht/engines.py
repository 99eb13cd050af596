"""What a store needs of the library under it, and the choice of that library.

Each engine is imported only when needed, as a Python may lack either.
"""

import os
import shlex
import sys
from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar, Protocol, Self

from novht import files
from novht.errors import MissingEngine

Change = tuple[bytes, bytes | None]
"""A key and its new value; None removes the key."""


class StorageEngine(Protocol):
    """Any thread may read or compact at any time. Other methods need one thread at a time."""

    FORMAT: ClassVar[int]
    FAILURES: ClassVar[tuple[type[Exception], ...]]
    """Besides OSError, which is what an engine raises for a lack of space."""
    DROPS_LOG_AFTER_DAMAGE: ClassVar[bool]
    """Whether damage to the log also loses every later commit, so that it leaves no gap."""

    @classmethod
    def open(cls, directory: Path, *, is_filling: bool, has_locks: bool = True) -> Self:
        """Create the store if the directory has none. The caller has locked the directory."""

    @classmethod
    def clone(cls, source: Path, target: Path) -> None:
        """Fill an empty directory. Once that is opened, neither store's writes reach the other."""

    @classmethod
    def snapshot(cls, directory: Path) -> AbstractContextManager[Self]:
        """Open read-only, with no write and no lock: a dead host may still have the lock."""

    def get(self, key: bytes) -> bytes | None: ...

    def scan(self, prefix: bytes, start: bytes) -> Generator[tuple[bytes, bytes], None, None]:
        """The items in key order, as they were when the first one was read."""

    def write(self, changes: Sequence[Change]) -> None:
        """Write atomically, and sync. No read waits for it, except under SQLite with no locks."""

    def fill(self, items: Iterable[tuple[bytes, bytes]]) -> None:
        """Load items in bulk, neither atomically nor with a sync."""

    def end_filling(self) -> None:
        """Sync what was filled. If that fails, so does this call or the next write."""

    def compact(self) -> None:
        """If this fails, so does this call or the next write."""

    def close(self) -> None: ...


def for_new_store() -> type[StorageEngine]:
    try:
        return _leveldb("a new store")
    except MissingEngine:
        return _sqlite("without plyvel, a new store")


def of_store(directory: Path) -> type[StorageEngine] | None:
    """The engine that wrote the store in this directory, or None if there is no store."""
    names = os.listdir(directory)
    if files.is_sqlite(directory, names):
        return _sqlite(f"the store {directory}")
    if files.is_leveldb(names):
        return _leveldb(f"the store {directory}")
    return None


def _leveldb(store: str) -> type[StorageEngine]:
    try:
        from novht.leveldb import LevelDB
    except ImportError as error:
        raise MissingEngine(
            f"{store} needs LevelDB, and this Python cannot import plyvel ({error}). Install it:\n"
            f"  {shlex.quote(sys.executable)} -m pip install plyvel\n"
            "Past Python 3.12, or off x86-64, plyvel has no wheel: first install g++, the Python "
            "headers and libleveldb-dev (leveldb-devel on RHEL)."
        ) from error
    return LevelDB


def _sqlite(store: str) -> type[StorageEngine]:
    try:
        from novht.sqlite.database import SQLite
    except ImportError as error:
        raise MissingEngine(
            f"{store} needs SQLite, and this Python cannot import sqlite3 ({error}). Use a Python "
            "that has it, or install libsqlite3-dev (sqlite-devel on RHEL) and rebuild this one."
        ) from error
    return SQLite
