"""Gives tasks' output in lines as it comes, each byte once.

A stream begins in excerpts from its node, and goes on from the same byte in the attempt's record.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter

from matrix.client.query.follow import follow
from matrix.client.query.live_output import OutputWatch
from matrix.client.query.reader import JobReader, TaskRecord
from matrix.client.query.selection import locate
from matrix.client.session import Session
from matrix.model.errors import InputError
from matrix.model.live_output import ANSWER_BYTES, Descriptor, Excerpt, last_lines
from matrix.model.records import Result

EVERY_S = 0.2
LONGEST_LINE = 1 << 20
"""An unfinished line is printed once it has this many bytes."""
_RANKS_START_S = 0.25
"""An attempt's recorded start is that of its last rank."""
_RECORD_S = 2.0
"""How long to wait for an attempt's record. The next attempt may be running before it is there."""
_ORDER = attrgetter("index", "number", "piece", "stream")

Emit = Callable[[TaskRecord, int, Descriptor, bytes], None]
"""Is given a task, the number of its attempt, a stream, and lines."""


@dataclass
class _Cursor:
    position: int = 0
    unfinished: bytes = b""
    """The start of a line, which has been read and not printed."""


@dataclass
class FollowedStream:
    """Of one piece of one attempt."""

    task: TaskRecord
    number: int
    piece: int
    descriptor: Descriptor
    node: str
    path: bytes | None = None
    cursor: _Cursor = field(default_factory=_Cursor)
    problem: str | None = None
    seen_at: float = 0.0

    def start_in(self, size: int, most_bytes: int | None) -> int:
        return max(self.cursor.position, 0 if most_bytes is None else size - most_bytes)

    def is_of(self, result: Result) -> bool:
        """An attempt's number recurs after the loss of its node, or a restart of the cluster."""
        is_here = self.node in result.nodes[self.piece : self.piece + 1]
        had_begun = result.outcome.started <= self.seen_at + _RANKS_START_S
        return self.number == result.attempts and is_here and had_begun


