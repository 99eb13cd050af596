"""Writing to the user: messages, tables and JSON lines."""

import itertools
import json
import os
import signal
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import click

Row = Mapping[str, object]

_ROWS_MEASURED = 1000
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}


class ReaderGone(click.exceptions.Exit):
    """Standard output was closed, as by `| head`."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGPIPE)


def write(data: bytes, *, err: bool = False) -> None:
    stream = sys.stderr if err else sys.stdout
    try:
        stream.buffer.write(data)
        stream.buffer.flush()
    except BrokenPipeError:
        # Or the interpreter would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise ReaderGone from None


def say(message: str) -> None:
    """To standard error, which may have no reader left."""
    with suppress(ReaderGone):
        write(f"matrix: {message}\n".encode(errors="backslashreplace"), err=True)


def line(text: str) -> None:
    write(f"{text}\n".encode(errors="backslashreplace"))


def printable(text: str | bytes, width: int | None = None) -> str:
    """On one line, with nothing that a terminal would obey."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    text = text.translate(_ESCAPES)
    return text if width is None or len(text) <= width else text[: width - 3] + "..."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def show(rows: Iterable[Row], columns: Sequence[str], *, as_json: bool) -> None:
    """Streams the rows, so a table takes its widths from the first ones."""
    remaining = iter(rows)
    widths: list[int] = []
    while some := list(itertools.islice(remaining, _ROWS_MEASURED)):
        if as_json:
            line("\n".join(map(json.dumps, some)))
            continue
        cells = [[_cell(row[column]) for column in columns] for row in some]
        if not widths:
            cells.insert(0, [column.upper().replace("_", " ") for column in columns])
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        line("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def _cell(value: object) -> str:
    if isinstance(value, list):
        value = ",".join(value) or None
    if isinstance(value, float):
        return f"{value:.2f}"
    return "-" if value is None else printable(str(value))
