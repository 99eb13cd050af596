"""Prints tasks' output, byte for byte."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from matrix.cli.render.terminal import say, write
from matrix.client.query.jobs import TaskRecord
from matrix.client.query.output import OutputLost, Stream, read_output


class OutputPrinter:
    def __init__(self, output_dir: Path, *, tag: bool = False) -> None:
        self._output_dir = output_dir
        self._tag = tag
        self.has_lost_output = False

    def blocks(self, task: TaskRecord, stream: Stream) -> Iterator[bytes]:
        if task.last is None:
            return
        try:
            yield from read_output(self._output_dir, task.last, stream)
        except OutputLost as error:
            self.has_lost_output = True
            say(f"task {task.index}: {error}")

    def print(self, task: TaskRecord, stream: Stream, *, err: bool) -> None:
        blocks: Iterable[bytes] = self.blocks(task, stream)
        if self._tag:
            tag = os.fsencode(task.name) if task.name else b" ".join(task.values or [])
            blocks = _tagged(tag + b"\t", blocks)
        for block in blocks:
            write(block, err=err)


def _tagged(tag: bytes, blocks: Iterable[bytes]) -> Iterator[bytes]:
    at_start = True
    for block in blocks:
        body, last = block[:-1], block[-1:]
        yield tag * at_start + body.replace(b"\n", b"\n" + tag) + last
        at_start = last == b"\n"
