"""Finding a sheet's header and its separator, from the columns that the command uses."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Literal, NamedTuple, Self

from msgspec import Struct

from matrix.formats.placeholders import Columns, UsedColumns
from matrix.model.errors import InputError

HEADER_LINES = 200
"""How far down a header is looked for."""
SPACE = " "
"""As a separator, any run of spaces and tabs."""

_MARKS = "\t,;"
_WORDS = {"space": SPACE, "tab": "\t", "\\t": "\t"}
_QUOTED = re.compile(r'"[^"]*"')
_TAB = re.compile(r'("[^"]*")|\t')
_ROW_NAME = re.compile(r'"[^"]+" +[^\s,;]')
_ILLUMINA = re.compile(r'"?\[(?:Header|Reads|Settings|Data)\]', re.IGNORECASE)
_DATA_SECTION = re.compile(r'"?\[\w*Data\]"?[\s,;]*', re.IGNORECASE)


class SheetOptions(Struct, frozen=True):
    """What the user has said of a sheet. Whatever is None is found from the sheet itself."""

    separator: str | None = None
    header: int | Literal["none"] | None = None
    are_keys: bool = False
    """They are keys of a workflow's task, not flags."""

    @classmethod
    def parse(cls, sep: str | None, header: str | None, *, are_keys: bool = False) -> Self:
        dashes = "" if are_keys else "--"
        if sep is not None:
            sep = _WORDS.get(sep.lower(), sep)
            if len(sep) != 1 or sep in '"\r\n\0':
                raise InputError(
                    f"{dashes}sep takes one character other than a quote, or space, or tab, "
                    f"not {sep[:40]!r}."
                )
        if header is None:
            return cls(sep, None, are_keys)
        if header.lower() == "none":
            return cls(sep, "none", are_keys)
        if not re.fullmatch(r"[1-9][0-9]{0,8}", header):
            raise InputError(
                f"{dashes}header takes the number of the line that names the columns, from 1, "
                f"or none, not {header[:40]!r}."
            )
        return cls(sep, int(header), are_keys)

    def spelled(self, option: str, value: int | str) -> str:
        """What to type, for a message."""
        if not self.are_keys:
            return f"--{option} {value!r}" if value in (",", ";") else f"--{option} {value}"
        is_bare = isinstance(value, int) or value == "LINE"
        return f"{option} = {value}" if is_bare else f'{option} = "{value}"'


class Header(NamedTuple):
    at: int
    """Its place among the lines that were searched."""
    separators: list[str]
    """More than one if the sheet does not show which is meant."""


class _Fit(NamedTuple):
    """How well a line would do as the header. Earlier fields count for more."""

    named: int
    is_wide_enough: bool
    is_not_echoed: bool
    """A comment or a title may mention the columns that the next line has."""
    matches_next_row: bool
    is_not_spaced: bool


def find_header(lines: list[str], used: UsedColumns, options: SheetOptions) -> Header | None:
    """The first line with the most of the columns that are used. None if all lines are blank.

    Only a column's name can show that the header is below a line that is not a comment.
    """
    search = _Search(lines, used, options.separator)
    filled = [at for at, line in enumerate(lines) if not is_blank(line)]
    if not filled:
        return None
    plain = next((at for at in filled if not is_hashed(lines[at])), None)
    if options.header is not None:
        candidates = [plain if options.header == "none" and plain is not None else filled[0]]
    elif _ILLUMINA.match(lines[filled[0]]) and (tables := _data_sections(lines, filled)):
        candidates = tables
    else:
        candidates = filled[:HEADER_LINES]
    last_unnamed = max(candidates[0], plain or 0)
    best: tuple[_Fit, Header] | None = None
    for at in candidates:
        for fit, header in search.readings(at, must_name=at > last_unnamed):
            if best is None or fit > best[0]:
                best = fit, header
        if best and best[0] == (len(used.names), True, True, True, True):
            break
    assert best is not None
    return best[1]


def _data_sections(lines: list[str], filled: list[int]) -> list[int]:
    """The first line of each [Data] section. Illumina's other sections hold keys and values."""
    return [below for at, below in pairwise(filled) if _DATA_SECTION.fullmatch(lines[at])]


