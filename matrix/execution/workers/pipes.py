"""The launcher's ends of the pipes and the socket that it shares with a worker."""

import fcntl
import os
import socket
import sys
import termios
from collections.abc import Callable
from contextlib import ExitStack

from matrix.execution.channel import Frames, frame
from matrix.execution.loop import Loop
from matrix.execution.output import BlobFile
from matrix.execution.workers.wire import Pipes, Result
from matrix.model.launching import Attempt
from matrix.model.outcome import INLINE_BYTES, Output

EXTRA_DESCRIPTORS = 5
"""What a worker needs beyond a command."""


class Pipe:
    """The launcher keeps both ends, so it meets neither an end-of-file nor a SIGPIPE."""

    def __init__(self, closing: ExitStack, *, writes_block: bool = False) -> None:
        self.reader, self.writer = os.pipe()
        closing.callback(os.close, self.reader)
        closing.callback(os.close, self.writer)
        os.set_blocking(self.reader, False)
        os.set_blocking(self.writer, writes_block)

    def __len__(self) -> int:
        return int.from_bytes(fcntl.ioctl(self.reader, termios.FIONREAD, bytes(4)), sys.byteorder)

    def read(self, limit: int) -> bytes:
        try:
            return os.read(self.reader, limit)
        except BlockingIOError:
            return b""


class Stream:
    """Standard output or error, collected for one call after another."""

    def __init__(self, closing: ExitStack, blob_dir: bytes, *, kept: bool) -> None:
        self.pipe = Pipe(closing, writes_block=True)
        self._blob_dir = blob_dir
        self._kept = kept
        self._inline = b""
        self._blob: BlobFile | None = None
        closing.callback(self.discard)

    def keep(self, data: bytes, call: Attempt) -> None:
        if not self._kept:
            return
        if self._blob is not None:
            self._blob.append(data)
        elif len(self._inline) + len(data) <= INLINE_BYTES:
            self._inline += data
        else:
            self._blob = BlobFile(self._blob_dir, call)
            self._blob.append(self._inline + data)

    def cut(self) -> Output:
        """What was kept since the last cut."""
        output = self._inline if self._blob is None else self._blob.close()
        self._inline, self._blob = b"", None
        return output

    def discard(self) -> None:
        if self._blob is not None:
            self._blob.remove()
        self.cut()


class Line:
    """The socket. It never blocks, and a worker's death is left for the supervisor to notice."""

    def __init__(self, closing: ExitStack, loop: Loop, on_word: Callable[[bytes], None]) -> None:
        self._socket, self.theirs = map(closing.enter_context, socket.socketpair())
        self._socket.setblocking(False)
        self._fd = self._socket.fileno()
        self._loop = loop
        self._on_word = on_word
        self._unsent = bytearray()
        self._congested = False
        self._open = True
        loop.watch(self._fd, self._on_ready)
        closing.callback(self.hang_up)

    def introduce(self, pipes: Pipes, setup: bytes) -> None:
        socket.send_fds(self._socket, [b"\0"], pipes)
        self.send(frame(setup))

    def send(self, data: bytes) -> None:
        if not self._open:
            return
        self._unsent += data
        try:
            del self._unsent[: os.write(self._fd, self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()
        if self._congested != bool(self._unsent):
            self._congested = not self._congested
            self._loop.watch_writable(self._fd, self._congested)

    def hang_up(self) -> None:
        if self._open:
            self._open = False
            self._loop.forget(self._fd)
            self._socket.shutdown(socket.SHUT_RDWR)

    def _on_ready(self) -> None:
        if self._congested:
            self.send(b"")
        try:
            word = os.read(self._fd, 1)
        except BlockingIOError:
            return
        except ConnectionError:
            word = b""
        if word:
            self._on_word(word)
        else:
            self.hang_up()


class Results:
    def __init__(self, closing: ExitStack) -> None:
        self.pipe = Pipe(closing)
        self._frames: Frames[Result] = Frames(Result)
        self._capacity = fcntl.fcntl(self.pipe.reader, fcntl.F_GETPIPE_SZ)

    def read(self) -> list[Result]:
        """All that are complete."""
        return self._frames.feed(self.pipe.read(self._capacity))
