"""Reads what a task printed."""

import errno
import math
import os
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from mmap import PAGESIZE
from pathlib import Path
from typing import Literal, Self, TypeVar

from matrix.cluster.directory import Directory
from matrix.cluster.recovery.private_parts import HostUnreachable, fetch_output
from matrix.model.errors import InputError
from matrix.model.live_output import Descriptor
from matrix.model.outcome import MISSING, Outcome, OutputFile, TaskOutput
from matrix.model.paths import shown
from matrix.model.records import Result

T = TypeVar("T")
Stream = Literal["stdout", "stderr"]
STREAMS: dict[Descriptor, Stream] = {1: "stdout", 2: "stderr"}

BLOCK_BYTES = 1 << 20
FILES_REMEMBERED = 1 << 16
"""In format 1, a job may have a file for each of millions of tasks."""
RECHECK_S = 5.0
"""A file that was short or gone is not looked for again this soon: it may have many stretches."""
_WHY = "the file is short or gone"


class OutputLost(Exception):
    """Raised after whatever is left of the output has been read."""


def outputs_of(result: Result, stream: Stream) -> list[TaskOutput]:
    """The stream's output from each piece of the task."""
    pairs = [(result.outcome.stdout, result.outcome.stderr), *result.more_output]
    return [stdout if stream == "stdout" else stderr for stdout, stderr in pairs]


def size_of(output: TaskOutput) -> int:
    return len(output) if isinstance(output, bytes) else output.size


def files_of(result: Result) -> list[OutputFile]:
    outcome = result.outcome
    if type(outcome.stdout) is type(outcome.stderr) is bytes and not result.more_output:
        return []
    outputs = (*outputs_of(result, "stdout"), *outputs_of(result, "stderr"))
    return [output for output in outputs if isinstance(output, OutputFile)]


def unwritten_output(outcome: Outcome) -> str | None:
    """Names the first declared output for which the attempt has failed, if there is one."""
    if outcome.reason != "output" or not (outcome.files and (paths := outcome.files.unwritten())):
        return None
    name = repr(os.fsdecode(shown(paths[0])))
    if outcome.files.outputs[paths[0]] == MISSING:
        return f"its output {name} is missing"
    return f"its output {name} is from before it ran. Delete that, or have the task touch it"


def link_output(directory: Directory, job: int, found_in: int, ran_in: int, name: str) -> None:
    """Hard-link an output file into a job, so that it outlives `matrix forget` of the others.

    Files only ever grow in place, so a link has whatever the file gains later.
    """
    sources = (directory.output(earlier) / name for earlier in (found_in, ran_in))
    if (source := next(filter(Path.exists, sources), None)) is None:
        raise InputError(f"the output of job {found_in} was deleted meanwhile. Repeat the command.")
    directory.output(job).mkdir(exist_ok=True)
    with suppress(FileExistsError):  # Two earlier jobs may have links to the same file.
        os.link(source, directory.output(job) / name)


