"""`stream=True`: prints tasks' output while they run."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from matrix.client.log import log
from matrix.client.query.live_lines import EVERY_S, FollowedStream, LiveLines
from matrix.client.query.live_output import OutputWatch
from matrix.client.query.output import STREAMS, JobOutput, OutputLost
from matrix.client.query.reader import JobReader, TaskRecord, read_job
from matrix.client.session import Session
from matrix.futures.future import Location, TaskFuture
from matrix.futures.results.printing import echo
from matrix.model.errors import ClusterError, InputError
from matrix.model.live_output import DESCRIPTORS, Descriptor, Excerpt
from matrix.model.records import Result
from matrix.model.states import StateCode
from zht.client.connection import ConnectionClosed

MOST_NAMED = 4096
"""With more streamed tasks unfinished, the nodes are asked for all the job's output."""
_ANSWER_S = 0.05
"""Results wait while the nodes are asked, so a slower node's answer is taken next time."""
_CLOSE_S = 5.0
_LOST_CLUSTER = (ClusterError, InputError, ConnectionClosed)
"""The executor finds and reports that by itself."""


@dataclass
class _StreamedTask:
    location: Location
    index: int
    begun: set[int] = field(default_factory=set)
    """The numbers of the attempts of which anything has been printed."""
    latest: tuple[int, float] = (0, 0.0)
    """The attempt that a node has last shown, and when."""


class _TaskLines(LiveLines):
    """It also prints the attempts that began and ended between two polls."""

    def __init__(self, reader: JobReader, output: JobOutput) -> None:
        super().__init__(reader, OutputWatch(reader, DESCRIPTORS), _print)
        self._output = output
        self.tasks: dict[int, _StreamedTask] = {}
        """By index."""

    def index_at(self, location: Location) -> int:
        """Raises InputError if its chunk is not stored yet."""
        return self._reader.inputs(location[0]).indexes[location[1]]

    def record(self, index: int, result: Result | None = None) -> TaskRecord:
        """The table is not asked: a task may end before its chunk is stored."""
        code, spec = result.code if result else StateCode.PROCESSING, self._reader.job.spec
        return TaskRecord(*self.tasks[index].location, index, None, code, 0, result, spec, None)

    def _task(self, session: Session, index: int) -> TaskRecord:
        return self.record(index)

    def _on_excerpt(self, session: Session, node: str, excerpt: Excerpt) -> None:
        if (task := self.tasks.get(excerpt.index)) is None:
            return
        if excerpt.number < task.latest[0] and excerpt.time <= task.latest[1]:
            return  # A slow node's answer, about an attempt that has ended since.
        task.latest = excerpt.number, excerpt.time
        stream = self._open.get(excerpt.index, {}).get((node, excerpt.attempt, excerpt.stream))
        # If its start was passed over, the stream is printed from its record.
        if excerpt.start == (stream.cursor.position if stream else 0):
            super()._on_excerpt(session, node, excerpt)

    def _before_attempt(self, task: TaskRecord, number: int) -> None:
        begun = self.tasks[task.index].begun
        begun.add(number)
        if missed := set(range(1, number)) - begun:
            records: list[Result] = []
            with contextlib.suppress(*_LOST_CLUSTER):
                records = self._reader.attempts(task.chunk).get(task.offset, [])
            latest = {one.attempts: one for one in records if one.attempts in missed}
            for earlier in sorted(latest):
                begun.add(earlier)
                self._close_attempt(task, latest[earlier], [])

    def _record_of(self, streams: list[FollowedStream]) -> Result | None:
        with contextlib.suppress(*_LOST_CLUSTER):
            return super()._record_of(streams)
        return None

    def _rest(
        self, stream: FollowedStream, result: Result, most_bytes: int | None
    ) -> Iterator[bytes]:
        name = STREAMS[stream.descriptor]
        try:
            yield from self._output.rest(result, name, stream.piece, stream.cursor.position)
        except (OutputLost, OSError) as error:
            self._on_problem(stream.task, stream.node, str(error))

    def _on_problem(self, task: TaskRecord, node: str, problem: str) -> None:
        log.warning("matrix: the output of a task on %s cannot be streamed: %s", node, problem)


def _print(task: TaskRecord, attempt: int, stream: Descriptor, lines: bytes) -> None:
    echo(STREAMS[stream], [lines])


class Streamer:
    """Its thread polls the nodes, and lives only while a streamed future is unfinished."""

    def __init__(self, session: Session, job: int) -> None:
        if (reader := read_job(session, job)) is None:
            raise ClusterError(f"job {job} has been forgotten")
        self._session = session
        self._output = JobOutput(session.directory.output(job))
        self._lines = _TaskLines(reader, self._output)
        self._indexes: dict[Future[Any], int] = {}
        self._unplaced: dict[TaskFuture[Any], None] = {}
        """The futures whose indexes are not known yet."""
        self._printing = threading.Lock()
        """Guards those four. It is held during requests, so `submit` must not need it."""
        self._added: deque[TaskFuture[Any]] = deque()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._closing = threading.Event()

    def add(self, future: TaskFuture[Any]) -> None:
        with self._starting:
            self._added.append(future)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="matrix-stream", daemon=True)
                self._thread.start()

    def on_result(self, future: TaskFuture[Any], result: Result) -> None:
        """Print the rest, before the future is done."""
        assert future.location is not None
        with self._printing:
            self._take_added()
            self._unplaced.pop(future, None)
            index = self._indexes.pop(future, -1)
            self._lines.tasks.setdefault(index, _StreamedTask(future.location, index))
            self._lines.finish(self._lines.record(index, result))
            del self._lines.tasks[index]

    def close(self) -> None:
        self._closing.set()
        if thread := self._thread:
            thread.join(_CLOSE_S)
        self._output.close()

    def _run(self) -> None:
        while True:
            is_closing = self._closing.wait(EVERY_S)
            with self._printing:
                self._take_added()
                self._forget_done()
                with self._starting:
                    if is_closing or not (self._added or self._unplaced or self._indexes):
                        self._thread = None
                        return
                with contextlib.suppress(*_LOST_CLUSTER):
                    self._poll()

    def _take_added(self) -> None:
        while self._added:
            self._unplaced[self._added.popleft()] = None

    def _forget_done(self) -> None:
        """Those that had no result, as they were cancelled or lost, may have an unfinished line."""
        for future in [future for future in self._indexes if future.done()]:
            self._lines.abandon(index := self._indexes.pop(future))
            self._lines.tasks.pop(index, None)

    def _poll(self) -> None:
        lines, session = self._lines, self._session
        self._place()
        if lines.tasks:
            lines.watch.indexes = frozenset(lines.tasks) if len(lines.tasks) <= MOST_NAMED else None
            lines.poll(session, list(session.view.by_name), _ANSWER_S)

    def _place(self) -> None:
        unstored: set[int] = set()
        for future in list(self._unplaced):
            if future.done():
                del self._unplaced[future]
            elif (location := future.location) and location[0] not in unstored:
                try:
                    index = self._indexes[future] = self._lines.index_at(location)
                except InputError:
                    unstored.add(location[0])
                else:
                    del self._unplaced[future]
                    self._lines.tasks.setdefault(index, _StreamedTask(location, index))
