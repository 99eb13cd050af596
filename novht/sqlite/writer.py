"""The one connection that writes.

It also makes every checkpoint. Before SQLite 3.51.3, a checkpoint that races with another
connection's commit can lose that commit.
"""

import ctypes
import os
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakSet

from novht import files
from novht.engines import Change
from novht.sqlite import connections, rows
from novht.sqlite.causes import as_os_errors

LOG_BYTES = 4 << 20
"""The log restarts once it is longer. Its file keeps this size, as overwriting syncs faster."""
_READERS_MS = 100
"""How long a checkpoint waits for the reads that began before it."""
_VACUUM_PAGES = 256


class Writer:
    def __init__(self, directory: Path, *, has_locks: bool) -> None:
        self._connection = connections.writer(
            directory, LOG_BYTES, _READERS_MS, has_locks=has_locks
        )
        self._log = directory / files.WAL
        self._log_limit = LOG_BYTES
        self._busy, self._next = threading.Lock(), threading.Lock()
        self._failure: Exception | None = None
        """What every later write raises."""
        self._before_write: Callable[[sqlite3.Connection], None] = lambda connection: None
        _open_writers.add(self)

    def before_each_write(self, action: Callable[[sqlite3.Connection], None]) -> None:
        self._before_write = action

    def write(self, changes: Sequence[Change]) -> None:
        statements = list(rows.statements(changes))
        if len(statements) > 1:
            statements = [("BEGIN", []), *statements, ("COMMIT", [])]
        with self._exclusive():
            for statement in statements:
                self._connection.execute(*statement)

    def fill(self, items: Iterable[Change]) -> None:
        self._connection.execute("PRAGMA synchronous = OFF")
        for statement in rows.statements(items):
            with self._exclusive():
                self._connection.execute(*statement)

    def end_filling(self) -> None:
        # The checkpoint syncs the database only if it has something to copy there.
        self._connection.execute("PRAGMA synchronous = FULL")
        with self._exclusive():
            self._connection.execute("PRAGMA user_version = 0")
            self._checkpoint("TRUNCATE")

    def compact(self) -> None:
        """Vacuum in steps, so others can write. Pages that they free wait for the next call."""
        with self._exclusive():
            [(free,)] = self._connection.execute("PRAGMA freelist_count")
        for _ in range(0, free, _VACUUM_PAGES):
            with self._exclusive():
                self._connection.executescript(f"PRAGMA incremental_vacuum({_VACUUM_PAGES})")
        with self._exclusive():
            self._checkpoint("TRUNCATE")

    def close(self) -> None:
        if self in _open_writers:
            with self._next, self._busy:
                _open_writers.remove(self)
                self._connection.close()

    def disown(self) -> None:
        """Keep a forked child from closing the connection, which would delete the parent's log.

        At exit the interpreter closes whatever has no reference left, so this leaks a reference.
        """
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._connection))
        _open_writers.remove(self)
        self._failure = sqlite3.OperationalError("it belongs to the parent of this process")

    @contextmanager
    def turn(self) -> Iterator[sqlite3.Connection]:
        # Python's locks are not fair. A waiting thread keeps `_next` locked, so none overtakes it.
        with self._next:
            self._busy.acquire()
        try:
            yield self._connection
        finally:
            self._busy.release()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self.turn():
            if self._failure is not None:
                raise self._failure
            self._before_write(self._connection)
            self._failure = sqlite3.OperationalError(
                "an earlier write failed, so it must be reopened"
            )
            try:
                with as_os_errors():
                    if self._log.stat().st_size > self._log_limit:
                        self._checkpoint("RESTART")
                    yield
                self._failure = None
            except OSError as error:
                self._failure = error
                raise
            finally:
                if self._failure is not None:
                    with suppress(sqlite3.Error):  # Reads on this connection must not see half.
                        self._connection.rollback()

    def _checkpoint(self, mode: str) -> None:
        [(is_blocked, _, _)] = self._connection.execute(f"PRAGMA wal_checkpoint({mode})")
        # A scan may stay open for long, and must not make every commit wait.
        self._log_limit = LOG_BYTES + (self._log.stat().st_size if is_blocked else 0)


def _disown_all() -> None:
    for writer in list(_open_writers):
        writer.disown()


_open_writers: WeakSet[Writer] = WeakSet()
os.register_at_fork(after_in_child=_disown_all)