class JobOutput:
    """Reads one job's output, on one thread at a time.

    An open may take 200 ms, and many tasks share a file. So files stay open, and one is opened
    again only if it ends too soon: NFS shows what another host has appended only after an open.
    NFS may also keep what it has read ahead, so a writer must never put other bytes where it has
    once written some. Copies of files in private parts rely on that too.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._most_open = max(1, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._open: dict[str, FileIO] = {}
        """By name, in the order of their last use."""
        self._sizes: dict[str, int] = {}
        """By name, a size that the file has reached."""
        self._short_at: dict[str, float] = {}
        """By name, when the file was last found to lack a recorded stretch."""

    def read(self, result: Result, stream: Stream) -> Iterator[bytes]:
        return self._read(outputs_of(result, stream), result, stream)

    def rest(self, result: Result, stream: Stream, piece: int, start: int) -> Iterator[bytes]:
        """One piece's stream from `start`. All of it, if a shorter text has replaced a lost one."""
        output = outputs_of(result, stream)[piece]
        size = size_of(output)
        return self._read([_last(output, size - start if start <= size else size)], result, stream)

    def tail(self, result: Result, stream: Stream, size: int) -> bytes:
        """If some of the last `size` bytes are lost, a line that says so is added."""
        ends = [_last(output, size) for output in outputs_of(result, stream)]
        found = b""
        try:
            for block in self._read(ends, result, stream):
                found = (found + block)[-size:]
        except OutputLost:
            found += f"\n[the end of its {stream} is lost: {_WHY}]".encode()
        return found

    def is_whole(self, result: Result) -> bool:
        """Whether all the task's output is there. It looks at each file once, not for each task.

        Raises HostUnreachable if that cannot be told.
        """
        return all(self._has(stretch, result) for stretch in files_of(result))

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, outputs: list[TaskOutput], result: Result, stream: Stream) -> Iterator[bytes]:
        missing = 0
        for output in outputs:
            if isinstance(output, OutputFile) and output.size:
                missing += output.size
                for block in self._blocks(output, result):
                    missing -= len(block)
                    yield block
            elif isinstance(output, bytes) and output:
                yield output
        if missing:
            raise OutputLost(f"{missing:,} bytes of its {stream} are lost: {_WHY}")

    def _blocks(self, stretch: OutputFile, result: Result) -> Iterator[bytes]:
        at, end = stretch.offset, stretch.offset + stretch.size
        with suppress(HostUnreachable):  # The caller reports the rest as lost.
            for file in self._tries(stretch, result):
                with _unless_stale():
                    while block := _read_block(file, at, min(BLOCK_BYTES, end - at)):
                        yield block
                        if (at := at + len(block)) == end:
                            return

    def _has(self, stretch: OutputFile, result: Result) -> bool:
        end = stretch.offset + stretch.size
        if end <= self._sizes.get(stretch.name, 0):
            return True
        if stretch.name in self._sizes and self._is_known_short(stretch.name):
            return False
        for file in self._tries(stretch, result):
            with _unless_stale():
                _remember(self._sizes, stretch.name, os.fstat(file.fileno()).st_size)
                if end <= self._sizes[stretch.name]:
                    return True
        return False

    def _tries(self, stretch: OutputFile, result: Result) -> Iterator[FileIO]:
        """The file as it is open, opened anew, and fetched. Stop at one that has the stretch."""
        name = stretch.name
        if name in self._open:
            file = self._open[name] = self._open.pop(name)
            yield file
        if self._is_known_short(name):
            return
        path = self._directory / name
        if result.origin and not path.exists():
            path = self._directory.with_name(str(result.origin[0])) / name  # The task was adopted.
        yield from self._reopened(path)
        try:
            has_copy = fetch_output(path, stretch.offset + stretch.size, result.nodes)
        except HostUnreachable:
            _remember(self._short_at, name, time.monotonic())
            raise
        if has_copy:
            yield from self._reopened(path)
        _remember(self._short_at, name, time.monotonic())

    def _is_known_short(self, name: str) -> bool:
        return time.monotonic() - self._short_at.get(name, -math.inf) < RECHECK_S

    def _reopened(self, path: Path) -> list[FileIO]:
        """The file, or nothing if it is gone."""
        if (name := path.name) in self._open:
            self._open.pop(name).close()
        elif len(self._open) >= self._most_open:
            self._open.pop(next(iter(self._open))).close()
        try:
            self._open[name] = FileIO(path)
        except FileNotFoundError:
            return []
        return [self._open[name]]


def _read_block(file: FileIO, at: int, size: int) -> bytes:
    """NFS may have read ahead while a write's parts were arriving, and kept the gaps as NULs."""
    block = os.pread(file.fileno(), size, at)
    if b"\0" not in block:
        return block
    # Only whole pages are dropped.
    start = at - at % PAGESIZE
    os.posix_fadvise(file.fileno(), start, at + size + PAGESIZE - start, os.POSIX_FADV_DONTNEED)
    return os.pread(file.fileno(), size, at)


def _last(output: TaskOutput, size: int) -> TaskOutput:
    if isinstance(output, bytes):
        return output[max(0, len(output) - size) :]
    skipped = max(0, output.size - size)
    return OutputFile(output.name, output.size - skipped, output.offset + skipped)


def _remember(by_name: dict[str, T], name: str, fact: T) -> None:
    if len(by_name) >= FILES_REMEMBERED:
        by_name.clear()
    by_name[name] = fact


@contextmanager
def _unless_stale() -> Iterator[None]:
    """On NFS, an open file is stale once another host has deleted it."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
