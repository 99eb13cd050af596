"""Reads what a task printed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from matrix.cluster.recovery.private_parts import fetch_output
from matrix.model.outcome import OutputFile, TaskOutput
from matrix.model.records import Result

Stream = Literal["stdout", "stderr"]

BLOCK_BYTES = 1 << 20


class OutputLost(Exception):
    """Raised after whatever is left of the output has been read."""


def outputs_of(result: Result, stream: Stream) -> list[TaskOutput]:
    """The stream's output from each piece of the task."""
    pairs = [(result.outcome.stdout, result.outcome.stderr), *result.more_output]
    return [stdout if stream == "stdout" else stderr for stdout, stderr in pairs]


def has_output(result: Result) -> bool:
    return bool(result.outcome.stdout or result.outcome.stderr or any(map(any, result.more_output)))


def read_output(output_dir: Path, result: Result, stream: Stream) -> Iterator[bytes]:
    missing = 0
    for output in outputs_of(result, stream):
        if isinstance(output, OutputFile):
            missing += output.size
            for block in _blocks(output_dir / output.name, result, 0):
                missing -= len(block)
                yield block
        elif output:
            yield output
    if missing > 0:
        raise OutputLost(f"{missing:,} bytes of its {stream} are lost: the file is short or gone")


def tail(output_dir: Path, result: Result, stream: Stream, size: int) -> bytes:
    parts = [
        b"".join(_blocks(output_dir / output.name, result, max(0, output.size - size)))
        if isinstance(output, OutputFile)
        else output
        for output in outputs_of(result, stream)
    ]
    return b"".join(parts)[-size:]


def _blocks(path: Path, result: Result, start: int) -> Iterator[bytes]:
    fetch_output(path, result.nodes)
    if path.exists():
        with path.open("rb") as file:
            file.seek(start)
            while block := file.read(BLOCK_BYTES):
                yield block