class _Search:
    def __init__(self, lines: list[str], used: UsedColumns, separator: str | None) -> None:
        self._lines, self._used, self._separator = lines, used, separator

    def readings(self, at: int, *, must_name: bool) -> Iterator[tuple[_Fit, Header]]:
        """The ways in which this line could be the header."""
        line = self._lines[at]
        marks = [mark for mark in _MARKS if mark in _QUOTED.sub("_", line)]
        separators = [self._separator] if self._separator else marks or [",", SPACE]
        named = {one: self._named(at, one) for one in separators}
        if must_name and not any(named.values()):
            return
        below = self._rows_below(at)
        if self._separator:
            choices = [separators]
        else:
            # A quoted cell may span lines.
            text = "\n".join(self._lines[row] for row in (at, *below))
            unquoted = _QUOTED.sub("_", text).split("\n")
            most = [mark for mark in marks if named[mark] == max(named.values())]
            is_r_vector = not marks and below and _ROW_NAME.match(self._lines[below[0]])
            choices = [[SPACE] if is_r_vector else _likeliest(unquoted, most)]
            has_spaced_row = not below or len(self._cells(below[0], SPACE)) > 1
            needs_cells = self._used.width > 1 and has_spaced_row and not is_hashed(line)
            if not marks and SPACE in line.strip() and (named[SPACE] or needs_cells):
                choices.append([SPACE])
        for choice in choices:
            yield self._fit(at, below[0] if below else None, choice[0]), Header(at, choice)

    def _fit(self, at: int, below: int | None, separator: str) -> _Fit:
        names, named = self._names(at, separator), self._named(at, separator)
        line, is_echoed, matches = self._lines[at], False, True
        if below is not None:
            cells = self._cells(below, separator)
            lists_them = is_hashed(line) and all(cell in line for cell in cells)
            if lists_them or line.startswith("# ") or separator == SPACE:
                is_echoed = 0 < named <= self._named(below, separator)
            matches = has_width(cells, len(names))
        is_wide_enough = len(names) >= self._used.width
        return _Fit(named, is_wide_enough, not is_echoed, matches, separator != SPACE)

    def _rows_below(self, at: int) -> list[int]:
        below = [row for row in range(at + 1, len(self._lines)) if not is_blank(self._lines[row])]
        return [row for row in below if not is_hashed(self._lines[row])] or below

    def _named(self, at: int, separator: str) -> int:
        names = self._names(at, separator)
        return self._used.count_in(Columns(len(names), tuple(names)))

    def _names(self, at: int, separator: str) -> list[str]:
        return names_in(self._cells(at, separator), separator)

    def _cells(self, at: int, separator: str) -> list[str]:
        return first_row(islice(self._lines, at, None), separator)


def _likeliest(unquoted: list[str], marks: Sequence[str]) -> list[str]:
    """Of these marks, or of all for a single column, the one that cuts every line alike."""
    first = next((line for line in unquoted if any(mark in line for mark in _MARKS)), ",")
    present = [mark for mark in marks if mark in first] or [m for m in _MARKS if m in first]
    even = [mark for mark in present if len({line.count(mark) for line in unquoted}) == 1]
    return ["\t"] if "\t" in even else even or [max(present, key=first.count)]


def split_rows(lines: Iterator[str], separator: str, *, strict: bool) -> Iterator[list[str]]:
    if separator == SPACE:
        lines = (_TAB.sub(lambda found: found[1] or SPACE, line).strip(SPACE) for line in lines)
    ended = (line + "\n" for line in lines)
    return csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=strict)


def first_row(lines: Iterator[str], separator: str) -> list[str]:
    """Tolerates stray quotes, since the line may be a title or a comment."""
    try:
        return [cell.strip() for cell in next(split_rows(lines, separator, strict=False), [])]
    except csv.Error:
        return []


def names_in(cells: list[str], separator: str) -> list[str]:
    """A header's cells, without the empty ones at its end, or the # of `# x y`."""
    if separator == SPACE and cells[:1] == ["#"]:
        cells = cells[1:]
    return cells[: max((n for n, cell in enumerate(cells, 1) if cell), default=0)]


def has_width(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not any(cells[width:])


def is_blank(line: str) -> bool:
    return not line.strip().strip(_MARKS + ' "')


def is_hashed(line: str) -> bool:
    return line.lstrip(SPACE).startswith("#")
