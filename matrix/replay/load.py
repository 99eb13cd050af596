"""Load on one node's processor and disks. All of it blocks, and so runs in threads."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from matrix.replay.mesh import BLOCK

MAX_FILE_BYTES = 1 << 30
"""Larger transfers go round their file again, so a replay cannot fill the disk."""
_TERMS = [1.0 + n / 7 for n in range(10_000)]


def compute(flops: int) -> int:
    """Add doubles, one flop each, and return the number of flops done."""
    done = 0
    while done < flops:
        terms = _TERMS if flops - done >= len(_TERMS) else _TERMS[: flops - done]
        sum(terms)
        done += len(terms)
    return done


def spin(seconds: float) -> None:
    """Use this much processor time, which takes longer on a shared core."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(_TERMS)


class ScratchFiles:
    """A directory to read and write in. Its files have no names, so even a kill leaves none."""

    def __init__(self, directory: str, largest_read: int, file_bytes: int = MAX_FILE_BYTES) -> None:
        self._directory = directory
        self._file_bytes = file_bytes
        self._source_bytes = min(largest_read, file_bytes)
        if largest_read:
            with self._new_file() as descriptor:
                self._fill(descriptor, self._source_bytes)
                self._source = os.dup(descriptor)

    def write(self, size: int) -> int:
        """Write `size` bytes through to the device, and return the number written."""
        written = 0
        while written < size:
            with self._new_file() as descriptor:
                written += self._fill(descriptor, min(size - written, self._file_bytes))
        return written

    def read(self, size: int) -> int:
        """Read `size` bytes, past the cache if it can be dropped, and return the number read."""
        buffer, read = memoryview(bytearray(min(size, len(BLOCK)))), 0
        while read < size:
            if not (offset := read % self._source_bytes):
                os.posix_fadvise(self._source, 0, 0, os.POSIX_FADV_DONTNEED)
            read += os.preadv(self._source, [buffer[: size - read]], offset)
        return read

    @contextmanager
    def _new_file(self) -> Iterator[int]:
        try:
            with tempfile.TemporaryFile(buffering=0, dir=self._directory) as file:
                yield file.fileno()
        except OSError as error:
            raise OSError(f"cannot write in {self._directory}: {error.strerror}") from None

    @staticmethod
    def _fill(descriptor: int, size: int) -> int:
        written = 0
        while written < size:
            written += os.write(descriptor, BLOCK[: size - written])
        os.fsync(descriptor)
        return written
