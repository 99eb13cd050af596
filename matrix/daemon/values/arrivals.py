"""Copies of value files that are on their way to this host."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

HEADROOM_BYTES = 16 << 20
"""A copy leaves this much of the disk free: a node whose store finds none stops."""


def open_to_extend(partial: Path) -> BinaryIO:
    """It is never cut short, so whoever else writes it puts the same bytes in the same places."""
    # No further up: a cluster directory that was deleted must stay so.
    for folder in partial.parent.parent, partial.parent:
        folder.mkdir(mode=0o700, exist_ok=True)
    file = open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "wb")  # noqa: SIM115
    file.seek(0, os.SEEK_END)
    return file


def require_room(path: Path, size: int) -> None:
    if shutil.disk_usage(path.parent).free < size + HEADROOM_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))


class Arrival:
    """A copy that a server is given block by block, by any number of senders."""

    def __init__(self, path: Path, size: int, node: str) -> None:
        self._path = path
        self._size = size
        self._partial = path.with_name(f".{path.name}.{node}")
        self._file = open_to_extend(self._partial)
        self.heard_at = 0.0

    @property
    def left(self) -> int:
        return self._size - self._file.tell()

    def add(self, offset: int, data: bytes) -> None:
        """Any block but the next is ignored."""
        if offset == self._file.tell() and len(data) <= self.left:
            self._file.write(data)

    def finish(self) -> None:
        self._file.close()
        self._partial.replace(self._path)

    def abandon(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            self._partial.unlink()
