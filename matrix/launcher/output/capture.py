"""The pipe through which a command's stream is kept."""

import os
from contextlib import suppress
from functools import partial

from matrix.launcher.loop import Loop
from matrix.launcher.output.spool import PipeWatch, Spool
from matrix.launcher.output.writer import Printed
from matrix.launcher.process import linux


class Capture:
    """Collects one stream of a command through a pipe.

    The launcher keeps the writing end open too. An attempt ends when its processes do, so an
    end-of-file would tell nothing and cost a wake-up.
    """

    __slots__ = ("_reader", "_watch", "spool", "writer")

    def __init__(self, loop: Loop, spool: Spool) -> None:
        self._reader, self.writer = os.pipe()
        self.spool = spool
        os.set_blocking(self._reader, False)
        self._watch = PipeWatch(loop, self._reader, spool, partial(_read, self._reader, spool))

    def pipe_name(self) -> str:
        """The pipe's name, as /proc shows it for any process that has it open."""
        return os.readlink(f"/proc/self/fd/{self._reader}")

    def take(self, last_line: bytes = b"") -> Printed:
        """Return everything written so far, and then our own last line."""
        _read(self._reader, self.spool)
        if last_line:
            self.spool.keep(last_line)
        return self.spool.cut()

    def take_stalled_s(self) -> float:
        return self._watch.take_stalled_s()

    def reuse(self) -> None:
        """Reuse the pipe for a new attempt. The last one may have made it non-blocking."""
        os.set_blocking(self.writer, True)
        self.spool.discard()

    def close(self) -> None:
        self.spool.discard()
        self._watch.close()
        os.close(self._reader)
        os.close(self.writer)


def _read(fd: int, spool: Spool) -> None:
    # Only what is there now, so that a flood starves neither other tasks nor the lease.
    if count := linux.unread_bytes(fd):
        spool.keep(read_pipe(fd, count))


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
