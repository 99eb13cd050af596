"""Gets large output into a few files for each job, and holds an outcome back until it is there.

A stream of up to HELD_BYTES is appended whole when its attempt ends, together with any others that
wait. A longer one borrows a file for itself, so that its stretch is contiguous.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from matrix.launcher.errors import stderr_line
from matrix.launcher.output.files import JobFile, OutputDirectory
from matrix.launcher.threads import Threads
from matrix.model.outcome import Outcome, OutputFile, TaskOutput

HELD_BYTES = 1 << 20
THREADS = 4
_JOB_BYTES, _ALL_BYTES = 8 << 20, 32 << 20
"""With more than this unwritten from attempts that have ended, the writer is congested."""
_TAIL_BYTES = 2000
_IDLE_JOBS = 64
_BLOCK_BYTES = 8 << 10


class _Buffer:
    """Bytes in the blocks in which they came, with only the small ones joined.

    A single buffer would move as it grew, and leave holes in the heap of several times its size.
    """

    def __init__(self) -> None:
        self.blocks: list[bytes] = []
        self.size = 0

    def add(self, data: bytes) -> None:
        self.size += len(data)
        if self.blocks and len(self.blocks[-1]) < _BLOCK_BYTES:
            self.blocks[-1] += data
        else:
            self.blocks.append(data)

    def take(self) -> list[bytes]:
        blocks, self.blocks, self.size = self.blocks, [], 0
        return blocks


class SoFar(NamedTuple):
    """What a running attempt has printed to one stream. Any thread may read it."""

    written: OutputFile | None
    unwritten: Sequence[bytes]

    @property
    def size(self) -> int:
        return (self.written.size if self.written else 0) + sum(map(len, self.unwritten))

    def read(self, directory: OutputDirectory, job: int, start: int, count: int) -> bytes:
        file, data = self.written or OutputFile("", 0), b""
        if (from_file := min(count, file.size - start)) > 0:
            data = directory.read(job, OutputFile(file.name, from_file, file.offset + start))
        if len(data) < count:
            at = max(0, start - file.size)
            data += b"".join(self.unwritten)[at : at + count - len(data)]
        return data


class Stretch:
    """One stream of one attempt that is too large to travel with the outcome."""

    def __init__(self, job: int) -> None:
        self.job = job
        self.unwritten = _Buffer()
        self.tail = b""
        self.file: JobFile | None = None
        """The file that it has borrowed."""
        self.written: OutputFile | None = None
        """How much of it is in that file."""
        self.being_written: list[bytes] = []
        self.is_writing = False
        self.is_dropped = False
        self.result: OutputFile | str | None = None
        """Where it is, or why it is lost."""
        self.on_result: Callable[[], None] | None = None
        """Set once the stream has ended."""

    def so_far(self) -> SoFar:
        return SoFar(self.written, [*self.being_written, *self.unwritten.blocks])


Printed = bytes | Stretch


def has_file(stream: Printed) -> bool:
    return isinstance(stream, Stretch) and stream.file is not None


class _Job:
    def __init__(self) -> None:
        self.idle_files: list[JobFile] = []
        self.whole: deque[Stretch] = deque()
        """The ended streams that wait to be appended whole."""
        self.is_writing = False
        self.ended_bytes = 0


class OutputWriter:
    def __init__(self, threads: Threads, directory: OutputDirectory) -> None:
        self._threads = threads
        self._directory = directory
        self._jobs: dict[int, _Job] = {}
        self._ended_bytes = 0
        self._waiters: dict[Callable[[], None], None] = {}

    def is_congested(self, job: int) -> bool:
        """Whether the job's attempts should wait instead of leaving more to be written."""
        of_job = self._jobs[job].ended_bytes if job in self._jobs else 0
        return of_job > _JOB_BYTES or self._ended_bytes > _ALL_BYTES

    def has_room(self, stretch: Stretch) -> bool:
        """If not, a write is under way."""
        return stretch.unwritten.size < HELD_BYTES and not self.is_congested(stretch.job)

    def after_next_write(self, waiter: Callable[[], None]) -> None:
        self._waiters[waiter] = None

    def forget(self, waiter: Callable[[], None]) -> None:
        self._waiters.pop(waiter, None)

    def add(self, stretch: Stretch, data: bytes) -> None:
        stretch.tail = (stretch.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        if stretch.result is None:
            stretch.unwritten.add(data)
            self._advance(stretch)

    def drop(self, stretch: Stretch) -> None:
        stretch.is_dropped = True
        self._advance(stretch)

    def finish(
        self,
        outcome: Outcome,
        stdout: Printed,
        stderr: Printed,
        then: Callable[[Outcome], None],
        losses: Sequence[str] = (),
    ) -> None:
        """Call `then` with the outcome and this output, once that is written or lost.

        `losses` says why other output of the attempt is lost, if any is.
        """
        stretches = [s for s in (stdout, stderr) if isinstance(s, Stretch) and s.result is None]

        def on_result() -> None:
            if all(stretch.result is not None for stretch in stretches):
                then(_with_output(outcome, stdout, stderr, losses))

        for stretch in stretches:
            stretch.on_result = on_result
            self._count(stretch.job, stretch.unwritten.size)
            self._advance(stretch)
        if not stretches:
            on_result()

    def _advance(self, stretch: Stretch) -> None:
        if stretch.is_writing:
            return
        has_ended = stretch.on_result is not None
        if stretch.is_dropped:
            if stretch.file:
                self._threads.run(stretch.file.drop_stretch)
        elif has_ended and not stretch.file:
            self._job(stretch.job).whole.append(stretch)
            self._write_whole(stretch.job)
        elif has_ended or stretch.unwritten.size >= HELD_BYTES:
            stretch.file = stretch.file or self._borrow(stretch.job)
            stretch.is_writing = True
            last_bytes = stretch.unwritten.size if has_ended else None
            stretch.being_written = stretch.unwritten.take()
            self._threads.run(
                partial(stretch.file.append, stretch.being_written, is_last=has_ended),
                partial(self._on_part, stretch, last_bytes),
            )

    def _on_part(self, stretch: Stretch, last_bytes: int | None, result: OutputFile | str) -> None:
        stretch.is_writing, stretch.being_written = False, []
        if last_bytes is None and isinstance(result, OutputFile):
            stretch.written = result
            self._advance(stretch)
        else:
            if stretch.file and isinstance(result, OutputFile):
                self._give_back(stretch.job, stretch.file)
            self._conclude(stretch, last_bytes or stretch.unwritten.size, result)
        self._wake_waiters()

    def _write_whole(self, number: int) -> None:
        job = self._job(number)
        if job.is_writing or not job.whole:
            return
        batch, blocks, size = [], [], 0
        while job.whole and size < HELD_BYTES:
            stretch = job.whole.popleft()
            batch.append((stretch, stretch.unwritten.size))
            size += stretch.unwritten.size
            blocks += stretch.unwritten.take()
        job.is_writing, file = True, self._borrow(number)
        self._threads.run(
            partial(file.append, blocks, is_last=True), partial(self._on_whole, number, file, batch)
        )

    def _on_whole(
        self, job: int, file: JobFile, batch: list[tuple[Stretch, int]], result: OutputFile | str
    ) -> None:
        self._job(job).is_writing = False
        if isinstance(result, OutputFile):
            self._give_back(job, file)
        self._write_whole(job)
        for stretch, size in batch:
            if isinstance(result, OutputFile):
                self._conclude(stretch, size, replace(result, size=size))
                result = replace(result, offset=result.offset + size)
            else:
                self._conclude(stretch, size, result)
        self._wake_waiters()

    def _conclude(self, stretch: Stretch, ended_bytes: int, result: OutputFile | str) -> None:
        stretch.result, stretch.file, stretch.unwritten = result, None, _Buffer()
        on_result, stretch.on_result = stretch.on_result, None
        if on_result is not None:
            self._count(stretch.job, -ended_bytes)
            on_result()

    def _wake_waiters(self) -> None:
        waiters, self._waiters = self._waiters, {}
        for waiter in waiters:
            waiter()

    def _count(self, job: int, ended_bytes: int) -> None:
        self._job(job).ended_bytes += ended_bytes
        self._ended_bytes += ended_bytes

    def _borrow(self, job: int) -> JobFile:
        idle = self._job(job).idle_files
        return idle.pop() if idle else JobFile(self._directory, job)

    def _give_back(self, job: int, file: JobFile) -> None:
        """Not after a lost or dropped stretch: a reader may have cached the bytes that it had."""
        self._job(job).idle_files.append(file)

    def _job(self, number: int) -> _Job:
        if number not in self._jobs:
            idle = [n for n, job in self._jobs.items() if not job.ended_bytes]
            for oldest in idle[:-_IDLE_JOBS]:
                del self._jobs[oldest]
            self._jobs[number] = _Job()
        return self._jobs[number]


def _with_output(
    outcome: Outcome, stdout: Printed, stderr: Printed, losses: Sequence[str]
) -> Outcome:
    """An attempt that has lost output is no success, and says why where nothing more can fail."""
    results = [stream.result for stream in (stdout, stderr) if isinstance(stream, Stretch)]
    causes = dict.fromkeys([*losses, *(each for each in results if isinstance(each, str))])
    if not causes:
        return replace(outcome, stdout=_kept(stdout), stderr=_kept(stderr))
    said = stderr.tail if isinstance(stderr, Stretch) else stderr[-_TAIL_BYTES:]
    if said and not said.endswith(b"\n"):
        said += b"\n"
    said += stderr_line(f"some of this task's output is lost: {'; '.join(causes)}")
    if outcome.reason is None:
        outcome = replace(outcome, reason="output", value=None)
    return replace(outcome, stdout=_kept(stdout), stderr=said)


def _kept(stream: Printed) -> TaskOutput:
    if isinstance(stream, bytes):
        return stream
    return stream.result if isinstance(stream.result, OutputFile) else b""
