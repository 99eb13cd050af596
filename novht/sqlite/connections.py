"""Creates the database, and connects to it."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from novht import files
from novht.errors import Damage
from novht.sqlite import rows, wal
from novht.sqlite.causes import as_os_errors

_SHARED = "vfs=unix-excl"
"""This VFS keeps the log's index in the process's memory, and not in a mapped file."""
_LOCKLESS, _ALONE = "vfs=unix-none", "locking_mode = EXCLUSIVE"
"""With no locks, EXCLUSIVE only keeps the log's index in the connection's memory."""


def create_if_missing(directory: Path) -> None:
    """The database is renamed into place, so one that is empty or incomplete has been damaged."""
    if not files.is_sqlite(directory, names := os.listdir(directory)):
        with _whole_or_absent(directory / "draft.sqlite") as draft:
            draft.write_bytes(b"")
            pragmas = _ALONE, "synchronous = OFF", "journal_mode = OFF"
            with closing(_connect(draft, _LOCKLESS, *pragmas)) as new, as_os_errors():
                new.executescript(
                    f"PRAGMA auto_vacuum = INCREMENTAL; {rows.SCHEMA} PRAGMA journal_mode = WAL;"
                )
            files.sync(draft)
            draft.rename(directory / files.DATABASE)
    if files.CURRENT not in names:
        with _whole_or_absent(directory / files.CURRENT) as current:
            current.write_bytes(files.NOT_LEVELDB)
            files.sync(current)
            files.sync(directory)


@contextmanager
def _whole_or_absent(path: Path) -> Iterator[Path]:
    try:
        yield path
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def writer(directory: Path, log_bytes: int, wait_ms: int, *, has_locks: bool) -> sqlite3.Connection:
    database = _database(directory)
    (directory / files.WAL).touch()  # If SQLite cannot create it, it does not say why.
    return _connect(
        database,
        f"mode=rw&{_SHARED if has_locks else _LOCKLESS}",
        "locking_mode = NORMAL" if has_locks else _ALONE,
        "synchronous = FULL",
        "secure_delete = OFF",  # Some builds overwrite whatever is removed.
        "wal_autocheckpoint = 0",  # Automatic checkpoints hide errors, and readers starve them.
        f"journal_size_limit = {log_bytes}",
        f"busy_timeout = {wait_ms}",
    )


def reader(directory: Path) -> sqlite3.Connection:
    """A reader in the writer's process. `unix-excl` would treat `mode=ro` as another process."""
    return _connect(_database(directory), f"mode=rw&{_SHARED}")


def snapshot(directory: Path) -> sqlite3.Connection:
    """Even a read-only connection creates a missing log, and deletes one that has no commit."""
    database = _database(directory)
    if not wal.has_commit(directory / files.WAL):
        return _connect(database, "immutable=1")
    return _connect(database, f"mode=ro&{_LOCKLESS}", _ALONE, "synchronous = OFF")


def _database(directory: Path) -> Path:
    """SQLite would take an empty file for a new database, and delete its log."""
    path = directory / files.DATABASE
    if not path.exists() or path.stat().st_size == 0:
        raise Damage(f"its file {path.name} is missing or empty")
    return path


def _connect(path: Path, options: str, *pragmas: str) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?{options}"
    connection = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
    try:
        with as_os_errors():
            for pragma in (*pragmas, "cell_size_check = ON", "temp_store = MEMORY"):
                connection.execute(f"PRAGMA {pragma}").fetchall()
    except BaseException:
        connection.close()
        raise
    return connection
