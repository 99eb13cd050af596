"""Writes CSV in which users' text stays text."""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterable, Sequence

from matrix.cli.render.terminal import write
from matrix.formats.wording import printable

_ROWS_PER_WRITE = 1024
_FORMULA = tuple("=+-@")
_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")


def write_csv(rows: Iterable[Sequence[object]], *, keeps_numbers: bool = False) -> None:
    """With `keeps_numbers`, text such as -1.5 is left as it is. No formula looks like that."""

    def cell(value: object) -> object:
        if not isinstance(value, str | list):
            return value
        text = value if isinstance(value, str) else " ".join(value)
        return text if keeps_numbers and _NUMBER.fullmatch(text) else _as_text(text)

    cells = (list(map(cell, row)) for row in rows)
    while some := list(itertools.islice(cells, _ROWS_PER_WRITE)):
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(some)
        write(text.getvalue().encode())


def _as_text(text: str) -> str:
    """Returns the text on one line, in a form that no spreadsheet takes for a formula."""
    if not text.isprintable():
        text = printable(os.fsencode(text))
    return "'" + text if text.lstrip().startswith(_FORMULA) else text
