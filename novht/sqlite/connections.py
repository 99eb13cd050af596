"""Creates the database, and connects to it."""

import sqlite3
from contextlib import closing
from pathlib import Path

from novht import files
from novht.errors import Damage
from novht.sqlite import rows, wal

_SHARED = "vfs=unix-excl"
"""This VFS keeps the log's index in the process's memory, and not in a mapped file."""


def create_if_missing(directory: Path) -> None:
    """The database is renamed into place, so one that is empty or incomplete has been damaged."""
    if not files.is_sqlite(directory):
        draft = directory / "draft.sqlite"
        draft.unlink(missing_ok=True)
        with closing(_connect(draft, _SHARED, "synchronous = OFF", "journal_mode = OFF")) as new:
            new.executescript(
                f"PRAGMA auto_vacuum = INCREMENTAL; {rows.SCHEMA} PRAGMA journal_mode = WAL;"
            )
        files.sync(draft)
        draft.rename(directory / files.DATABASE)
    if not (current := directory / files.CURRENT).exists():
        current.write_bytes(files.NOT_LEVELDB)
        files.sync(current)
        files.sync(directory)


def writer(directory: Path, log_bytes: int, wait_ms: int) -> sqlite3.Connection:
    return _connect(
        _database(directory),
        f"mode=rw&{_SHARED}",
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
    # With no locks, EXCLUSIVE only keeps the log's index in memory.
    options = "mode=ro&vfs=unix-none"
    return _connect(database, options, "locking_mode = EXCLUSIVE", "synchronous = OFF")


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
        for pragma in (*pragmas, "cell_size_check = ON", "temp_store = MEMORY"):
            connection.execute(f"PRAGMA {pragma}").fetchall()
    except BaseException:
        connection.close()
        raise
    return connection
