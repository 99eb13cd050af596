"""Where a task's standard output and error go."""

import fcntl
import os
from contextlib import suppress

from matrix.execution.errors import blame
from matrix.execution.loop import Loop
from matrix.model.launching import Attempt
from matrix.model.outcome import Blob, Output

_READ_BYTES = 64 * 1024


class Capture:
    """Collects one stream through a pipe: in memory while it is small, then in a blob.

    The launcher keeps the writing end open too. An attempt ends when its processes do, so an
    end-of-file would tell nothing and cost a wake-up.
    """

    __slots__ = (
        "_attempt",
        "_blob",
        "_directory",
        "_inline",
        "_limit",
        "_loop",
        "_reader",
        "writer",
    )

    def __init__(self, loop: Loop, directory: bytes, attempt: Attempt, inline_bytes: int) -> None:
        self._reader, self.writer = os.pipe()
        self._loop = loop
        self._directory = directory
        self._attempt = attempt
        self._limit = inline_bytes
        self._inline = b""
        self._blob: BlobFile | None = None
        fcntl.fcntl(self._reader, fcntl.F_SETFL, os.O_NONBLOCK)
        loop.watch(self._reader, self._on_readable)

    def pipe_name(self) -> str:
        """As /proc shows it for any process that holds the pipe."""
        return os.readlink(f"/proc/self/fd/{self._reader}")

    def close(self, last_line: bytes = b"") -> Output:
        os.close(self.writer)
        output = self.take(last_line)
        self._loop.forget(self._reader)
        os.close(self._reader)
        return output

    def take(self, last_line: bytes = b"") -> Output:
        """Everything written so far, and then our own last line."""
        # At most one pipeful more: a process outside the attempt may have been handed the pipe.
        if self._read(_READ_BYTES) == _READ_BYTES:
            self._read(fcntl.fcntl(self._reader, fcntl.F_GETPIPE_SZ))
        if last_line:
            self._keep(last_line)
        return self._inline if self._blob is None else self._blob.close()

    def pass_to(self, attempt: Attempt) -> None:
        """Begin anew on the same pipe, which the last attempt may have made non-blocking."""
        fcntl.fcntl(self.writer, fcntl.F_SETFL, 0)
        self._attempt, self._inline, self._blob = attempt, b"", None

    def discard(self) -> None:
        self.close()
        if self._blob is not None:
            self._blob.remove()

    def _on_readable(self) -> None:
        # One read a turn, so that a flood starves neither other tasks nor the lease.
        self._read(_READ_BYTES)

    def _read(self, limit: int) -> int:
        try:
            data = os.read(self._reader, limit)
        except BlockingIOError:
            return 0
        self._keep(data)
        return len(data)

    def _keep(self, data: bytes) -> None:
        if self._blob is not None:
            self._blob.append(data)
        elif len(self._inline) + len(data) <= self._limit:
            self._inline += data
        else:
            self._blob = BlobFile(self._directory, self._attempt)
            self._blob.append(self._inline + data)


class BlobFile:
    """Holds a prefix of what was appended: all of it, unless the disk refused some."""

    def __init__(self, directory: bytes, attempt: Attempt) -> None:
        # After a fault or a retry, an attempt with the same number may run on another node.
        self._name = f"{attempt.index}.{attempt.number}.{os.urandom(8).hex()}"
        self._path = os.path.join(directory, self._name.encode())
        self._size = 0
        self._fd: int | None = None
        with suppress(OSError):
            self._fd = _create(self._path, os.O_EXCL)

    def append(self, data: bytes) -> None:
        self._size += len(data)
        try:
            while data and self._fd is not None:
                data = data[os.write(self._fd, data) :]
        except OSError:
            # For good: a later write that succeeded would leave a gap that no reader could see.
            self.close()

    def close(self) -> Blob:
        if self._fd is not None:
            # A network file system may report a full disk only now.
            with suppress(OSError):
                os.close(self._fd)
            self._fd = None
        return Blob(self._name, self._size)

    def remove(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)


def open_file(path: bytes, *, empty: bool, shared: bool) -> int:
    """A file for a task to write to directly. A `shared` one is opened by other launchers too."""
    flags = (os.O_TRUNC if empty else 0) | (os.O_APPEND if shared else 0)
    try:
        # Without O_NONBLOCK, a FIFO that nobody reads would stop the launcher.
        fd = _create(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
    except (OSError, ValueError) as error:
        raise blame(error, "write to", path) from error
    os.set_blocking(fd, True)
    return fd


def _create(path: bytes, flags: int) -> int:
    flags |= os.O_WRONLY | os.O_CREAT
    try:
        return os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, flags, 0o666)
