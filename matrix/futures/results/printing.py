"""Prints what tasks have printed, in the program that submitted them."""

import codecs
import contextlib
import sys
from typing import Any

from matrix.client.query.output import JobOutput, OutputLost, Stream
from matrix.client.session import Session
from matrix.futures.future import TaskFuture
from matrix.futures.results.callback_thread import CallbackThread
from matrix.model.records import Result


class Printer:
    def __init__(
        self, session: Session, job: int, output: JobOutput, callbacks: CallbackThread
    ) -> None:
        self._output = output

    def stream(self, future: TaskFuture[Any]) -> None:
        """Print its output while it runs. Any thread may call this, before it has a location."""
        future.is_streamed = True

    def close(self) -> None:
        pass

    def on_result(self, future: TaskFuture[Any], result: Result) -> None:
        if future.shell is None:
            self._echo(result, "stdout")
            self._echo(result, "stderr")

    def _echo(self, result: Result, stream: Stream) -> None:
        # A stream that is closed or broken must not cost the task its result.
        with contextlib.suppress(OutputLost, OSError, ValueError):
            if (file := getattr(sys, stream)) is not None:
                blocks = self._output.read(result, stream)
                for text in codecs.iterdecode(blocks, "utf-8", "replace"):
                    file.write(text)
                file.flush()
