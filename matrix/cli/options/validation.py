"""Finds likely mistakes in a command line. Near-certain ones are refused; others get a note."""

import os
import re
import select
import stat
from collections.abc import Collection, Sequence

from matrix.cli.render.terminal import say
from matrix.formats.commands import is_exported_function
from matrix.formats.lists import SEPARATORS
from matrix.formats.placeholders import Columns, UsedColumns, compile_pattern
from matrix.formats.sources import Sources
from matrix.formats.wording import printable
from matrix.model.errors import InputError
from matrix.model.job import JobSpec

_SOURCE_OPTIONS = ("--array", "--csv", "--each", "--file", "--files", "--workflow")
_MISSPELT_LIST = re.compile(r"::|:::\S+|\S+:::")


def check_words(words: Sequence[str], sources: Sources, options: Collection[str]) -> None:
    """Looks for misplaced options and lists in `words`. `options` are the flags of `run`."""
    end = next((at for at, word in enumerate(words) if word in SEPARATORS), len(words))
    command, lists = words[:end], words[end:]
    if sources.files and command and _are_siblings(sources.files, command[0]):
        raise InputError(
            f"--files takes one directory or pattern, so {command[0]} would be the command.\n"
            "Quote the pattern, as in --files '*.csv'."
        )
    if misplaced := [word for word in lists if _flag(word) in options and not os.path.exists(word)]:
        if "--dry-run" in misplaced:
            raise InputError(
                "--dry-run would be a value here, and the tasks would run. Options come before "
                "the command.\nIf it is meant as a value, give the values with --each."
            )
        say(f"note: {misplaced[0]} is taken as a value. Options come before the command.")
    if not command or lists or sources != Sources(allow_empty=sources.allow_empty):
        return
    if misspelt := [word for word in command[1:] if _MISSPELT_LIST.fullmatch(word)]:
        say(f"note: {printable(misspelt[0])} goes to the program. Values follow ::: and a space.")
    elif misplaced := [word for word in command if _flag(word) in _SOURCE_OPTIONS]:
        say(f"note: {misplaced[0]} goes to the program. Options come before the command.")
    elif _may_have_input(0):
        # Reading it to find out would eat the lines of a `while read` loop, or never end.
        say("note: standard input is not read. For a task per line, add --each -.")


def _flag(word: str) -> str:
    return word.partition("=")[0] if word.startswith("--") else word.rstrip("0123456789")


def _are_siblings(one: str, other: str) -> bool:
    """Whether the two paths look like files that the shell found for one glob pattern."""
    shapes = {(os.path.dirname(path), os.path.splitext(path)[1]) for path in (one, other)}
    return len(shapes) == 1 and os.path.isfile(one) and os.path.isfile(other)


def _may_have_input(descriptor: int) -> bool:
    mode = os.fstat(descriptor).st_mode
    return stat.S_ISREG(mode) or (stat.S_ISFIFO(mode) and not _has_ended(descriptor))


def _has_ended(pipe: int) -> bool:
    """It is empty and has no writer, as is what `make -j` gives all its recipes but one."""
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    return poller.poll(0) == [(pipe, select.POLLHUP)]


def check_header(columns: Columns, patterns: Sequence[str]) -> None:
    """Checks that a sheet's first line is a header, unless a placeholder names a column."""
    if not columns.names or UsedColumns.of(patterns).count_in(columns):
        return
    if columns.header_choices:
        from matrix.formats.sheet_cells import is_number

        none, this = columns.header_choices
        if data := [name for name in columns.names if is_number(name) or os.path.isfile(name)]:
            raise InputError(
                f"{columns.origin}: it is taken as the header, but {data[0]!r} looks like a task's "
                f"value.\nIf the sheet has no header, add {none}. If this is it, add {this}."
            )
        names = printable(", ".join(columns.names), 60)
        say(
            f"note: {columns.origin} is taken as the header, not as a task: {names}. "
            f"If it is a task, add {none}."
        )
    if not any(compile_pattern(os.fsencode(text), columns).placeholders() for text in patterns):
        say("note: the command has no {column}, so every row runs the same command.")


def refuse_missing_program(spec: JobSpec, columns: Columns) -> None:
    """Raises one error before submission, in place of the same failure for every task."""
    program = spec.command.program() or _program_of_script(spec, columns)
    if program is None or spec.cwd is not None or b"PATH" in spec.env:
        return
    import shutil

    if shutil.which(program):
        return
    name = printable(program)
    if os.path.isfile(program):
        raise InputError(
            f"{name} is not executable. Try `chmod +x {name}`."
            if b"/" in program
            else f"{name}: command not found. For the file in this directory, write ./{name}."
        )
    problem = f"{name}: {'no such file' if b'/' in program else 'command not found'}."
    if b" " in program:
        problem += (
            "\nA quoted command is a script only if no other word follows it. Quote the whole "
            "command, and put options before it."
        )
    elif spec.command.words and b"/" not in program:
        problem += " If it is part of bash, such as cd, quote the whole command."
    raise InputError(problem)


def _program_of_script(spec: JobSpec, columns: Columns) -> bytes | None:
    """Returns the program if the script is just one program and its arguments, for any values."""
    one, other = (spec.command.shortcut(n, [b"%d" % n] * columns.count) for n in (1, 2))
    if not (one and other and one[0] == other[0]):
        return None
    script = spec.command.shown or spec.command.script
    assert script is not None
    start = script.fragments[0]
    if not isinstance(start, bytes) or one[0] not in start.split():
        return None
    may_be_function = b"BASH_ENV" in spec.environment.keys() | spec.env.keys()
    return None if may_be_function or is_exported_function(one[0], spec.environment) else one[0]
