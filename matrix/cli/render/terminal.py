"""Writing to the user: messages, tables and JSON lines."""

import itertools
import json
import os
import select
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import BinaryIO

import click

from matrix.formats.tables import ROWS_PER_BLOCK, aligned_blocks
from matrix.formats.wording import printable

Row = Mapping[str, object]

STDOUT, STDERR = 1, 2
ERASE = b"\r\x1b[K"


_unfinished: set[int] = set()
"""The descriptors whose last line has no newline yet."""
_transient: set[int] = set()
"""The descriptors that show a line which is to be erased."""


class OutputFailed(click.exceptions.Exit):
    """Output cannot be written: its reader has left, as `| head` does, or its disk is full."""


def open_closed_streams() -> None:
    """Opens /dev/null on closed streams, or the next file opened would get their output."""
    for descriptor, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
        if stream is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)


def standard_input() -> BinaryIO | None:
    return None if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer


def write(data: bytes, *, err: bool = False, is_transient: bool = False) -> None:
    """Writes unbuffered, so that the two streams stay in order. Transient text is erased later."""
    descriptor = STDERR if err else STDOUT
    if is_transient:
        (_transient.discard if data == ERASE else _transient.add)(descriptor)
    elif data:
        (_unfinished.discard if data.endswith(b"\n") else _unfinished.add)(descriptor)
    try:
        _write_all(descriptor, memoryview(data))
    except BrokenPipeError:
        import signal

        raise OutputFailed(128 + signal.SIGPIPE) from None
    except OSError as error:
        # A failure on standard error does not end the job: progress matters little, and a task's
        # standard error is also in its log.
        if not err:
            say(f"cannot write to standard output: {error.strerror}")
            raise OutputFailed(1) from None


def _write_all(descriptor: int, data: memoryview) -> None:
    """A write is cut short when we are suspended, or if the pipe's maker left it non-blocking."""
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def end_line() -> None:
    """Give what follows on standard error a line of its own, without changing standard output."""
    if STDERR in _unfinished or (_unfinished and os.isatty(STDOUT) and os.isatty(STDERR)):
        write(b"\n", err=True)
    _unfinished.clear()


def say(message: str) -> None:
    """Writes a message to standard error, and ignores it if nobody reads that any more."""
    with suppress(OutputFailed):
        if STDERR in _transient:
            write(ERASE, err=True, is_transient=True)
        end_line()
        write(f"matrix: {message}\n".encode(errors="backslashreplace"), err=True)


def line(text: str) -> None:
    write(f"{text}\n".encode(errors="backslashreplace"))


def show(rows: Iterable[Row], columns: Sequence[str], *, as_json: bool) -> None:
    """Streams the rows to standard output: whole as JSON lines, or `columns` of them as a table."""
    if as_json:
        texts = map(json.dumps, rows)
        while block := list(itertools.islice(texts, ROWS_PER_BLOCK)):
            line("\n".join(block))
        return
    headings = [column.upper().replace("_", " ") for column in columns]
    cells = ([_cell(row[column]) for column in columns] for row in rows)
    for block in aligned_blocks(headings, cells):
        line("\n".join(block))


def _cell(value: object) -> str:
    if isinstance(value, list):
        value = ",".join(value) or None
    if isinstance(value, float):
        return f"{value:.2f}"
    return "-" if value is None else printable(str(value))
