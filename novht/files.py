"""A store's directory, handled without its engine: its lock, its format and its FLOOR file."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

CURRENT = "CURRENT"
"""LevelDB opens the file that this one names. Without it, LevelDB would begin a new store."""
DATABASE = "novht.sqlite"
WAL = f"{DATABASE}-wal"
NOT_LEVELDB = b" (this store has format 2: use the release that wrote it, or a later one)\n"
"""CURRENT in an SQLite store. A release that knows only LevelDB fails on it, and quotes it."""

_FLOOR = "FLOOR"
_locked_paths: set[Path] = set()
"""A process may take an fcntl lock twice, and loses it by closing any descriptor of the file."""
_locked_paths_guard = threading.Lock()


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Let one Store at a time open a directory, by the lock that LevelDB also takes."""
    path = directory.resolve() / "LOCK"
    with _locked_paths_guard:
        if path in _locked_paths:
            raise OSError("this process holds its lock already")
        _locked_paths.add(path)
    try:
        with path.open("ab") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError) as error:
                raise OSError("another process holds its lock") from error
            yield
    finally:
        _locked_paths.remove(path)


def is_sqlite(directory: Path) -> bool:
    """Any one file of the store is enough, so a store that has lost some is not created anew."""
    names = os.listdir(directory)
    if DATABASE in names or WAL in names:
        return True
    return CURRENT in names and (directory / CURRENT).read_bytes() == NOT_LEVELDB


def is_leveldb(directory: Path) -> bool:
    """Ask `is_sqlite` first: an SQLite store has a CURRENT file too."""
    return any(
        file.name == CURRENT or (file.suffix in (".ldb", ".log") and file.stem.isdigit())
        for file in directory.iterdir()
    )


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_floor(directory: Path) -> int:
    """The number of a commit that the store is known to have reached, or -1."""
    try:
        return int((directory / _FLOOR).read_bytes())
    except (FileNotFoundError, ValueError):
        return -1


class FloorFile:
    """Records the floor: a lower bound on the number of the store's last commit.

    A write needs no sync and may fail, since an old or missing floor is still a lower bound.
    The file stays open, because NFS sends a file to its server at each close.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / _FLOOR
        self._file: FileIO | None = None

    def raise_to(self, commit: int) -> None:
        with suppress(OSError):
            self._file = self._file or FileIO(self._path, "w")
            os.pwrite(self._file.fileno(), b"%20d" % commit, 0)

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
