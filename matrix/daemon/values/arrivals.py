"""Copies of value files that are on their way to this host."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from matrix.daemon.values.folder import sync_value
from matrix.model.values import ValueFile

HEADROOM_BYTES = 16 << 20
"""A copy leaves this much of the disk free: a node whose store finds none stops."""
UNSYNCED_BYTES = 32 << 20
"""A durable copy is synced in steps, as its server answers nobody meanwhile."""


def open_to_extend(partial: Path) -> BinaryIO:
    """It is never cut short, so whoever else writes it puts the same bytes in the same places."""
    # No further up: a cluster directory that was deleted must stay so.
    for folder in partial.parent.parent, partial.parent:
        folder.mkdir(mode=0o700, exist_ok=True)
    file = open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "wb")  # noqa: SIM115
    file.seek(0, os.SEEK_END)
    return file


def sync_open(file: BinaryIO) -> None:
    """Call it before the copy gets its name: after a power cut, any named copy may be kept."""
    file.flush()
    os.fsync(file.fileno())


def require_room(path: Path, size: int) -> None:
    if shutil.disk_usage(path.parent).free < size + HEADROOM_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))


class Arrival:
    """A copy that a server is given block by block, by any number of senders."""

    def __init__(self, path: Path, file: ValueFile, node: str) -> None:
        self._path = path
        self._size, self._is_durable = file.size, file.is_durable
        self._synced = 0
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
            if self._is_durable and offset - self._synced >= UNSYNCED_BYTES:
                sync_open(self._file)
                self._synced = offset

    def finish(self) -> None:
        if self._is_durable:
            sync_open(self._file)
        self._file.close()
        self._partial.replace(self._path)
        if self._is_durable:
            sync_value(self._path)

    def abandon(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            self._partial.unlink()
