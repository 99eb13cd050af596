"""Prints tasks' output as it comes, for `matrix tail` and `run --line-buffer`.

A stream begins in excerpts from its node, and goes on from the same byte in the attempt's record.
"""

import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

from matrix.cli.render.pending_reasons import label
from matrix.cli.render.task_output import OutputPrinter
from matrix.cli.render.terminal import printable, say
from matrix.client.query.follow import follow
from matrix.client.query.jobs import JobReader, TaskRecord
from matrix.client.query.live_output import OutputWatch
from matrix.client.query.output import BLOCK_BYTES, STREAMS, outputs_of, size_of
from matrix.client.query.selection import select_in
from matrix.client.session import Session
from matrix.model.command import Pattern
from matrix.model.errors import InputError
from matrix.model.live_output import ANSWER_BYTES, Descriptor, Excerpt, last_lines
from matrix.model.records import Result

EVERY_S = 0.2
LONGEST_LINE = 1 << 20
"""An unfinished line is printed once it has this many bytes."""
_RANKS_START_S = 0.25
"""An attempt's recorded start is that of its last rank."""

Emit = Callable[[TaskRecord, int, Descriptor, bytes], None]
"""Is given a task, the number of its attempt, a stream, and lines."""


@dataclass
class _Stream:
    """Of one piece of one attempt."""

    task: TaskRecord
    number: int
    piece: int
    descriptor: Descriptor
    node: str
    position: int = 0
    unfinished: bytes = b""
    """The start of a line."""
    path: bytes | None = None
    problem: str | None = None
    seen_at: float = 0.0

    def is_of(self, result: Result) -> bool:
        """An attempt's number recurs after the loss of its node, or a restart of the cluster."""
        is_here = self.node in result.nodes[self.piece : self.piece + 1]
        had_begun = result.outcome.started <= self.seen_at + _RANKS_START_S
        return self.number == result.attempts and is_here and had_begun


class LivePrinter:
    def __init__(
        self, reader: JobReader, watch: OutputWatch, printer: OutputPrinter, emit: Emit
    ) -> None:
        self.watch = watch
        self._reader = reader
        self._printer = printer
        self._emit = emit
        self.in_whole_lines = True
        self._open: dict[int, dict[tuple[str, int, Descriptor], _Stream]] = {}
        """By index; and by node, attempt id and stream."""

    def poll(self, session: Session, nodes: Collection[str], wait_s: float) -> list[Excerpt]:
        """Prints what is new, in index order, and returns it."""
        if session is not self.watch.session:
            self.close()  # Those attempts have ended with their cluster.
        found = self.watch.read(session, nodes, wait_s)
        excerpts = sorted(found, key=lambda one: (one[1].index, one[1].piece, one[1].stream))
        for node, excerpt in excerpts:
            if excerpt.size or excerpt.problem:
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
        self._close_attempt(task, result, seen, lines)

    def close(self) -> None:
        """Prints what is left of the attempts that gave no result."""
        for index in list(self._open):
            self._close_earlier(list(self._open.pop(index).values()))

    def _close_attempt(
        self, task: TaskRecord, result: Result, seen: list[_Stream], lines: int | None = None
    ) -> None:
        begun = {(one.piece, one.descriptor): one for one in seen if one.is_of(result)}
        for descriptor in self.watch.query.streams:
            path = _file_of(task, descriptor) if self.watch.query.reads_files else None
            for piece, node in enumerate(
                result.nodes[: 1 if path else 1 + len(result.more_output)]
            ):
                if stream := begun.get((piece, descriptor)):
                    self._close(stream, result)
                else:
                    which = result.attempts, piece, descriptor, node
                    self._close(_Stream(task, *which, path=path), result, lines)

    def _on_excerpt(self, session: Session, node: str, excerpt: Excerpt) -> None:
        streams = self._open.setdefault(excerpt.index, {})
        if (stream := streams.get(key := (node, excerpt.attempt, excerpt.stream))) is None:
            earlier = [
                other
                for other, one in streams.items()
                if one.number != excerpt.number
                or (one.piece == excerpt.piece and other[:2] != key[:2])
            ]
            self._close_earlier([streams.pop(other) for other in earlier])
            task = self._task(session, excerpt.index)
            which = excerpt.number, excerpt.piece, excerpt.stream
            stream = streams[key] = _Stream(task, *which, node, path=excerpt.path)
            if earlier:
                say(f"{label(task)} has started again")
        if excerpt.problem and excerpt.problem != stream.problem:
            say(f"{label(stream.task)}, on {node}: {excerpt.problem}")
        stream.position, stream.problem = excerpt.start, excerpt.problem
        stream.seen_at = excerpt.time
        self._add(stream, excerpt.data)

    def _task(self, session: Session, index: int) -> TaskRecord:
        reader = self._reader
        changes = follow(session, reader, "nothing")
        while True:
            try:
                [(chunk, [offset])] = select_in(reader, str(index)).items()
                return reader.task(chunk, offset, reader.state(chunk), None)
            except InputError:
                # An executor's task may start before its job's home has heard of it.
                if next(changes, None) is None:
                    raise

    def _add(self, stream: _Stream, data: bytes) -> None:
        stream.position += len(data)
        data = stream.unfinished + data
        # A carriage return ends a line of a progress bar, unless it is half of a CRLF.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if not self.in_whole_lines or len(data) - end >= LONGEST_LINE:
            end = len(data)
        stream.unfinished = data[end:]
        if end:
            self._emit(stream.task, stream.number, stream.descriptor, data[:end])

    def _close_earlier(self, streams: list[_Stream]) -> None:
        """These are one attempt's."""
        if streams:
            task = streams[0].task
            for attempt in reversed(self._reader.attempts(task.chunk).get(task.offset, ())):
                if any(stream.is_of(attempt) for stream in streams):
                    self._close_attempt(task, attempt, streams)
                    break
            for stream in streams:
                self._close(stream, None)  # The attempt may have been lost with its node.

    def _close(self, stream: _Stream, result: Result | None, lines: int | None = None) -> None:
        if result is not None:
            most_bytes = None if lines is None else ANSWER_BYTES
            blocks = self._rest(stream, result, most_bytes)
            for block in blocks if lines is None else [last_lines(b"".join(blocks), lines)]:
                self._add(stream, block)
        if stream.unfinished:
            self._emit(stream.task, stream.number, stream.descriptor, stream.unfinished)
            stream.unfinished = b""

    def _rest(self, stream: _Stream, result: Result, most_bytes: int | None) -> Iterator[bytes]:
        def start_in(size: int) -> int:
            return stream.position if most_bytes is None else max(0, size - most_bytes)

        task, name = stream.task, STREAMS[stream.descriptor]
        if stream.path is None:
            start = start_in(size_of(outputs_of(result, name)[stream.piece]))
            yield from self._printer.rest(task.index, result, name, stream.piece, start)
        elif os.path.isfile(stream.path) and os.access(stream.path, os.R_OK):
            with open(stream.path, "rb") as file:
                file.seek(start_in(os.fstat(file.fileno()).st_size))
                yield from iter(partial(file.read, BLOCK_BYTES), b"")
        else:
            path = printable(stream.path)
            say(f"{label(task)} has ended on {stream.node}, and {path} cannot be read here")


def _file_of(task: TaskRecord, stream: Descriptor) -> bytes | None:
    destination = getattr(task.spec, STREAMS[stream])
    if not isinstance(destination, Pattern):
        return None
    return os.path.join(task.spec.directory, destination.fill(task.index, task.values or []))
