"""`foreach` in a workflow: a task for each row of a sheet."""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from matrix.formats.lines import Say, TextFile
from matrix.formats.placeholders import PARTS, Columns, UsedColumns, compile_pattern
from matrix.formats.sheet_header import SheetOptions
from matrix.formats.sheets import open_sheet
from matrix.model.errors import InputError
from matrix.model.pattern import INDEX, Pattern, Placeholder


class WholeSheet(NamedTuple):
    file: str
    columns: Columns
    rows: list[tuple[int, list[bytes]]]
    """Each row's line, and its cells."""


def columns_used(name: str, patterns: Iterable[str]) -> UsedColumns:
    """Outside the task's name, {name} needs no column."""
    used = UsedColumns.of([name, *patterns])
    own = UsedColumns.of("{name" + part + "}" for part in PARTS).names
    return replace(used, names=used.names - own | UsedColumns.of([name]).names)


def read_whole(
    path: str, used: UsedColumns, options: SheetOptions, say: Say, most: int
) -> WholeSheet:
    if path == "-" or "\0" in path:
        raise InputError(f"foreach takes the name of a file, not {path!r}.")
    sheet = open_sheet(file := TextFile(path, None, say=say), used, options)
    rows = []
    for cells in sheet.rows:
        rows.append((sheet.lines[-1], cells))
        if len(rows) > most:
            raise InputError(f"{file.name} has more than the limit of {most:,} rows.")
    return WholeSheet(file.name, sheet.columns, rows)


class Row(NamedTuple):
    foreach: "Foreach"
    line: int
    values: list[bytes]
    """Its cells, its task's name, and its number, which is what `{#}` stands for."""


class Foreach:
    """One [[task]] with `foreach`."""

    def __init__(self, sheet: WholeSheet, name: str) -> None:
        self.sheet, self.name = sheet, name
        self.columns = replace(sheet.columns, others=("name",))
        self.pattern = cache(self._pattern)
        self._name = self.numbered(compile_pattern(os.fsencode(name), sheet.columns))
        if not self._name.placeholders():
            example = f"{name}-{{{sheet.columns.names[0] or 1}}}"
            raise InputError(f'with foreach, the name needs a placeholder, as in "{example}".')

    def rows(self) -> Iterator[tuple[str, Row]]:
        """With the names of their tasks."""
        for number, (line, cells) in enumerate(self.sheet.rows, 1):
            values = [*cells, b"", b"%d" % number]
            name = values[-2] = self._name.fill(0, values)
            yield name.decode(errors="surrogateescape"), Row(self, line, values)

    def numbered(self, pattern: Pattern) -> Pattern:
        """With the row's number in place of the task's index."""
        return Pattern(
            tuple(
                one if isinstance(one, bytes) else self.column_of(one) for one in pattern.fragments
            )
        )

    def column_of(self, placeholder: Placeholder) -> Placeholder:
        is_index = placeholder.column == INDEX
        return replace(placeholder, column=self.columns.count + 2) if is_index else placeholder

    def _pattern(self, text: str) -> Pattern:
        return self.numbered(compile_pattern(os.fsencode(text), self.columns))