class LiveLines(ABC):
    def __init__(self, reader: JobReader, watch: OutputWatch, emit: Emit) -> None:
        self.watch = watch
        self._reader = reader
        self._emit = emit
        self.in_whole_lines = True
        self._open: dict[int, dict[tuple[str, int, Descriptor], FollowedStream]] = {}
        """By index; and by node, attempt id and stream."""
        self._appended: dict[tuple[bytes, int], _Cursor] = {}
        """By path and inode."""
        self._state = lru_cache(maxsize=32)(reader.state)
        self._polled_at = 0.0

    def poll(self, session: Session, nodes: Collection[str], wait_s: float) -> list[Excerpt]:
        """Prints what is new, in index order, and returns it."""
        if session is not self.watch.session:
            self.close()  # Those attempts have ended with their cluster.
        found = self.watch.read(session, nodes, wait_s)
        excerpts = sorted(found, key=lambda one: _ORDER(one[1]))
        self._polled_at = time.monotonic()
        for node, excerpt in excerpts:
            self._on_excerpt(session, node, excerpt)
        return [excerpt for _, excerpt in excerpts]

    def finish(self, task: TaskRecord, lines: int | None = None) -> None:
        """Prints what is left of the attempt that gave the task its result.

        Of a stream that has not been seen, that is all of it, or its last `lines`.
        """
        result = task.result
        assert result is not None
        self.watch.on_result(task.index)
        seen = list(self._open.pop(task.index, {}).values())
        self._close_earlier([stream for stream in seen if not stream.is_of(result)])
        self._before_attempt(task, result.attempts)
        self._close_attempt(task, result, seen, lines)

    def close(self) -> None:
        """Prints what is left of the attempts that gave no result."""
        for index in list(self._open):
            self.abandon(index)

    def abandon(self, index: int) -> None:
        """The same, for one task."""
        self._close_earlier(list(self._open.pop(index, {}).values()))

    @abstractmethod
    def _rest(
        self, stream: FollowedStream, result: Result, most_bytes: int | None
    ) -> Iterator[bytes]:
        """What follows the stream's cursor, now that its attempt has ended."""

    @abstractmethod
    def _on_problem(self, task: TaskRecord, node: str, problem: str) -> None: ...

    def _on_restart(self, task: TaskRecord) -> None:  # noqa: B027
        """An attempt that was being printed has been closed, as another has begun."""

    def _before_attempt(self, task: TaskRecord, number: int) -> None:  # noqa: B027
        """Called before each of an attempt's streams is first printed, and before its end."""

    def _path_of(self, task: TaskRecord, stream: Descriptor) -> bytes | None:
        """The stream's file, for a watch that reads files."""
        return None

    def _close_attempt(
        self, task: TaskRecord, result: Result, seen: list[FollowedStream], lines: int | None = None
    ) -> None:
        begun = {(one.piece, one.descriptor): one for one in seen if one.is_of(result)}
        for descriptor in self.watch.query.streams:
            path = self._path_of(task, descriptor) if self.watch.query.reads_files else None
            for piece, node in enumerate(
                result.nodes[: 1 if path else 1 + len(result.more_output)]
            ):
                if stream := begun.get((piece, descriptor)):
                    self._close(stream, result)
                else:
                    which = result.attempts, piece, descriptor, node
                    self._close(FollowedStream(task, *which, path=path), result, lines)

    def _on_excerpt(self, session: Session, node: str, excerpt: Excerpt) -> None:
        streams, key = self._open.get(excerpt.index, {}), (node, excerpt.attempt, excerpt.stream)
        earlier = [
            other
            for other, one in streams.items()
            if one.number != excerpt.number or (one.piece == excerpt.piece and other[:2] != key[:2])
        ]
        if earlier:
            task = streams[earlier[0]].task
            self._close_earlier([streams.pop(other) for other in earlier])
            self._on_restart(task)
        if not (excerpt.size or excerpt.problem):
            return
        if (stream := streams.get(key)) is None:
            which = excerpt.number, excerpt.piece, excerpt.stream
            stream = FollowedStream(self._task(session, excerpt.index), *which, node, excerpt.path)
            self._before_attempt(stream.task, excerpt.number)
            self._open.setdefault(excerpt.index, {})[key] = stream
        if excerpt.problem and excerpt.problem != stream.problem:
            self._on_problem(stream.task, node, excerpt.problem)
        stream.problem, stream.seen_at = excerpt.problem, excerpt.time
        if excerpt.problem:
            return
        start = excerpt.start
        if self._share_cursor(stream, excerpt.inode):
            start = max(start, stream.cursor.position)
        data = excerpt.data[start - excerpt.start :]
        stream.cursor.position = start + len(data)
        self._add(stream, data)

    def _share_cursor(self, stream: FollowedStream, inode: int) -> bool:
        """Attempts that append to one file go on from each other, so that it is printed once."""
        if stream.path is None or not stream.task.spec.append:
            return False
        stream.cursor = self._appended.setdefault((stream.path, inode), _Cursor())
        return True

    def _task(self, session: Session, index: int) -> TaskRecord:
        reader = self._reader
        # An executor's task may start before its job's home has heard of it.
        changes = follow(session, reader, "nothing")
        while (place := locate(reader, index)) is None:
            if next(changes, None) is None:
                raise InputError(f"job {reader.id} has no task {index}")
        return reader.task(*place, self._state(place[0]), None)

    def _add(self, stream: FollowedStream, data: bytes) -> None:
        data = stream.cursor.unfinished + data
        # A carriage return ends a line of a progress bar, unless it is half of a CRLF.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if not self.in_whole_lines or len(data) - end >= LONGEST_LINE:
            end = len(data)
        stream.cursor.unfinished = data[end:]
        if end:
            self._emit(stream.task, stream.number, stream.descriptor, data[:end])

    def _close_earlier(self, streams: list[FollowedStream]) -> None:
        """These are one attempt's. Its file is not read, as that may now be the next attempt's."""
        if streams and streams[0].path is None and (attempt := self._record_of(streams)):
            self._close_attempt(streams[0].task, attempt, streams)
        for stream in streams:
            self._close(stream, None)

    def _record_of(self, streams: list[FollowedStream]) -> Result | None:
        """None if the attempt was lost with its node or its launcher."""
        task, session = streams[0].task, self.watch.session
        is_coming = session is not None and streams[0].node in session.view.by_name
        while True:
            for attempt in reversed(self._reader.attempts(task.chunk).get(task.offset, ())):
                if any(stream.is_of(attempt) for stream in streams):
                    return attempt
            if not is_coming or time.monotonic() > self._polled_at + _RECORD_S:
                return None
            time.sleep(EVERY_S / 10)

    def _close(
        self, stream: FollowedStream, result: Result | None, lines: int | None = None
    ) -> None:
        if result is not None:
            most_bytes = None if lines is None else ANSWER_BYTES
            blocks = self._rest(stream, result, most_bytes)
            for block in blocks if lines is None else [last_lines(b"".join(blocks), lines)]:
                self._add(stream, block)
        if unfinished := stream.cursor.unfinished:
            stream.cursor.unfinished = b""
            self._emit(stream.task, stream.number, stream.descriptor, unfinished)
