"""An open store: its writer and its readers."""

import sqlite3
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

from novht import files
from novht.engines import Change
from novht.errors import Damage
from novht.sqlite import connections
from novht.sqlite.lockless import LocklessReaders
from novht.sqlite.readers import Readers
from novht.sqlite.writer import Writer


class SQLite:
    FORMAT: ClassVar[int] = 2
    FAILURES: ClassVar[tuple[type[Exception], ...]] = (sqlite3.Error, UnicodeDecodeError)
    """SQLite's error may quote a damaged schema, which Python then fails to decode."""
    DROPS_LOG_AFTER_DAMAGE: ClassVar[bool] = True

    def __init__(
        self, readers: Readers | LocklessReaders, writer: Writer | None, opened: ExitStack
    ) -> None:
        """A snapshot has no writer."""
        self._readers = readers
        opened.callback(readers.close)
        self._writer = writer
        readers.check_total()
        self._opened = opened.pop_all()

    @classmethod
    def open(cls, directory: Path, *, is_filling: bool, has_locks: bool = True) -> Self:
        with ExitStack() as opened:
            connections.create_if_missing(directory)
            # The writer closes after the readers, and so moves the log into the database.
            writer = opened.enter_context(closing(Writer(directory, has_locks=has_locks)))
            if not has_locks:
                return cls(LocklessReaders(writer), writer, opened)
            return cls(Readers(partial(connections.reader, directory)), writer, opened)

    @classmethod
    def clone(cls, source: Path, target: Path) -> None:
        """SQLite changes its files in place, so they are copied."""
        if not (source / files.DATABASE).exists():
            raise Damage(f"its file {files.DATABASE} is missing")
        for name in (files.DATABASE, files.WAL):
            if (source / name).exists():
                files.copy(source / name, target / name)

    @classmethod
    @contextmanager
    def snapshot(cls, directory: Path) -> Iterator[Self]:
        with ExitStack() as opened:
            engine = cls(Readers(partial(connections.snapshot, directory)), None, opened)
        with closing(engine):
            yield engine

    def get(self, key: bytes) -> bytes | None:
        return self._readers.get(key)

    def scan(self, prefix: bytes, start: bytes) -> Generator[tuple[bytes, bytes], None, None]:
        return self._readers.scan(prefix, start)

    def write(self, changes: Sequence[Change]) -> None:
        assert self._writer
        self._writer.write(changes)

    def fill(self, items: Iterable[tuple[bytes, bytes]]) -> None:
        assert self._writer
        self._writer.fill(items)

    def end_filling(self) -> None:
        assert self._writer
        self._writer.end_filling()

    def compact(self) -> None:
        if self._writer:
            self._writer.compact()

    def close(self) -> None:
        self._opened.close()
