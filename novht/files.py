"""A store's directory, handled without its engine."""

import contextlib
import os
from io import FileIO
from pathlib import Path

CURRENT = "CURRENT"
"""LevelDB opens the file that this one names. Without it, LevelDB would begin a new store."""
DATABASE = "novht.sqlite"
WAL = f"{DATABASE}-wal"
NOT_LEVELDB = b" (this store has format 2: use the release that wrote it, or a later one)\n"
"""CURRENT in an SQLite store. A release that knows only LevelDB fails on it, and quotes it."""

_FLOOR = "FLOOR"


def is_sqlite(directory: Path) -> bool:
    """Any one of its files is enough, so that a store that has lost some is not begun anew."""
    names = os.listdir(directory)
    if DATABASE in names or WAL in names:
        return True
    return CURRENT in names and (directory / CURRENT).read_bytes() == NOT_LEVELDB


def is_leveldb(directory: Path) -> bool:
    """Of a directory that holds no SQLite store."""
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


class Floor:
    """Writing it needs no sync and may fail: an old or missing floor is only a lower one.

    The file stays open, because NFS sends a file to its server at each close.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / _FLOOR
        self._file: FileIO | None = None

    def raise_to(self, commit: int) -> None:
        with contextlib.suppress(OSError):
            self._file = self._file or FileIO(self._path, "w")
            os.pwrite(self._file.fileno(), b"%20d" % commit, 0)

    def close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()
