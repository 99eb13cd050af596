"""What a sheet's cells look like: numbers, units, totals, and values that start with #."""

import re

_NUMBER = re.compile(r"[-+]?[.,]?[0-9][0-9.,]*(?:[eE][-+]?[0-9]+)?")
_TOTAL = re.compile(r"(?:grand |sub)?totals?:?", re.IGNORECASE)
_SYMBOL = (
    r"(?:[cmk]?m[23]|[pnuµμmcdkMGT]?(?:m|g|s|[lL]|M|mol|Hz|Pa|bar|J|eV|W|V|A|N|K|Da|bp|i?B)"
    r"|sec|min|h|d|yr|(?:second|minute|hour|day|year)s|°[CF]?|deg[CF]?|rad|Å|atm|kcal|rpm"
    r"|ppm|%|[$€£]|USD|EUR)(?:\^-?[0-9]|[²³])?"
)
_UNIT = re.compile(rf"-|\[.*\]|\(.*\)|(?:1/)?{_SYMBOL}(?:[/*· ]{_SYMBOL}(?:-?[0-9])?)*")
_ALSO_A_VALUE = re.compile(r"-|[A-Za-z][23]?")
_ERROR = r"#(?:N/A|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE)!)"
_COLOUR = r"#(?:[0-9a-fA-F]{6}|[0-9a-fA-F]{8})"
_LETTERED_COLOUR = re.compile(rf"(?=#[0-9]*[a-fA-F]){_COLOUR}\b")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_total(cell: str) -> bool:
    return _TOTAL.fullmatch(cell) is not None


def units_in(rows: list[list[str]]) -> list[str]:
    """The units in the first row, if it has one above each column of numbers."""
    units = []
    for column, cell in enumerate(rows[0] if rows else ()):
        below = [row[column] for row in rows[1:] if column < len(row) and row[column]]
        if cell and below and all(map(is_number, below)):
            if not _UNIT.fullmatch(cell):
                return []
            units.append(cell)
    if units and all(map(_ALSO_A_VALUE.fullmatch, units)):
        # A letter or a dash is a unit only in a row that has other cells, and no value in them.
        others = [cell for cell in rows[0] if cell not in units]
        return units if len(rows[0]) > 1 and set(others) <= {"", "-"} else []
    return units


def hashed_values(lines: list[str], *, are_all: bool) -> re.Pattern[str]:
    """Matches the first cells that start with # and are values, in a sheet with these lines.

    With `are_all` any may be, unless a space follows. Otherwise a colour is, though #A12345 could
    also be a sample that was commented out. Such guesses are in the group `doubtful`.
    """
    has_colours = any(_LETTERED_COLOUR.match(line.lstrip()) for line in lines)
    colour = _COLOUR if has_colours else _LETTERED_COLOUR.pattern
    sure, doubtful = (f"{_ERROR}|{colour}", r"#[^\s#].*") if are_all else (_ERROR, colour)
    return re.compile(f"{sure}|(?P<doubtful>{doubtful})")
