"""The launcher's ends of the pipes and the socket that it shares with a worker."""

import fcntl
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack

from matrix.launcher.framing import Frames
from matrix.launcher.loop import BufferedSocket, Loop
from matrix.launcher.output.spool import Spool
from matrix.launcher.process import linux
from matrix.launcher.workers.protocol import CallResult, WorkerDescriptors
from matrix.model.outcome import INLINE_BYTES

EXTRA_DESCRIPTORS = 8
"""How many descriptors a worker needs beyond a command. Two are an ended call's output files."""


class WorkerPipe:
    """A pipe of which the launcher keeps both ends, so it meets no end-of-file and no SIGPIPE."""

    def __init__(self, closing: ExitStack, *, writes_block: bool = False) -> None:
        self.reader, self.writer = os.pipe()
        closing.callback(os.close, self.reader)
        closing.callback(os.close, self.writer)
        os.set_blocking(self.reader, False)
        os.set_blocking(self.writer, writes_block)

    def unread_bytes(self) -> int:
        return linux.unread_bytes(self.reader)

    def read(self, limit: int) -> bytes:
        try:
            return os.read(self.reader, limit)
        except BlockingIOError:
            return b""


class OutputPipe:
    """A worker's standard output or error, collected for one call after another."""

    def __init__(self, closing: ExitStack, spool: Spool, *, kept: bool) -> None:
        self.pipe = WorkerPipe(closing, writes_block=True)
        self.spool = spool
        self._kept = kept
        closing.callback(self.spool.discard)

    def keep(self, data: bytes) -> None:
        if self._kept:
            self.spool.keep(data)


class WorkerSocket:
    """The socket to a worker. The worker's death is left for the supervisor to notice."""

    def __init__(self, closing: ExitStack, loop: Loop, on_byte: Callable[[bytes], None]) -> None:
        self._socket, self.theirs = map(closing.enter_context, socket.socketpair())
        self._buffered = BufferedSocket(loop, self._socket.fileno(), self._on_data)
        self._on_byte = on_byte
        closing.callback(self.hang_up)

    def send_pipes(self, pipes: WorkerDescriptors) -> None:
        socket.send_fds(self._socket, [b"\0"], [fd for fd in pipes if fd >= 0])

    def send(self, data: bytes) -> None:
        self._buffered.send(data)

    def hang_up(self) -> None:
        self._buffered.stop()
        self._socket.shutdown(socket.SHUT_RDWR)

    def _on_data(self, data: bytes) -> None:
        for at in range(len(data)):
            self._on_byte(data[at : at + 1])
        if not data:
            self.hang_up()


class LastLog:
    """A Python that was built for an old C library cannot make the file, and does without."""

    def __init__(self, closing: ExitStack) -> None:
        self.fd = -1
        if hasattr(os, "memfd_create"):
            self.fd = os.memfd_create("matrix-log")
            closing.callback(os.close, self.fd)

    def read(self) -> bytes | None:
        return (self.fd >= 0 and os.pread(self.fd, INLINE_BYTES, 0)) or None


class ResultPipe:
    def __init__(self, closing: ExitStack) -> None:
        self.pipe = WorkerPipe(closing)
        self._frames: Frames[CallResult] = Frames(CallResult)
        self._capacity = fcntl.fcntl(self.pipe.reader, fcntl.F_GETPIPE_SZ)

    def read(self) -> list[CallResult]:
        """All the results that have arrived whole."""
        return self._frames.feed(self.pipe.read(self._capacity))
