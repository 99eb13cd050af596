"""`run --line-buffer`: the same bytes as without it, but each line when it is whole."""

from collections.abc import Callable, Collection

from matrix.cli.render.live_output import LivePrinter
from matrix.cli.render.task_output import OutputPrinter, tag_of, tagged
from matrix.cli.render.terminal import STDERR, write
from matrix.client.query.live_lines import EVERY_S
from matrix.client.query.live_output import OutputWatch
from matrix.client.query.reader import JobReader, TaskRecord
from matrix.client.session import Session
from matrix.model.live_output import DESCRIPTORS, Descriptor


class LineBuffer:
    every_s = EVERY_S

    def __init__(self, reader: JobReader, printer: OutputPrinter, *, tag: bool) -> None:
        self._reader = reader
        self._tag = tag
        self._live = LivePrinter(reader, OutputWatch(reader, DESCRIPTORS), printer, self._print)
        self._make_room: Callable[[], None] = lambda: None
        self.close = self._live.close

    def poll(self, session: Session, nodes: Collection[str], make_room: Callable[[], None]) -> None:
        """`make_room` is called before anything is printed."""
        self._make_room = make_room
        self._live.poll(session, nodes, EVERY_S)

    def only_after(self, task: TaskRecord | None) -> None:
        """For --keep-order: only the task after this one prints while it runs. None: the first."""
        chunk, offset = (task.chunk, task.offset + 1) if task else (0, 0)
        if task and offset == len(self._reader.inputs(chunk).indexes):
            chunk, offset = chunk + 1, 0
        indexes = self._reader.inputs(chunk).indexes if chunk in self._reader.chunks() else []
        self._live.watch.indexes = frozenset(indexes[offset : offset + 1])

    def finish(self, task: TaskRecord) -> None:
        self._live.finish(task)

    def _print(self, task: TaskRecord, attempt: int, stream: Descriptor, lines: bytes) -> None:
        self._make_room()
        write(b"".join(tagged(tag_of(task), [lines])) if self._tag else lines, err=stream == STDERR)
