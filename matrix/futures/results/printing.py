"""Prints what tasks have printed, in the program that submitted them."""

import codecs
import contextlib
import sys
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from matrix.client.log import log
from matrix.client.query.output import JobOutput, OutputLost, Stream
from matrix.client.session import Session
from matrix.futures.future import TaskFuture
from matrix.model.records import Result

if TYPE_CHECKING:
    from matrix.futures.results.streaming import Streamer


def echo(stream: Stream, blocks: Iterable[bytes]) -> None:
    # A stream that is closed or broken must not cost the task its result.
    with contextlib.suppress(OutputLost, OSError, ValueError):
        if (file := getattr(sys, stream)) is not None:
            for text in codecs.iterdecode(blocks, "utf-8", "replace"):
                file.write(text)
            file.flush()


class Printer:
    def __init__(self, session: Session, job: int, output: JobOutput) -> None:
        self._session = session
        self._job = job
        self._output = output
        self._streamer: Streamer | None = None
        self._has_begun = False
        self._beginning = threading.Lock()

    def stream(self, future: TaskFuture[Any]) -> None:
        """Print its output while it runs. Any thread may call this, before it has a location."""
        if future.is_streamed:
            return
        with self._beginning:
            if not self._has_begun:
                self._streamer, self._has_begun = self._new_streamer(), True
        future.is_streamed = True
        if self._streamer:
            self._streamer.add(future)

    def close(self) -> None:
        if self._streamer:
            self._streamer.close()

    def on_result(self, future: TaskFuture[Any], result: Result) -> None:
        if future.is_streamed and self._streamer:
            self._streamer.on_result(future, result)
        elif future.is_streamed or future.shell is None:
            echo("stdout", self._output.read(result, "stdout"))
            echo("stderr", self._output.read(result, "stderr"))

    def _new_streamer(self) -> "Streamer | None":
        if not self._session.has_our_format:
            log.warning(
                "matrix: the cluster was started by another release, which cannot stream output. "
                "Each task's is printed when it ends. Run `matrix down`, and then `matrix up`."
            )
            return None
        from matrix.futures.results.streaming import Streamer

        return Streamer(self._session, self._job)
