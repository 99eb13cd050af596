"""A sorted map from bytes to bytes whose writes are atomic and synced."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import plyvel

from novht import files
from novht.batch import Batch, Changes
from novht.errors import StoreError

FORMAT = 1

_OPEN_FILES = 74
"""The least that LevelDB takes. It maps the tables that it has open, 2 MB each, into memory."""
_TABLE_BYTES = 2 << 20
_FORMAT_KEY = b"\x00format"
_LINK = b"\x00link"
_DATA = b"\x01"
_FAILURES = (plyvel.Error, OSError, RuntimeError)
"""plyvel raises RuntimeError once the store is closed."""


class Store:
    """Opens the store in a directory, creating it if needed. Threads may share one Store."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._open(Path(path), shown=Path(path))

    @classmethod
    @contextmanager
    def snapshot(cls, path: str | os.PathLike[str]) -> Iterator[Self]:
        """A read-only view of a store that nobody is writing.

        LevelDB writes to whatever it opens, and its lock means nothing across hosts, so this opens
        a scratch copy.
        """
        source = Path(path).absolute()
        with tempfile.TemporaryDirectory(prefix="novht-") as scratch:
            try:
                files.mirror(source, Path(scratch))
            except OSError as error:
                raise StoreError(f"cannot read the store {source}: {error}") from error
            store = cls.__new__(cls)
            store._open(Path(scratch), shown=source)
            store._refusal = "it is a snapshot"
            with store:
                yield store

    @classmethod
    @contextmanager
    def filling(
        cls, path: str | os.PathLike[str]
    ) -> Iterator[Callable[[Iterable[tuple[bytes, bytes]]], None]]:
        """A function that loads a new store in bulk. The store is whole only once the block ends.

        Keys that come in order fill tables that do not overlap, and so need no compaction. Commits
        would spoil that, as each has a link.
        """
        store = cls.__new__(cls)
        store._open(Path(path), shown=Path(path), buffer_bytes=_TABLE_BYTES)

        def fill(items: Iterable[tuple[bytes, bytes]]) -> None:
            with store._failing("write"):
                for key, value in items:
                    store._db.put(_DATA + key, value)

        with store:
            yield fill
            with store._failing("write"):
                # This range is empty, but LevelDB first moves all its logs into synced tables.
                store._db.compact_range(start=b"\x02", stop=b"\x03")
            store._commit({})  # It fails if that did.

    def _open(self, path: Path, shown: Path, buffer_bytes: int | None = None) -> None:
        self._path = shown
        self._directory = path.absolute()
        self._writing = threading.RLock()
        self._is_in_batch = False
        self._refusal: str | None = None
        with self._failing("open"):
            path.mkdir(parents=True, exist_ok=True)
            # Without its CURRENT file, LevelDB would begin a new store and delete the old tables.
            if files.has_data(path) and not (path / "CURRENT").exists():
                raise StoreError(f"the store {shown} is damaged: its CURRENT file is missing")
            # With no filter, a get reads a block at every level, which may hold a large value.
            # Compression would be repeated at each compaction, and be most of its cost.
            self._db = plyvel.DB(
                os.fsencode(self._directory),
                create_if_missing=True,
                paranoid_checks=True,
                compression=None,
                bloom_filter_bits=10,
                max_open_files=_OPEN_FILES,
                write_buffer_size=buffer_bytes,
            )
        try:
            with self._failing("open"):
                self._link = self._check()
        except StoreError:
            self._db.close()
            raise
        files.write_floor(self._directory, self._link)

    def _check(self) -> int:
        """Check the format and the chain of commits; return the number of the last commit.

        LevelDB skips zeroed blocks of its log in silence, even with paranoid checks. Each commit
        therefore writes a numbered link and deletes the one before: a lost commit leaves two.
        Losing the very last commits leaves one, so opening and closing also note a floor.
        """
        floor = files.read_floor(self._directory)
        if floor < 0 and next(self._db.iterator(include_value=False), None) is None:
            with self._db.write_batch(transaction=True, sync=True) as batch:
                batch.put(_FORMAT_KEY, b"%d" % FORMAT)
                batch.put(_LINK + b"0", b"")
        found = self._db.get(_FORMAT_KEY)
        if found is not None and found != b"%d" % FORMAT:
            raise StoreError(
                f"the store {self._path} has format {found.decode(errors='replace')}, and this "
                f"release reads format {FORMAT}: use the release that wrote it, or a later one"
            )
        links = [int(key.removeprefix(_LINK)) for key, _ in self._db.iterator(prefix=_LINK)]
        if found is None or len(links) != 1 or links[0] < floor:
            raise StoreError(f"the store {self._path} is damaged: some of its writes are missing")
        return links[0]

    @contextmanager
    def _failing(self, action: str) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise StoreError(f"cannot {action} the store {self._path}: {error}") from error

    def get(self, key: bytes) -> bytes | None:
        try:
            value: bytes | None = self._db.get(_DATA + key, verify_checksums=True)
        except _FAILURES as error:
            raise StoreError(f"cannot read the store {self._path}: {error}") from error
        return value

    def scan(self, prefix: bytes = b"", start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        """The keys with this prefix, from `start` on, in order, with their values."""
        with (
            self._failing("read"),
            self._db.iterator(prefix=_DATA + prefix, verify_checksums=True) as items,
        ):
            if start > prefix:
                items.seek(_DATA + start)
            for key, value in items:
                yield key[1:], value

    def put(self, key: bytes, value: bytes) -> None:
        with self.batch() as batch:
            batch.put(key, value)

    def remove(self, key: bytes) -> None:
        with self.batch() as batch:
            batch.remove(key)

    def append(self, key: bytes, value: bytes) -> None:
        """Add to the end of a value. A missing key counts as empty."""
        with self.batch() as batch:
            batch.append(key, value)

    @contextmanager
    def batch(self) -> Iterator[Batch]:
        """Gather changes, and sync them as one when the block ends. If it raises, none is made."""
        with self._writing:
            if self._is_in_batch:
                raise StoreError("a batch is open on this thread: write through that batch")
            batch = Batch(self)
            self._is_in_batch = True
            try:
                yield batch
            finally:
                self._is_in_batch = False
                changes = batch._end()
            self._commit(changes)

    def _commit(self, changes: Changes) -> None:
        if self._refusal is not None:
            raise StoreError(f"cannot write the store {self._path}: {self._refusal}")
        batch = self._db.write_batch(sync=True)
        for key, value in changes.items():
            if value is None:
                batch.delete(_DATA + key)
            else:
                batch.put(_DATA + key, value)
        batch.delete(_LINK + b"%d" % self._link)
        batch.put(_LINK + b"%d" % (self._link + 1), b"")
        # After one failed append LevelDB acknowledges writes that are gone on reopening.
        self._refusal = "an earlier write failed, so it must be reopened"
        with self._failing("write"):
            batch.write()
        self._link += 1
        self._refusal = None

    def compact(self) -> None:
        """Give the space of removed keys back to the file system."""
        with self._failing("compact"):
            self._db.compact_range(start=b"\x00", stop=b"\x02")

    def close(self) -> None:
        """Waits for a write in progress. No other thread may be reading."""
        with self._writing:
            if not self._db.closed:
                self._refusal = "it is closed"
                files.write_floor(self._directory, self._link)
                self._db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
