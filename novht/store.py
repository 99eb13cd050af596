"""A sorted map from bytes to bytes whose writes are atomic and synced."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Self

from novht import engines, files
from novht.batch import Batch, Changes
from novht.engine import Engine
from novht.errors import Damage, StoreError
from novht.lock import locked

FORMAT = 2
"""The newest. A store has its engine's: 1 for LevelDB, and 2 for SQLite."""

_FORMAT_KEY = b"\x00format"
_LINK = b"\x00link"
_DATA = b"\x01"


class Store:
    """Opens the store in a directory, creating it if needed. Threads may share one Store."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._open(Path(path))

    @classmethod
    @contextmanager
    def snapshot(cls, path: str | os.PathLike[str]) -> Iterator[Self]:
        """A read-only view of a store that nobody is writing. It changes nothing there."""
        store = cls.__new__(cls)
        store._open_snapshot(Path(path).absolute())
        with store:
            yield store

    @classmethod
    @contextmanager
    def filling(
        cls, path: str | os.PathLike[str]
    ) -> Iterator[Callable[[Iterable[tuple[bytes, bytes]]], None]]:
        """A function that loads a new store in bulk. It is whole only once the block ends."""
        store = cls.__new__(cls)
        store._open(Path(path), is_filling=True)

        def fill(items: Iterable[tuple[bytes, bytes]]) -> None:
            with store._failing("write"):
                store._engine.fill((_DATA + key, value) for key, value in items)

        with store:
            yield fill
            with store._failing("write"):
                store._engine.end_filling()
            store._commit({})  # It fails if that did.

    def _begin(self, path: Path) -> None:
        self._path = path
        self._writing = threading.RLock()
        self._is_in_batch = False
        self._refusal: str | None = None
        self._failures: tuple[type[Exception], ...] = (Damage, OSError)
        self._engine: Engine

    def _open(self, path: Path, *, is_filling: bool = False) -> None:
        self._begin(path)
        directory = path.absolute()
        with self._failing("open"), ExitStack() as opened:
            directory.mkdir(parents=True, exist_ok=True)
            opened.enter_context(locked(directory))
            engine = engines.of_store(directory) or engines.for_new_store()
            self._failures += engine.FAILURES
            self._engine = engine.open(directory, is_filling=is_filling)
            opened.callback(self._engine.close)
            floor = files.read_floor(directory)
            if floor < 0 and self._is_empty():
                self._engine.write([(_FORMAT_KEY, b"%d" % engine.FORMAT), (_LINK + b"0", b"")])
            self._link = self._check(floor)
            self._floor = opened.enter_context(closing(files.Floor(directory)))
            self._floor.raise_to(self._link)
            opened.callback(lambda: self._floor.raise_to(self._link))
            self._opened = opened.pop_all()

    def _open_snapshot(self, directory: Path) -> None:
        self._begin(directory)
        self._refusal = "it is a snapshot"
        with self._failing("read"), ExitStack() as opened:
            if (engine := engines.of_store(directory)) is None:
                raise StoreError(f"cannot read the store {directory}: its files are missing")
            self._failures += engine.FAILURES
            floor = files.read_floor(directory)
            self._engine = opened.enter_context(engine.snapshot(directory))
            if floor >= 0 or not self._is_empty():
                self._check(floor)
            self._opened = opened.pop_all()

    def _is_empty(self) -> bool:
        with closing(self._engine.scan(b"", b"")) as items:
            return next(items, None) is None

    def _check(self, floor: int) -> int:
        """Check the format and the chain of commits; return the number of the last commit.

        Both engines skip damaged parts of their log in silence. Each commit therefore writes a
        numbered link and deletes the one before: a lost commit leaves two. Losing the last commits
        leaves one, so opening and closing also note a floor, as does each commit under SQLite.
        """
        found = self._engine.get(_FORMAT_KEY)
        if found is not None and found != b"%d" % self._engine.FORMAT:
            raise StoreError(
                f"the store {self._path} has format {found.decode(errors='replace')}, and this "
                f"release reads formats up to {FORMAT}: use the release that wrote it, or a later "
                "one"
            )
        links = [int(key.removeprefix(_LINK)) for key, _ in self._engine.scan(_LINK, b"")]
        if found is None or len(links) != 1 or links[0] < floor:
            raise Damage("some of its writes are missing")
        return links[0]

    @contextmanager
    def _failing(self, action: str) -> Iterator[None]:
        try:
            yield
        except self._failures as error:
            raise self._explain(action, error) from error

    def _explain(self, action: str, error: Exception) -> StoreError:
        if isinstance(error, Damage):
            return StoreError(f"the store {self._path} is damaged: {error}")
        return StoreError(f"cannot {action} the store {self._path}: {error}")

    def get(self, key: bytes) -> bytes | None:
        try:
            return self._engine.get(_DATA + key)
        except self._failures as error:
            raise self._explain("read", error) from error

    def scan(self, prefix: bytes = b"", start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        """The keys with this prefix, from `start` on, in order, with their values."""
        with (
            self._failing("read"),
            closing(self._engine.scan(_DATA + prefix, _DATA + start)) as items,
        ):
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
        batch = [(_DATA + key, value) for key, value in changes.items()]
        batch += (_LINK + b"%d" % self._link, None), (_LINK + b"%d" % (self._link + 1), b"")
        # After one failed append LevelDB acknowledges writes that are gone on reopening.
        self._refusal = "an earlier write failed, so it must be reopened"
        with self._failing("write"):
            self._engine.write(batch)
        self._link += 1
        self._refusal = None
        if self._engine.DROPS_LOG_AFTER_DAMAGE:
            self._floor.raise_to(self._link)

    def compact(self) -> None:
        """Give the space of removed keys back to the file system."""
        with self._failing("compact"):
            self._engine.compact()

    def close(self) -> None:
        """Waits for a write in progress. No other thread may be reading."""
        with self._writing:
            self._refusal = "it is closed"
            self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
