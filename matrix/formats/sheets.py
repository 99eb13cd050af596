"""Sample sheets: a header, then one row per task."""

import csv
import os
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from msgspec import Struct
from msgspec.structs import replace

from matrix.formats.lines import TextFile
from matrix.formats.placeholders import Columns, UsedColumns
from matrix.formats.sheet_cells import hashed_values, is_total, units_in
from matrix.formats.sheet_header import (
    HEADER_LINES,
    SheetOptions,
    find_header,
    first_row,
    has_width,
    is_blank,
    is_hashed,
    names_in,
    split_rows,
)
from matrix.formats.wording import plural, shortened
from matrix.model.errors import InputError

_SAMPLE_ROWS = 100
_MOST_COMMENTS = 100_000
"""How many lines are read ahead, at most, to find a row that does not start with #."""
_DECLARATION = re.compile(r'"?sep=([^"])"?[\t,;]*', re.IGNORECASE)
_SECTION = re.compile(r'"?(?:\[\w+\]|```\w*)"?[\s,;]*')
"""The heading of one of Illumina's sections, or a fence of Markdown."""

_Line = tuple[int, str]


class _Record(Struct, frozen=True, gc=False):
    line: int
    """The line on which the row starts."""
    text: str
    cells: list[str]


class Sheet(Struct, frozen=True):
    columns: Columns
    rows: Iterator[list[bytes]]
    lines: "array[int]"
    """The line of each row that has been read so far."""


def open_sheet(file: TextFile, used: UsedColumns, options: SheetOptions) -> Sheet:
    """Reads the header now and the rows on demand. Some notes come after the last row."""
    return _Reader(file, used, options).sheet()


class _Tally:
    """Lines that get one note between them."""

    def __init__(self) -> None:
        self.first = self.count = 0

    def add(self, line: int) -> None:
        self.first, self.count = self.first or line, self.count + 1


