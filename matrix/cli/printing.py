"""Prints tasks' output, byte for byte."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from matrix.cli.terminal import say, write
from matrix.client.output import OutputLost, Stream, read_output
from matrix.client.queries import Task


class Printer:
    def __init__(self, blobs: Path, *, tag: bool = False) -> None:
        self._blobs = blobs
        self._tag = tag
        self.has_lost_output = False
        self._open_line_on: set[bool] = set()
        """Which of standard output (False) and error (True) end in the middle of a line."""

    def blocks(self, task: Task, stream: Stream) -> Iterator[bytes]:
        if task.last is None:
            return
        try:
            yield from read_output(self._blobs, task.last, stream)
        except OutputLost as error:
            self.has_lost_output = True
            say(f"task {task.index}: {error}")

    def print(self, task: Task, stream: Stream, *, err: bool) -> None:
        blocks: Iterable[bytes] = self.blocks(task, stream)
        if self._tag:
            blocks = _tagged(b" ".join(task.values or []) + b"\t", blocks)
        for block in blocks:
            write(block, err=err)
            (self._open_line_on.discard if block.endswith(b"\n") else self._open_line_on.add)(err)

    def end_line(self) -> None:
        """Before a bar or a message takes over the line, without changing standard output."""
        if True in self._open_line_on or (self._open_line_on and sys.stdout.isatty()):
            write(b"\n", err=True)
        self._open_line_on.clear()


def _tagged(tag: bytes, blocks: Iterable[bytes]) -> Iterator[bytes]:
    at_start = True
    for block in blocks:
        body, last = block[:-1], block[-1:]
        yield tag * at_start + body.replace(b"\n", b"\n" + tag) + last
        at_start = last == b"\n"
