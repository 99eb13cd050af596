"""Prints tasks' output as it comes, for `matrix tail` and `run --line-buffer`."""

import os
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from matrix.cli.render.failure_lines import file_of
from matrix.cli.render.pending_reasons import label
from matrix.cli.render.task_output import OutputPrinter
from matrix.cli.render.terminal import say
from matrix.client.query.live_lines import Emit, FollowedStream, LiveLines
from matrix.client.query.live_output import OutputWatch
from matrix.client.query.output import BLOCK_BYTES, STREAMS, outputs_of, size_of
from matrix.client.query.reader import JobReader, TaskRecord
from matrix.formats.wording import printable
from matrix.model.live_output import Descriptor
from matrix.model.records import Result


class LivePrinter(LiveLines):
    def __init__(
        self, reader: JobReader, watch: OutputWatch, printer: OutputPrinter, emit: Emit
    ) -> None:
        super().__init__(reader, watch, emit)
        self._printer = printer

    def _on_problem(self, task: TaskRecord, node: str, problem: str) -> None:
        say(f"{label(task)}, on {node}: {problem}")

    def _on_restart(self, task: TaskRecord) -> None:
        say(f"{label(task)} has started again")

    def _rest(
        self, stream: FollowedStream, result: Result, most_bytes: int | None
    ) -> Iterator[bytes]:
        task, name = stream.task, STREAMS[stream.descriptor]
        if stream.path is None:
            start = stream.start_in(size_of(outputs_of(result, name)[stream.piece]), most_bytes)
            yield from self._printer.rest(task.index, result, name, stream.piece, start)
        elif os.path.isfile(stream.path) and os.access(stream.path, os.R_OK):
            with open(stream.path, "rb") as file:
                status = os.fstat(file.fileno())
                self._share_cursor(stream, status.st_ino)
                file.seek(stream.start_in(status.st_size, most_bytes))
                yield from iter(partial(file.read, BLOCK_BYTES), b"")
                stream.cursor.position = file.tell()
        else:
            path = printable(stream.path)
            say(f"{label(task)} has ended on {stream.node}, and {path} cannot be read here")

    def _path_of(self, task: TaskRecord, stream: Descriptor) -> bytes | None:
        origin = task.result and task.result.origin
        if task.spec.script and origin and (earlier := self._reader.related(origin[0])):
            task = replace(task, spec=earlier.job.spec)  # The name has the ids of that job.
        name = file_of(task, STREAMS[stream])
        return name and os.path.join(task.spec.directory, name)
