"""From a command line to a job's command and tasks."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO

from msgspec import Struct

from matrix.formats.checks import checked
from matrix.formats.chunking import chunk_indexes, chunk_rows, read_ahead
from matrix.formats.commands import compile_command, values_as_commands
from matrix.formats.lines import Say, TextFile, say_nothing
from matrix.formats.lists import ValueList, combine, split_lists
from matrix.formats.placeholders import Columns, UsedColumns, compile_pattern
from matrix.model.command import Command, Pattern
from matrix.model.errors import InputError
from matrix.model.job import Chunk


class Sources(Struct, frozen=True):
    """The options that say where tasks come from."""

    each: tuple[str, ...] = ()
    file: str | None = None
    array: str | None = None
    csv: str | None = None
    files: str | None = None
    null: bool = False
    allow_empty: bool = False
    sep: str | None = None
    header: str | None = None


class Work(Struct, frozen=True):
    command: Command
    chunks: Iterator[Chunk]
    """Read on demand, once. If reading raises InputError, no chunk may be submitted."""
    max_running: int | None
    columns: Columns
    source: str = ""
    lines: Sequence[int] = ()
    """Of a sheet, as in `Sheet`."""

    def name_of(self, index: int) -> str:
        """A task that has been read, for a message."""
        return f"task {index}" + (
            f" ({self.source}, line {self.lines[index - 1]})" if self.lines else ""
        )

    def pattern(self, text: str) -> Pattern:
        """Compiles an option's pattern, to be filled with these tasks' values."""
        return compile_pattern(os.fsencode(text), self.columns)


class _Tasks(Struct, frozen=True):
    name: str
    columns: Columns
    chunks: Iterator[Chunk]
    append: bool = False
    """A command with no placeholder gets the values as its last arguments."""
    max_running: int | None = None
    lines: Sequence[int] = ()


def read_work(
    words: Sequence[str],
    sources: Sources,
    *,
    pipefail: bool = True,
    environment: Mapping[bytes, bytes],
    stdin: BinaryIO | None,
    patterns: Sequence[str] = (),
    say: Say = say_nothing,
) -> Work:
    """`words` are the command and its lists. `stdin` is None if it is a terminal.

    `patterns` are those of the job's options, which help to find a sheet's header.
    The first chunk is read at once, so most mistakes are raised here, before a cluster is needed.
    """
    typed, lists = split_lists(words, stdin, null=sources.null, say=say)
    lists[:0] = [ValueList(TextFile(path, stdin, sources.null, say)) for path in sources.each]
    _refuse_conflicts(sources, lists, has_command=bool(typed))
    if sources.csv is not None:
        tasks = _open_sheet(TextFile(sources.csv, stdin, say=say), sources, [*typed, *patterns])
    else:
        tasks = _open(sources, lists, stdin, say, has_command=bool(typed))
    if typed:
        compiled = compile_command(
            [os.fsencode(word) for word in typed],
            tasks.columns,
            append=tasks.append,
            pipefail=pipefail,
            environment=environment,
        )
    else:
        compiled = values_as_commands(tasks.columns, pipefail=pipefail)

    chunks = read_ahead(checked(tasks.chunks, compiled))
    if chunks is None and not sources.allow_empty:
        raise InputError(
            f"there are no tasks in {tasks.name}. If that is expected, add --allow-empty."
        )
    return Work(
        compiled.command,
        chunks or iter(()),
        tasks.max_running,
        tasks.columns,
        tasks.name,
        tasks.lines,
    )


def _refuse_conflicts(sources: Sources, lists: list[ValueList], *, has_command: bool) -> None:
    options = {
        "--file": sources.file,
        "--array": sources.array,
        "--csv": sources.csv,
        "--files": sources.files,
        "--each" if sources.each else ":::": lists or None,
    }
    given = [option for option, value in options.items() if value is not None]
    if len(given) > 1:
        raise InputError(
            f"{given[0]} and {given[1]} both say where tasks come from. Use one of them.\n"
            "Only :::, :::: and --each can be combined."
        )
    if has_command and sources.file is not None:
        raise InputError(
            "--file holds whole commands, so no other can be given.\n"
            f"To run this command on each line, use --each {sources.file}."
        )
    if not has_command and given and given[0] in ("--array", "--csv", "--files"):
        raise InputError(f"{given[0]} needs a command after the options, such as ./program {{}}.")
    if sources.csv is None and (sources.sep, sources.header) != (None, None):
        flag = "--header" if sources.sep is None else "--sep"
        raise InputError(f"{flag} applies to --csv. For a file with columns, use --csv FILE.")
    reads_lines = any(isinstance(one.source, TextFile) for one in lists)
    if sources.null and not (reads_lines or sources.file or not (has_command or given)):
        raise InputError("-0 applies to --each, :::: and --file. For piped values, add --each -.")


def _open_sheet(file: TextFile, sources: Sources, patterns: Sequence[str]) -> _Tasks:
    from matrix.formats.sheet_header import SheetOptions
    from matrix.formats.sheets import open_sheet

    options = SheetOptions.parse(sources.sep, sources.header)
    sheet = open_sheet(file, UsedColumns.of(patterns), options)
    return _Tasks(file.name, sheet.columns, chunk_rows(sheet.rows), lines=sheet.lines)


def _open(
    sources: Sources, lists: list[ValueList], stdin: BinaryIO | None, say: Say, *, has_command: bool
) -> _Tasks:
    if sources.array is not None:
        from matrix.formats.arrays import parse_array

        array = parse_array(sources.array)
        chunks = chunk_indexes(array.spans)
        return _Tasks(sources.array, Columns(1), chunks, max_running=array.max_running)
    if sources.files is not None:
        rows = ([path] for path in _list_files(sources.files))
        return _Tasks(sources.files, Columns(1), chunk_rows(rows), append=True)
    if not lists:
        if has_command:
            return _Tasks("the command", Columns(0), chunk_rows([[]]))
        if sources.file is None and stdin is None:
            raise InputError(
                "there is nothing to run. Give a command, or --file with a list of them."
            )
        path = "-" if sources.file is None else sources.file
        lists = [ValueList(TextFile(path, stdin, sources.null, say))]
    name = lists[0].name if len(lists) == 1 else "one of the lists"
    chunks = chunk_rows(combine(lists, are_commands=not has_command))
    return _Tasks(name, Columns(len(lists)), chunks, append=True)


def _list_files(where: str) -> list[bytes]:
    """Lists the regular files, and links to them, in a directory or that match a glob pattern.

    They are sorted by their bytes, whatever the locale.
    """
    import glob

    path = os.fsencode(where)
    try:
        if os.path.isfile(path):
            return [path]
        # A name that exists is never a pattern, even if it contains brackets.
        if os.path.lexists(path) or glob.escape(path) == path:
            with os.scandir(path) as entries:
                return sorted(entry.path for entry in entries if entry.is_file())
    except OSError as error:
        raise InputError(f"cannot list {where}: {error.strerror}.") from None
    matches = glob.iglob(os.path.expanduser(path), recursive=True)
    return sorted(set(filter(os.path.isfile, matches)))
