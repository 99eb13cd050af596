"""Sends a call's output to the files of `stdout=` and `stderr=`."""

import contextlib
import ctypes
import os
import sys
from typing import TYPE_CHECKING

from matrix.futures.errors import TaskError
from matrix.launcher.errors import StartFailure, as_launch_error
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import Attempt
from matrix.model.pattern import Pattern

if TYPE_CHECKING:
    from matrix.launcher.output.redirects import Redirect

_libc = ctypes.CDLL(None)


def flush_output() -> None:
    """What Python and C have buffered."""
    for stream in (sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, ValueError, OSError):  # A function may close it.
            stream.flush()  # type: ignore[union-attr]
    _libc.fflush(ctypes.c_void_p.in_dll(_libc, "stdout"))


class CallFiles:
    """Swaps descriptors 1 and 2, so that C code and child processes follow."""

    def __init__(self, directory: bytes, patterns: dict[int, Pattern]) -> None:
        from matrix.launcher.output.space import SpaceWait

        self._directory = directory
        self._patterns = patterns
        self._pipes = {stream: os.dup(stream) for stream in patterns}
        self._space = SpaceWait()
        self._open: dict[int, Redirect] = {}
        self._attempt: int | None = None
        self._begun: set[int] = set()
        """The calls of that attempt. A fused one is begun again, to store its value."""

    @classmethod
    def of(cls, spec: JobSpec | None) -> "CallFiles | None":
        """None if the spec names no file, or has ranks, whose files their launchers open."""
        if spec is None or spec.demand.ranks:
            return None
        streams = ((2, spec.stderr), (1, spec.stdout))
        patterns = {stream: to for stream, to in streams if isinstance(to, Pattern)}
        return cls(spec.directory, patterns) if patterns else None

    def begin(self, attempt: Attempt) -> None:
        if attempt.id != self._attempt:
            self._attempt, self._begun = attempt.id, set()
        if attempt.index in self._begun:
            return
        self._begun.add(attempt.index)
        flush_output()
        try:
            for stream, pattern in self._patterns.items():
                self._redirect(stream, pattern.fill(attempt.index, attempt.values))
        except StartFailure as failure:
            raise TaskError(str(as_launch_error(failure)), "launch") from None

    def end(self) -> None:
        """It is called even if `begin` has raised."""
        flush_output()
        files, self._open = self._open, {}
        # Any close may be the one at which a network file system reports a failed write.
        losses = [loss for file in files.values() if (loss := file.close())]
        for stream in files:
            os.dup2(self._pipes[stream], stream)
        if losses:
            raise TaskError(losses[0], "output")

    def _redirect(self, stream: int, name: bytes) -> None:
        from matrix.launcher.output.redirects import open_redirect

        # Appending, two streams or two workers with one file do not overwrite each other.
        path = os.path.join(self._directory, name)
        file = open_redirect(path, self._space, 0, appends=True, may_create=lambda: None)
        self._open[stream] = file
        file.empty(lambda: None)
        os.dup2(file.fd, stream)
