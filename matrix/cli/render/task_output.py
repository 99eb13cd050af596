"""Prints tasks' output, byte for byte."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from matrix.cli.render.terminal import STDOUT, OutputFailed, say, write
from matrix.client.query.output import JobOutput, OutputLost, Stream
from matrix.client.query.reader import TaskRecord
from matrix.daemon.files import allow_descriptors
from matrix.formats.wording import plural
from matrix.model.records import Result

LOSSES_SHOWN = 10


class OutputPrinter:
    """A context manager. If its block ends without an error, all that it printed was written."""

    def __init__(self, output_dir: Path, *, tag: bool = False) -> None:
        allow_descriptors()  # A large cluster writes many files at once.
        self._output = JobOutput(output_dir)
        self._tag = tag
        self._losses = 0

    @property
    def has_lost_output(self) -> bool:
        return self._losses > 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._output.close()
        if self._losses > LOSSES_SHOWN:
            say(f"{plural(self._losses - LOSSES_SHOWN, 'more output')} lost in the same way")
        if error_type is None:
            _confirm_written()

    def blocks(self, task: TaskRecord, stream: Stream) -> Iterator[bytes]:
        """Of its last attempt."""
        blocks = self._output.read(task.last, stream) if task.last else iter(())
        return self._counting_losses(task.index, blocks)

    def rest(
        self, index: int, result: Result, stream: Stream, piece: int, start: int
    ) -> Iterator[bytes]:
        return self._counting_losses(index, self._output.rest(result, stream, piece, start))

    def print(self, task: TaskRecord, stream: Stream, *, err: bool) -> None:
        blocks: Iterable[bytes] = self.blocks(task, stream)
        if self._tag:
            blocks = tagged(tag_of(task), blocks)
        for block in blocks:
            write(block, err=err)

    def _counting_losses(self, index: int, blocks: Iterator[bytes]) -> Iterator[bytes]:
        try:
            yield from blocks
        except OutputLost as error:
            self._losses += 1
            if self._losses <= LOSSES_SHOWN:
                say(f"task {index}: {error}")


def tag_of(task: TaskRecord) -> bytes:
    return (task.name.encode() if task.name else b" ".join(task.values or [])) + b"\t"


def _confirm_written() -> None:
    """NFS may report a full disk only when a descriptor is closed, and a duplicate will do."""
    duplicate = os.dup(STDOUT)
    try:
        os.close(duplicate)
    except OSError as error:
        say(f"cannot write to standard output: {error.strerror}")
        raise OutputFailed(1) from None


def tagged(tag: bytes, blocks: Iterable[bytes]) -> Iterator[bytes]:
    at_start = True
    for block in blocks:
        body, last = block[:-1], block[-1:]
        yield tag * at_start + body.replace(b"\n", b"\n" + tag) + last
        at_start = last == b"\n"
