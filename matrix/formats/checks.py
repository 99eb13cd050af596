"""Refusing, before anything is submitted, values that a command cannot take."""

import os
import re
from collections.abc import Iterator
from itertools import chain

from matrix.formats.commands import Compiled
from matrix.model.command import Command
from matrix.model.errors import InputError
from matrix.model.job import Chunk

MAX_ARGUMENT_BYTES = 128 * 1024 - 1
"""Linux's limit on one argument."""

_LONG_VALUE_BYTES = 1024
"""A chunk with no value this long is not worth checking task by task."""

# Bash reads a leading 0 as octal, and wraps around past 63 bits.
_INTEGER = re.compile(rb"0|-?[1-9][0-9]{0,17}")


def checked(chunks: Iterator[Chunk], compiled: Compiled) -> Iterator[Chunk]:
    for chunk in chunks:
        if chunk.rows is not None:
            for placeholder in compiled.integers:
                for index, row in chunk.tasks():
                    check_integer(placeholder.fill(index, row), f"task {index}")
            values = chain.from_iterable(chunk.rows)
            if compiled.command.words and max(map(len, values), default=0) >= _LONG_VALUE_BYTES:
                _check_lengths(chunk, compiled.command)
        yield chunk


def check_integer(value: bytes, task: str) -> None:
    if not _INTEGER.fullmatch(value):
        raise InputError(
            f"{task} has the value {os.fsdecode(value[:80])!r}, but its placeholder is "
            "where bash may evaluate it, such as $((...)), ${...} or [[ -eq ]].\n"
            "Only an integer with no leading zero is safe there. "
            'If you trust the values, assign them first: v={}; ... "$v".'
        )


def _check_lengths(chunk: Chunk, command: Command) -> None:
    for index, values in chunk.tasks():
        longest = max(map(len, command.argv(index, values)))
        if longest > MAX_ARGUMENT_BYTES:
            raise InputError(
                f"task {index} has an argument of {longest:,} bytes, and Linux allows "
                f"{MAX_ARGUMENT_BYTES:,}.\nPut long data in a file, and give the task its name."
            )
