"""A store's directory, handled without its engine: its format, and the files that novht adds."""

import os
import re
from contextlib import suppress
from io import FileIO
from pathlib import Path

CURRENT = "CURRENT"
"""LevelDB opens the file that this one names. Without it, LevelDB would begin a new store."""
MANIFEST = "MANIFEST-"
DATABASE = "novht.sqlite"
WAL = f"{DATABASE}-wal"
NOT_LEVELDB = b" (this store has format 2: use the release that wrote it, or a later one)\n"
"""CURRENT in an SQLite store. A release that knows only LevelDB fails on it, and quotes it."""
FLOOR = "FLOOR"

_FAILED = "FAILED"
_TABLE_OR_LOG = re.compile(r"\d+\.(ldb|sst|log)")


def is_sqlite(directory: Path, names: list[str]) -> bool:
    """Any one file of the store is enough, so a store that has lost some is not created anew."""
    if DATABASE in names or WAL in names:
        return True
    is_only_current = CURRENT in names and not any(name.startswith(MANIFEST) for name in names)
    return is_only_current and (directory / CURRENT).read_bytes() == NOT_LEVELDB


def is_leveldb(names: list[str]) -> bool:
    """Ask `is_sqlite` first: an SQLite store has a CURRENT file too."""
    return CURRENT in names or any(map(_TABLE_OR_LOG.fullmatch, names))


def has_contents(name: str) -> bool:
    """Whether a copy of the store needs this file."""
    is_named = name in (CURRENT, DATABASE, WAL, FLOOR, _FAILED)
    return is_named or name.startswith(MANIFEST) or bool(_TABLE_OR_LOG.fullmatch(name))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def copy(source: Path, target: Path) -> None:
    import shutil

    sync(shutil.copyfile(source, target))


def mark_failed(directory: Path) -> None:
    """Record that the store has failed while it was open, and so may be damaged."""
    with suppress(OSError):
        (directory / _FAILED).touch()


def has_failed(directory: Path) -> bool:
    return (directory / _FAILED).exists()


def read_floor(directory: Path) -> int:
    """The number of a commit that the store is known to have reached, or -1."""
    try:
        return int((directory / FLOOR).read_bytes())
    except (FileNotFoundError, ValueError):
        return -1


def _without_truncating(path: str, flags: int) -> int:
    """On a full disk, a file that has given up its block may not get another."""
    return os.open(path, flags & ~os.O_TRUNC, 0o666)


class FloorFile:
    """Records the floor: a lower bound on the number of the store's last commit.

    A write needs no sync and may fail, since an old or missing floor is still a lower bound.
    The file stays open, because NFS sends a file to its server at each close.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / FLOOR
        self._file: FileIO | None = None

    def raise_to(self, commit: int) -> None:
        with suppress(OSError):
            self._file = self._file or FileIO(self._path, "w", opener=_without_truncating)
            os.pwrite(self._file.fileno(), b"%20d" % commit, 0)

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
