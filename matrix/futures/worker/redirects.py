"""Sends a call's output to the files of `stdout=` and `stderr=`."""

from matrix.model.job import JobSpec
from matrix.model.launcher_messages import Attempt


class CallFiles:
    @classmethod
    def of(cls, spec: JobSpec | None) -> "CallFiles | None":
        """None if the spec names no file."""
        return None

    def begin(self, attempt: Attempt) -> None:
        pass

    def end(self) -> None:
        """It is called even if `begin` has raised."""
