"""Copies a store that its owner may be writing, with no lock, no write and no engine.

Between two changes of its *signature*, a store only grows in ways that a copy tolerates:

- LevelDB appends to its logs, and never changes a table. It deletes a file only after it has
  added to its manifest, or replaced it.
- SQLite appends to its log, and copies pages from there into the database. So a log that is read
  after the database has every page that changed meanwhile. It gets a new header when it restarts.
"""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from novht import files, scratch

_TRIES = 5
_WAL_HEADER_BYTES = 32
_TABLES = (".ldb", ".sst")
_GONE = (errno.ENOENT, errno.ESTALE)


class Changed(OSError):
    """What was read may not fit together."""

    def __init__(self) -> None:
        super().__init__("it changed while it was being copied")


@contextmanager
def files_to_copy(directory: Path) -> Iterator[list[Path]]:
    """Copy these in order. Unless the block's end raises, they have every earlier commit.

    Whoever deletes the store must rename it first: half a store may look like a whole one.
    """
    before = _signature(directory)
    # The floor comes first, as it must be no later than the rest, and SQLite's log last.
    names = sorted(
        filter(files.has_contents, os.listdir(directory)),
        key=lambda name: (name != files.FLOOR, name == files.WAL),
    )
    try:
        yield [directory / name for name in names]
    except OSError as error:
        if error.errno in _GONE:
            raise Changed from error
        raise
    if _signature(directory) != before:
        raise Changed


def mirrored(source: Path) -> AbstractContextManager[Path]:
    """A scratch copy, for reading.

    LevelDB's tables are only linked. If the owner deletes one, a read that needs it fails.
    """
    return scratch.wherever_it_fits(lambda target: nullcontext(_mirror(source, target)))


def _mirror(source: Path, target: Path) -> Path:
    for _ in range(_TRIES):
        with suppress(Changed):
            with files_to_copy(source) as paths:
                for path in paths:
                    copy = os.symlink if path.suffix in _TABLES else shutil.copyfile
                    copy(path, target / path.name)
            return target
        for path in list(target.iterdir()):
            path.unlink()
    raise Changed


def _signature(directory: Path) -> object:
    """Each file is opened anew, as NFS shows another host's writes only then."""
    if files.is_sqlite(directory, names := os.listdir(directory)):
        if len(header := _head(directory / files.WAL, _WAL_HEADER_BYTES)) == _WAL_HEADER_BYTES:
            return header
        # A log may come and go meanwhile. Its commits raise the floor, and change the database.
        return files.read_floor(directory), _version(directory / files.DATABASE)
    current = _head(directory / files.CURRENT, 64)
    manifests = (name for name in names if name.startswith(files.MANIFEST))
    return current, {name: _version(directory / name) for name in manifests}


def _head(path: Path, size: int) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(size)
    return b""


def _version(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        return status.st_size, status.st_mtime_ns
    return None
