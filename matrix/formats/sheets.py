"""Sample sheets: a header, then one row per task."""

import csv
import os
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from msgspec import Struct

from matrix.formats.lines import TextFile
from matrix.formats.placeholders import Columns
from matrix.model.errors import InputError

_DELIMITERS = "\t,;"
_SAMPLE_LINES = 100
_QUOTED = re.compile(r'"[^"]*"')
_DECLARATION = re.compile(r'"?sep=([\t,;])"?', re.IGNORECASE)
_TOTAL = re.compile(r"(?:grand |sub)?totals?:?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[.,]?[0-9][0-9.,]*(?:[eE][-+]?[0-9]+)?")
_SYMBOL = (
    r"(?:[pnuµμmcdkMGT]?(?:m|g|s|[lL]|M|mol|Hz|Pa|bar|J|eV|W|V|A|N|K|Da|bp|i?B)"
    r"|sec|min|h|d|yr|(?:second|minute|hour|day|year)s|°[CF]?|deg[CF]?|rad|Å|atm|kcal|rpm"
    r"|ppm|%|[$€£]|USD|EUR)(?:\^?-?[0-9²³])?"
)
_UNIT = re.compile(rf"-|\[.*\]|\(.*\)|(?:1/)?{_SYMBOL}(?:[/*· ]{_SYMBOL})*")


class _Record(NamedTuple):
    line: int
    """The line on which the row starts."""
    cells: list[str]


class Sheet(Struct, frozen=True):
    columns: Columns
    rows: Iterator[list[bytes]]
    lines: "array[int]"
    """The line of each row that has been read so far."""


def open_sheet(file: TextFile) -> Sheet:
    if (sheet := read_sheet(file)) is None:
        raise InputError(f"{file.name} is empty. It needs a header that names its columns.")
    return sheet


def read_sheet(file: TextFile) -> Sheet | None:
    """Reads the header now and the rows on demand. None if there is not even a header."""
    lines = map(os.fsdecode, file.lines())
    sample = list(islice(lines, _SAMPLE_LINES))
    if sample and (declared := _DECLARATION.fullmatch(sample[0])):
        delimiter, sample[0] = declared[1], ""
    else:
        delimiter = _find_delimiter(file, sample)
    records = _records(file, chain(sample, lines), delimiter)
    header = next(records, None)
    if header is None:
        return None
    line, names = header
    while not names[-1]:
        names.pop()
    _check_header(file, line, names)
    columns = Columns(len(names), tuple(names), f"{file.name}, line {line}")
    first = list(islice(records, _SAMPLE_LINES))
    _refuse_units(file, first)
    seen = array("I")
    return Sheet(columns, _rows(file, chain(first, records), header, seen), seen)


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _find_delimiter(file: TextFile, sample: list[str]) -> str:
    """Returns the delimiter of the first line that has one.

    If that line has several, the one that cuts every line into as many cells wins.
    """
    unquoted = _QUOTED.sub("_", "\n".join(sample)).split("\n")
    lines = [line for line in unquoted if line.strip(_DELIMITERS + " ")]
    first = next((line for line in lines if any(mark in line for mark in _DELIMITERS)), ",")
    present = [mark for mark in _DELIMITERS if mark in first]
    even = [mark for mark in present if len({line.count(mark) for line in lines}) == 1]
    if "," in even and ";" in even and "\t" not in even:
        raise file.error(
            next(number for number, line in enumerate(sample, 1) if "," in line),
            "the cells could be separated by commas or by semicolons. "
            'Put "quotes" around the cells that hold the other.',
        )
    return even[0] if even else max(present, key=first.count)


def _records(file: TextFile, lines: Iterable[str], delimiter: str) -> Iterator[_Record]:
    """The rows that are not blank. Spaces around a cell count only inside its quotes."""
    written: list[str] = []

    def feed() -> Iterator[str]:
        for line in lines:
            written.append(line)
            yield line + "\n"

    number = 1
    try:
        for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
            trimmed = [cell.strip() for cell in cells]
            if any(trimmed):
                if trimmed != cells:
                    text = "\n".join(written)
                    trimmed = [cell if _in_quotes(cell) in text else cell.strip() for cell in cells]
                yield _Record(number, trimmed)
            number += len(written)
            written.clear()
    except csv.Error as error:
        raise file.error(
            number,
            f"the row cannot be read ({error}). A cell that opens with a quote must end with one, "
            f'a quote inside it is written "", and it holds at most {csv.field_size_limit():,} '
            "characters.",
        ) from None


def _in_quotes(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _check_header(file: TextFile, line: int, names: list[str]) -> None:
    if all(map(is_number, names)):
        raise file.error(
            line, "the header is all numbers. Add a first line that names the columns."
        )
    for name, count in Counter(name.strip() for name in names).items():
        if name and count > 1:
            raise file.error(line, f"the header has {count} columns named {name!r}. Rename one.")


def _refuse_units(file: TextFile, records: list[_Record]) -> None:
    """Refuses a first row that has a unit above each column of numbers."""
    if len(records) < 2:
        return
    (line, cells), *rest = records
    units = []
    for column, cell in enumerate(cells):
        below = [row[column] for _, row in rest if column < len(row) and row[column]]
        if cell and below and all(map(is_number, below)):
            if not _UNIT.fullmatch(cell):
                return
            units.append(cell)
    # A dash also marks a value that is missing from a row that has others.
    if any(unit != "-" for unit in units) or (units and set(cells) <= {"", "-"}):
        raise file.error(
            line, f"it looks like a row of units ({', '.join(units)}), not a task. Delete it."
        )


def _rows(
    file: TextFile, records: Iterator[_Record], header: _Record, seen: "array[int]"
) -> Iterator[list[bytes]]:
    header_line, names = header
    width = len(names)
    for line, cells in records:
        if len(cells) != width:
            if len(cells) < width or any(cells[width:]):
                raise file.error(line, _ragged(len(cells), width, header_line))
            del cells[width:]
        if cells == names:
            raise file.error(line, f"it repeats the header of line {header_line}. Delete it.")
        if "" in cells and _TOTAL.fullmatch(cells[0]):
            raise file.error(line, "it looks like a row of totals, not a task. Delete it.")
        seen.append(line)
        yield [os.fsencode(cell) for cell in cells]


def _ragged(found: int, width: int, header_line: int) -> str:
    fix = (
        "Add the missing cells, even if empty, or delete the row."
        if found < width
        else f"If line {header_line} is a title, delete it. Otherwise name every column, "
        'and put "quotes" around cells that hold the separator.'
    )
    cells = "1 cell" if found == 1 else f"{found} cells"
    return f"the row has {cells}, but the header on line {header_line} has {width}. {fix}"
