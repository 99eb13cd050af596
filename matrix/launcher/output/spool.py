"""What has been read from a task's pipe, and when to stop reading."""

from collections.abc import Callable

from matrix.launcher.loop import Loop, clock
from matrix.launcher.output.writer import OutputWriter, Printed, SoFar, Stretch

_STALL_S = 0.05
"""A pause that is shorter is only the disk's ordinary pace."""


class Spool:
    """The output of one attempt after another: bytes while it is small, then a stretch."""

    __slots__ = ("_inline", "_inline_bytes", "_job", "_stretch", "writer")

    def __init__(self, writer: OutputWriter, job: int, inline_bytes: int) -> None:
        self.writer = writer
        self._job = job
        self._inline_bytes = inline_bytes
        self._inline = b""
        self._stretch: Stretch | None = None

    def has_room(self) -> bool:
        return self._stretch is None or self.writer.has_room(self._stretch)

    def keep(self, data: bytes) -> None:
        if self._stretch is not None:
            self.writer.add(self._stretch, data)
        elif len(self._inline) + len(data) <= self._inline_bytes:
            self._inline += data
        else:
            self._stretch = Stretch(self._job)
            self.writer.add(self._stretch, self._inline + data)

    def so_far(self) -> SoFar:
        return self._stretch.so_far() if self._stretch else SoFar(None, [self._inline])

    def cut(self) -> Printed:
        """Return what was kept since the last cut. A stretch must go to `OutputWriter.finish`."""
        output = self._stretch or self._inline
        self._inline, self._stretch = b"", None
        return output

    def discard(self) -> None:
        if self._stretch is not None:
            self.writer.drop(self._stretch)
        self._inline, self._stretch = b"", None


class PipeWatch:
    """Has a pipe read only while its spool has room. Otherwise the task blocks on it."""

    __slots__ = ("_fd", "_loop", "_paused_at", "_read", "_spool", "_stalled_s")

    def __init__(self, loop: Loop, fd: int, spool: Spool, read: Callable[[], None]) -> None:
        self._loop, self._fd, self._spool, self._read = loop, fd, spool, read
        self._paused_at: float | None = None
        self._stalled_s = 0.0
        self._resume()

    def take_stalled_s(self) -> float:
        """For how long the file system has held the task up since the last call."""
        stalled_s, self._stalled_s = self._stalled_s, 0.0
        if self._paused_at is not None:
            since, self._paused_at = self._paused_at, clock()
            stalled_s += max(self._paused_at - since, _STALL_S)
        return stalled_s

    def close(self) -> None:
        if self._paused_at is not None:
            self._spool.writer.forget(self._resume)
        else:
            self._loop.forget(self._fd)

    def _resume(self) -> None:
        if self._paused_at is not None and (paused_s := clock() - self._paused_at) >= _STALL_S:
            self._stalled_s += paused_s
        self._paused_at = None
        self._loop.watch(self._fd, self._on_readable)

    def _on_readable(self) -> None:
        if self._spool.has_room():
            self._read()
        else:
            self._paused_at = clock()
            self._loop.forget(self._fd)
            self._spool.writer.after_next_write(self._resume)
