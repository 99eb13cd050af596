"""Where a task's standard output and error go."""

import os
from contextlib import suppress

from matrix.launcher.errors import start_error
from matrix.launcher.loop import Loop
from matrix.launcher.process import linux
from matrix.model.launcher_messages import Attempt
from matrix.model.outcome import OutputFile, TaskOutput


class Capture:
    """Collects one stream of a command through a pipe.

    The launcher keeps the writing end open too. An attempt ends when its processes do, so an
    end-of-file would tell nothing and cost a wake-up.
    """

    __slots__ = ("_attempt", "_loop", "_reader", "_spool", "writer")

    def __init__(self, loop: Loop, spool: "Spool", attempt: Attempt) -> None:
        self._reader, self.writer = os.pipe()
        self._loop = loop
        self._spool = spool
        self._attempt = attempt
        os.set_blocking(self._reader, False)
        loop.watch(self._reader, self._read)

    def pipe_name(self) -> str:
        """The pipe's name, as /proc shows it for any process that has it open."""
        return os.readlink(f"/proc/self/fd/{self._reader}")

    def take(self, last_line: bytes = b"") -> TaskOutput:
        """Return everything written so far, and then our own last line."""
        self._read()
        if last_line:
            self._spool.keep(last_line, self._attempt)
        return self._spool.cut()

    def pass_to(self, attempt: Attempt) -> None:
        """Reuse the pipe for a new attempt. The last one may have made it non-blocking."""
        os.set_blocking(self.writer, True)
        self._spool.discard()
        self._attempt = attempt

    def close(self) -> None:
        self._spool.discard()
        self._loop.forget(self._reader)
        os.close(self._reader)
        os.close(self.writer)

    def _read(self) -> None:
        # Only what is there now, so that a flood starves neither other tasks nor the lease.
        if count := linux.unread_bytes(self._reader):
            self._spool.keep(read_pipe(self._reader, count), self._attempt)


def read_pipe(fd: int, count: int) -> bytes:
    """Read `count` bytes, unless another reader is quicker.

    One read may not do: after a writer has set O_DIRECT, each gives a single packet.
    """
    parts = []
    with suppress(BlockingIOError):
        while count:
            parts.append(os.read(fd, count))
            count -= len(parts[-1])
    return b"".join(parts)


class Spool:
    """The output of one attempt after another: in memory while it is small, then in a file."""

    __slots__ = ("_directory", "_file", "_inline", "_inline_bytes")

    def __init__(self, directory: bytes, inline_bytes: int) -> None:
        self._directory = directory
        self._inline_bytes = inline_bytes
        self._inline = b""
        self._file: _OutputFileWriter | None = None

    def keep(self, data: bytes, attempt: Attempt) -> None:
        if self._file is not None:
            self._file.append(data)
        elif len(self._inline) + len(data) <= self._inline_bytes:
            self._inline += data
        else:
            self._file = _OutputFileWriter(self._directory, attempt)
            self._file.append(self._inline + data)

    def cut(self) -> TaskOutput:
        """Return what was kept since the last cut."""
        output = self._inline if self._file is None else self._file.close()
        self._inline, self._file = b"", None
        return output

    def discard(self) -> None:
        if self._file is not None:
            self._file.remove()
        self._inline, self._file = b"", None


class _OutputFileWriter:
    """Writes an output file, which has all that was appended, or a prefix if the disk refused."""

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
            # Give up for good: a later write that succeeded would leave a gap that no reader could
            # see.
            self.close()

    def close(self) -> OutputFile:
        if self._fd is not None:
            # A network file system may report a full disk only now.
            with suppress(OSError):
                os.close(self._fd)
            self._fd = None
        return OutputFile(self._name, self._size)

    def remove(self) -> None:
        self.close()
        with suppress(OSError):
            os.unlink(self._path)


def open_file(path: bytes, *, empty: bool, shared: bool) -> int:
    """Open a file for a task to write to directly. Other launchers open a `shared` one too."""
    flags = (os.O_TRUNC if empty else 0) | (os.O_APPEND if shared else 0)
    try:
        # Without O_NONBLOCK, a FIFO that nobody reads would stop the launcher.
        fd = _create(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
    except (OSError, ValueError) as error:
        raise start_error(error, "write to", path) from error
    os.set_blocking(fd, True)
    return fd


def _create(path: bytes, flags: int) -> int:
    flags |= os.O_WRONLY | os.O_CREAT
    try:
        return os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, flags, 0o666)
