"""Refusing output patterns that give two tasks one file."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING

from matrix.formats.scratch import scratch_database
from matrix.model.errors import InputError
from matrix.model.job import Chunk, Destination
from matrix.model.pattern import INDEX, Pattern

if TYPE_CHECKING:
    from sqlite3 import Connection

_DEVNULL = os.fsencode(os.devnull)
_SCHEMA = "CREATE TABLE files (path BLOB PRIMARY KEY, task INTEGER) WITHOUT ROWID"


def distinct_outputs(
    chunks: Iterable[Chunk],
    *outputs: Destination | None,
    directory: bytes | None = None,
    name_of: Callable[[int], str] | None = None,
) -> Iterator[Chunk]:
    """Passes the chunks through, and raises InputError at the first task to reuse another's file.

    Relative names start in `directory`, by default the current one. Links are not followed.
    One task may send both of its streams to one file. `name_of` names a task by its row.
    """
    patterns = list({output for output in outputs if isinstance(output, Pattern)})
    remaining = iter(chunks)
    first = next(remaining, None)
    if first is None:
        return
    base = os.path.join(directory or os.getcwdb(), b"")
    if _differ_by_index(patterns, base, is_array=first.rows is None):
        yield from chain([first], remaining)
        return
    with scratch_database(_SCHEMA, "check that each task has its own output file") as seen:
        for chunk in chain([first], remaining):
            _record_files(seen, _files(chunk, patterns, base), name_of)
            yield chunk


def _differ_by_index(patterns: list[Pattern], base: bytes, *, is_array: bool) -> bool:
    """Whether the names are sure to be distinct, without trying every task."""
    shapes = set()
    for pattern in patterns:
        if not is_array and any(
            placeholder.column != INDEX for placeholder in pattern.placeholders()
        ):
            return False
        one, two = (_resolve(pattern.fill(index, [b"%d" % index]), base) for index in (1, 2))
        if one == two != _DEVNULL:
            return False
        # Names that differ in more than their digits cannot meet.
        shapes.add(one.translate(None, b"0123456789"))
    return len(shapes) == len(patterns)


def _files(chunk: Chunk, patterns: list[Pattern], base: bytes) -> list[tuple[bytes, int]]:
    files = dict.fromkeys(
        (_resolve(name, base), index)
        for index, values in chunk.tasks()
        for pattern in patterns
        if (name := pattern.fill(index, values))
    )
    return [file for file in files if file[0] != _DEVNULL]


def _resolve(name: bytes, base: bytes) -> bytes:
    return os.path.normpath(name if name.startswith(b"/") else base + name)


def _record_files(
    seen: "Connection", files: list[tuple[bytes, int]], name_of: Callable[[int], str] | None
) -> None:
    if seen.executemany("INSERT OR IGNORE INTO files VALUES (?, ?)", files).rowcount == len(files):
        return
    for path, index in files:
        (owner,) = seen.execute("SELECT task FROM files WHERE path = ?", (path,)).fetchone()
        if owner != index:
            both = (
                f"{name_of(owner)} and {name_of(index)}"
                if name_of
                else f"tasks {owner} and {index}"
            )
            raise InputError(
                f"{both} would both write to {os.fsdecode(path)}.\n"
                "Add {#}, the task's index, to the pattern of --stdout, --stderr or --outputs."
            )
