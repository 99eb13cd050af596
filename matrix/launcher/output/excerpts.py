"""Reads what running attempts have printed, when a client asks. Nothing is prepared for that."""

import math
import os
import stat
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from matrix.launcher.errors import printable
from matrix.launcher.output.files import OutputDirectory
from matrix.launcher.output.redirects import Redirect
from matrix.launcher.output.spool import Spool
from matrix.launcher.output.writer import SoFar
from matrix.launcher.threads import waiting_to
from matrix.model.launcher_messages import Attempt, ReadExcerpts
from matrix.model.live_output import Descriptor, Excerpt, last_lines

_Read = Callable[[int, int], bytes]
"""Takes a position and a count."""
_Part = tuple[int, bytes, int]
"""Where an excerpt starts, its bytes, and the size of its stream."""


class LiveStream(NamedTuple):
    job: int
    attempt: Attempt
    stream: Descriptor
    source: Spool | Redirect


def excerpts_for(
    order: ReadExcerpts, streams: Iterable[LiveStream], directory: OutputDirectory, now: float
) -> Callable[[], list[Excerpt]]:
    """Call this on the loop, and what it returns on a thread."""
    query, sources = order.query, list[tuple[LiveStream, SoFar | bytes]]()
    for live in streams:
        if live.stream in query.streams and query.covers(live.job, live.attempt.index):
            if isinstance(live.source, Spool):
                sources.append((live, live.source.so_far()))
            elif query.reads_files and not _piece(live.attempt):  # All pieces share the file.
                sources.append((live, live.source.path))
    # The shortest first, so that the others get what those leave of their shares.
    sources.sort(key=lambda pair: pair[1].size if isinstance(pair[1], SoFar) else math.inf)
    return partial(_read_all, order, sources, directory, now)


def _read_all(
    order: ReadExcerpts,
    sources: list[tuple[LiveStream, SoFar | bytes]],
    directory: OutputDirectory,
    now: float,
) -> list[Excerpt]:
    excerpts, left = [], order.most_bytes
    for done, (live, source) in enumerate(sources):
        attempt, path = live.attempt, source if isinstance(source, bytes) else None
        position = order.query.positions.get((attempt.id, live.stream))
        choose = partial(_choose, position, order.query.last_lines, left // (len(sources) - done))
        start, data, size, problem, inode = position or 0, b"", 0, None, 0
        try:
            if isinstance(source, bytes):
                inode, (start, data, size) = _of_file(source, choose)
            else:
                start, data, size = choose(source.size, partial(source.read, directory, live.job))
        except OSError as error:
            problem = f"cannot read {printable(path or directory.path)}: {error.strerror}"
        left -= len(data)
        which = attempt.id, live.job, attempt.index, attempt.number, _piece(attempt), live.stream
        excerpts.append(Excerpt(*which, start, data, size, now, path, problem, inode))
    return excerpts


def _choose(
    position: int | None, lines: int | None, most_bytes: int, size: int, read: _Read
) -> _Part:
    if position is None and lines is not None:
        start = max(0, size - most_bytes)
        data = read(start, size - start)
        kept = last_lines(data, lines)
        return start + len(data) - len(kept), kept, size
    start = position if position and position <= size else 0  # A task may empty its own file.
    return start, read(start, min(size - start, most_bytes)), size


def _of_file(path: bytes, choose: Callable[[int, _Read], _Part]) -> tuple[int, _Part]:
    """Also returns the file's inode."""
    waiting_to("read", path)
    # Even opening a FIFO or a device may take from its reader.
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError(0, "it is not a regular file")
    with open(path, "rb") as file:
        status = os.fstat(fd := file.fileno())
        return status.st_ino, choose(status.st_size, lambda at, count: os.pread(fd, count, at))


def _piece(attempt: Attempt) -> int:
    return attempt.rank_map.here if attempt.rank_map else 0