class _Reader:
    def __init__(self, file: TextFile, used: UsedColumns, options: SheetOptions) -> None:
        self._file, self._used, self._options = file, used, options
        self._guesses = options.header is None
        self._comments, self._hashed_rows = _Tally(), _Tally()
        self._repeats, self._totals = _Tally(), _Tally()
        self._above, self._separator, lines = self._find_table()
        self._header, lines = self._read_header(lines)
        self._width = len(self._header.cells)
        self._as_written = options.spelled("header", self._header.line)
        filled = [text for _, text in self._above if not is_blank(text)]
        if filled and _SECTION.fullmatch(filled[-1]):
            lines = self._until_next_section(lines)
        self._lines = lines

    def sheet(self) -> Sheet:
        self._note_lines_above()
        names = self._header.cells
        if self._options.header == "none":
            names = [str(n) for n in range(1, self._width + 1)]
        columns = self._columns(names)
        self._used.check(columns)
        values, lines = self._find_hashed_values(self._lines)
        records = self._records(lines, values)
        first = list(islice(records, _SAMPLE_ROWS))
        if self._has_row_names(first):
            self._file.note(
                self._header.line,
                "the header is one cell short, as R writes it, so it names the cells after each "
                "row's first.",
            )
            self._width += 1
            columns = self._columns(["", *names])
        if self._guesses and (units := units_in([one.cells for one in first])):
            raise self._not_a_task(first[0].line, f"units ({', '.join(units)})")
        seen = array("I")
        columns = replace(columns, names=_numbered_if_shared(columns.names))
        return Sheet(columns, self._rows(chain(first, records), seen), seen)

    def _find_table(self) -> tuple[list[_Line], str, Iterator[_Line]]:
        """Returns some lines above the header, the separator, and the lines from the header on."""
        file, options = self._file, self._options
        lines: Iterator[_Line] = enumerate(map(os.fsdecode, file.lines()), 1)
        top = list(islice(lines, 1))
        if top and (declared := _DECLARATION.fullmatch(top[0][1])):
            options = SheetOptions(options.separator or declared[1], options.header)
            top = [(1, "")]
        lines, above = chain(top, lines), []
        if isinstance(options.header, int):
            above = list(islice(lines, max(0, options.header - 2), options.header - 1))
        sample = list(islice(lines, HEADER_LINES + _SAMPLE_ROWS))
        if isinstance(options.header, int) and (not sample or is_blank(sample[0][1])):
            problem = "it is empty" if sample else "the file ends before it"
            raise file.error(options.header, f"{problem}, so it cannot be the header.")
        while (header := find_header([text for _, text in sample], self._used, options)) is None:
            if not (sample := list(islice(lines, HEADER_LINES + _SAMPLE_ROWS))):
                if options.header == "none":
                    return [], ",", iter(())
                raise InputError(f"{file.name} is empty. It needs a header that names its columns.")
        if len(header.separators) > 1:
            choices = " or ".join(self._options.spelled("sep", one) for one in header.separators)
            raise file.error(
                sample[header.at][0],
                f"the cells could be separated by commas or by semicolons. Add {choices}.",
            )
        return above + sample[: header.at], header.separators[0], chain(sample[header.at :], lines)

    def _read_header(self, lines: Iterator[_Line]) -> tuple[_Record, Iterator[_Line]]:
        """Also returns the lines of the rows. With no header, the first row gives the width."""
        first = next(self._records(lines, None), None)
        if first is None:
            if self._options.header != "none":
                raise InputError(f"{self._file.name} has no header that names its columns.")
            return _Record(1, "", [""] * max(1, self._used.width)), lines
        if self._options.header != "none":
            return replace(first, cells=names_in(first.cells, self._separator)), lines
        above, self._above = self._above, []
        return first, chain(above, enumerate(first.text.split("\n"), first.line), lines)

    def _columns(self, names: list[str]) -> Columns:
        spelled = self._options.spelled
        advice, choices = f"If the sheet is misread, add {spelled('sep', 'CHAR')}", None
        if self._guesses:
            choices = spelled("header", "none"), self._as_written
            advice += f", {spelled('header', 'LINE')} or {choices[0]}"
        origin = f"{self._file.name}, line {self._header.line}"
        return Columns(
            len(names), tuple(names), origin, advice=advice + ".", header_choices=choices
        )

    def _note_lines_above(self) -> None:
        titles = _Tally()
        for line, text in self._above if self._guesses else ():
            if not is_blank(text):
                (self._comments if is_hashed(text) else titles).add(line)
        if titles.count:
            self._file.note(
                self._header.line,
                f"it is the header, so skipped {plural(titles.count, 'line')} above it.",
            )

    def _until_next_section(self, lines: Iterator[_Line]) -> Iterator[_Line]:
        for line, text in lines:
            if _SECTION.fullmatch(text):
                self._file.note(line, f"the table ends at {text.rstrip(',; ')!r}.")
                return
            yield line, text

    def _find_hashed_values(
        self, lines: Iterator[_Line]
    ) -> tuple[re.Pattern[str], Iterator[_Line]]:
        """Reads ahead, to tell the first cells that start with # from comments."""
        ahead, has_plain = [], False
        for line, text in lines:
            ahead.append((line, text))
            has_plain = has_plain or not (is_hashed(text) or is_blank(text))
            if len(ahead) >= (_SAMPLE_ROWS if has_plain else _MOST_COMMENTS):
                break
        are_all = not (has_plain and self._guesses)
        return hashed_values([text for _, text in ahead], are_all=are_all), chain(ahead, lines)

    def _is_comment(self, line: int, text: str, values: re.Pattern[str]) -> bool:
        if not is_hashed(text):
            return False
        cells = first_row(iter([text]), self._separator)
        value = values.fullmatch(cells[0]) if cells else None
        if value and not value["doubtful"]:
            return False
        is_row = bool(value) and has_width(cells, self._width)
        (self._hashed_rows if is_row else self._comments).add(line)
        return not is_row

    def _records(self, lines: Iterable[_Line], values: re.Pattern[str] | None) -> Iterator[_Record]:
        """The rows that are not blank. Spaces around a cell count only inside its quotes.

        Without `values`, no line is a comment.
        """
        written: list[str] = []
        start = 0

        def feed() -> Iterator[str]:
            nonlocal start
            for line, text in lines:
                if not written:
                    start = line
                    if "#" in text and values and self._is_comment(line, text, values):
                        continue
                written.append(text)
                yield text

        try:
            for cells in split_rows(feed(), self._separator, strict=True):
                trimmed = list(map(str.strip, cells))
                text = "\n".join(written)
                written.clear()
                if any(trimmed):
                    if trimmed != cells:
                        trimmed = [one if _in_quotes(one) in text else one.strip() for one in cells]
                    yield _Record(start, text, trimmed)
        except csv.Error as error:
            raise self._file.error(
                start,
                f"the row cannot be read ({error}). A cell that opens with a quote must end with "
                f'one, a quote inside it is written "", and it holds at most '
                f"{csv.field_size_limit():,} characters. If the separator is not "
                f"{self._separator!r}, add {self._options.spelled('sep', 'CHAR')}.",
            ) from None

    def _is_one_short(self, records: list[_Record]) -> bool:
        """Whether each row has a cell more than the header, and a first cell of its own."""
        return (
            self._options.header != "none"
            and all(len(one.cells) == self._width + 1 for one in records)
            and any(one.cells[-1] for one in records)
            and len({one.cells[0] for one in records}) == len(records)
        )

    def _has_row_names(self, records: list[_Record]) -> bool:
        """R's write.table starts each row with a name, and has no cell for it in the header.

        A separator inside a cell of every row looks the same, so it takes two signs of R.
        """
        if not self._is_one_short(records):
            return False
        is_quoted = self._header.text.startswith('"') and records[0].text.startswith('"')
        is_numbered = all(one.cells[0].isdecimal() for one in records)
        signs = is_quoted or self._separator == "\t", is_numbered, self._width > 1
        if sum(signs) >= 2 or (self._options.separator and not self._guesses):
            return True
        sep = {"\t": "tab", " ": "space"}.get(self._separator, self._separator)
        raise self._ragged(
            records[0],
            f" If each row starts with a name that the header leaves out, as in R, add "
            f"{self._options.spelled('sep', sep)} and {self._as_written}.",
        )

    def _rows(self, records: Iterator[_Record], seen: "array[int]") -> Iterator[list[bytes]]:
        names, width = self._header.cells, self._width
        for record in records:
            line, cells = record.line, record.cells
            if len(cells) != width:
                if not has_width(cells, width) and cells != names:
                    raise self._ragged(record)
                del cells[width:]
            if cells == names and (self._guesses or len(cells) < width):
                self._repeats.add(line)
                continue
            if self._guesses and is_total(cells[0]):
                if "" in cells:
                    raise self._not_a_task(line, "totals")
                self._totals.add(line)
            seen.append(line)
            yield list(map(os.fsencode, cells))
        self._note_rows()

    def _note_rows(self) -> None:
        quote = 'For a task, put "quotes" around the first cell'
        as_tasks = f", or add {self._as_written}" if self._guesses else ""
        for tally, noun, remark in (
            (self._comments, "comment", f"skipped {{}}. {quote}{as_tasks}."),
            (
                self._repeats,
                "repeat",
                f"skipped {{}} of the header. For tasks, add {self._as_written}.",
            ),
            (
                self._totals,
                "task",
                "made {} of what may be totals. To skip a row, start it with #.",
            ),
            (self._hashed_rows, "task", "took # as data, in {}. A comment starts with '# '."),
        ):
            if tally.count:
                where = f"line {tally.first}" + " and below" * (tally.count > 1)
                counted = remark.format(plural(tally.count, noun))
                self._file.say(f"note: {self._file.name}, {where}: {counted}")

    def _not_a_task(self, line: int, what: str) -> InputError:
        return self._file.error(
            line,
            f"it looks like a row of {what}, not a task. Start it with #, or, if it is a task, "
            f"add {self._as_written}.",
        )

    def _ragged(self, record: _Record, more: str = "") -> InputError:
        spelled, line = self._options.spelled, self._header.line
        if len(record.cells) < self._width:
            fix = "Add the missing cells, even if empty, or start the row with '# '."
        else:
            fix = 'Name every column, and put "quotes" around cells that hold the separator.'
        fix += f"\nIf the separator is not {self._separator!r}, add {spelled('sep', 'CHAR')}."
        if self._guesses:
            fix += f" If line {line} is a title, add {spelled('header', 'LINE')}."
        model = "the row" if self._options.header == "none" else "the header"
        return self._file.error(
            record.line,
            f"the row has {plural(len(record.cells), 'cell')}, but {model} on line {line} has "
            f"{self._width}: {shortened(record.text, 60)!r}. {fix}{more}",
        )


def _numbered_if_shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """Gives each column a name of its own, under which `matrix results` shows it."""
    counts = Counter(filter(None, names))
    return tuple(f"{name}_{n}" if counts[name] > 1 else name for n, name in enumerate(names, 1))


def _in_quotes(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'
