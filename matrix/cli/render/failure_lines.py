"""The end of what a task printed, whether MATRIX kept it or the task had a file for it."""

import io
import os
import pickle
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from matrix.client.query.output import JobOutput, Stream, unwritten_output
from matrix.client.query.reader import TaskRecord
from matrix.formats.wording import printable
from matrix.model.pattern import Pattern
from matrix.model.script import HOST

if TYPE_CHECKING:
    from matrix.futures.exceptions import PickledError

SEARCHED_BYTES = 64 << 10
"""Of each stream's end. Java prints up to 1,024 frames below its error."""
LINE_LETTERS = 200


def file_of(task: TaskRecord, stream: Stream) -> bytes | None:
    """The file to which a task's stream went, if any. It may be relative to the job's directory."""
    to = task.spec.stdout if stream == "stdout" else task.spec.stderr
    if not isinstance(to, Pattern) or task.values is None:
        return None
    if task.spec.script and task.result and task.result.hosts:
        host = os.fsencode(task.result.hosts[0].partition(".")[0])
        to = Pattern(tuple(host if one == HOST else one for one in to.fragments))
    return to.fill(task.index, task.values)


def end_of(output: JobOutput, task: TaskRecord, stream: Stream, size: int) -> bytes | None:
    """The last `size` bytes of a task that has a result. None if its file cannot be read."""
    assert task.result is not None
    if (name := file_of(task, stream)) is None:
        return output.tail(task.result, stream, size)
    path = os.path.join(task.spec.directory, name)
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - size))
                return file.read(size)
    return None


def raised_by(task: TaskRecord) -> "PickledError | None":
    """A function's exception, unless it is too large to be in its result. No user's code runs."""
    outcome = task.result.outcome if task.result and task.spec.python else None
    if not (outcome and outcome.reason == "exit" and outcome.value):
        return None
    from matrix.futures.exceptions import PickledError

    class OnlyErrors(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> type:
            if (module, name) != (PickledError.__module__, PickledError.__name__):
                raise pickle.UnpicklingError
            return PickledError

    with suppress(Exception):  # It may be a reference, or of another release.
        if isinstance(error := OnlyErrors(io.BytesIO(outcome.value)).load(), PickledError):
            return error
    return None


def telling_lines(output_dir: Path, task: TaskRecord, count: int) -> list[str]:
    """Up to `count` printable lines that say why a task failed."""
    from matrix.formats.error_lines import Weight, find_telling

    if task.result is None:
        return []
    with JobOutput(output_dir) as output:
        lines, weight = find_telling(said := _own_text(output, task, "stderr"), count)
        if weight < Weight.COMPLAINT and task.reason in ("exit", "signal"):
            printed = find_telling(_own_text(output, task, "stdout"), 1)
            # Results are full of words such as "missing", so those count only if stderr is mute.
            if printed.weight >= (Weight.ERROR if weight == Weight.PLAIN else Weight.COMPLAINT):
                lines = [
                    *find_telling(said, max(1, count - 1)).lines,
                    f"(stdout) {printed.lines[0]}",
                ]
    lines = [printable(line, LINE_LETTERS) for line in lines]
    if error := raised_by(task):
        lines += (printable(line, LINE_LETTERS) for line in error.summary.splitlines()[:count])
    if fault := unwritten_output(task.result.outcome):
        lines.append(printable(f"matrix: {fault}"))
    return lines[-count:]


def _own_text(output: JobOutput, task: TaskRecord, stream: Stream) -> str:
    """MATRIX keeps what it says of a task, even if the task's own words go to a file."""
    assert task.result is not None
    to, text = task.spec.stdout if stream == "stdout" else task.spec.stderr, b""
    is_shared = isinstance(to, Pattern) and task.spec.append and not to.placeholders()
    if isinstance(to, Pattern) and not is_shared and task.reason != "launch":
        text = (end_of(output, task, stream, SEARCHED_BYTES) or b"") + b"\n"
    text += output.tail(task.result, stream, SEARCHED_BYTES)
    return text.decode(errors="backslashreplace")
