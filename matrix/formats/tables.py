"""Lays out rows of text in columns. Every plain-text table that MATRIX prints comes from here."""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from operator import call

ROWS_PER_BLOCK = 1000

Cells = Sequence[str]


def aligned(rows: Sequence[Cells], *, right: Container[int] = (), gap: int = 2) -> list[str]:
    """Returns a line for each row. `right` has the columns to right-align, counted from 0."""
    return _lines(rows, _widths(rows), right, gap)


def aligned_blocks(headings: Cells, rows: Iterable[Cells]) -> Iterator[list[str]]:
    """Yields a table of any length as blocks of lines. With no rows it yields nothing.

    The first block sets the widths, so a longer cell in a later block shifts the rest of its line.
    """
    remaining = iter(rows)
    widths: list[int] = []
    while block := list(islice(remaining, ROWS_PER_BLOCK)):
        if not widths:
            block.insert(0, headings)
            widths = _widths(block)
        yield _lines(block, widths)


def _widths(rows: Sequence[Cells]) -> list[int]:
    return [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]


def _lines(
    rows: Sequence[Cells], widths: Sequence[int], right: Container[int] = (), gap: int = 2
) -> list[str]:
    pads = [str.rjust if column in right else str.ljust for column in range(len(widths))]
    separator = " " * gap
    return [separator.join(map(call, pads, row, widths)).rstrip() for row in rows]
