"""Compiling the words that a user typed into a Command."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from matrix.formats.lines import ends_in_escape
from matrix.formats.placeholders import Columns, compile_pattern, joined, placeholders_of, spaced
from matrix.model.command import Command
from matrix.model.errors import InputError
from matrix.model.pattern import Pattern, Placeholder, Quoting
from matrix.model.quoting import quote

if TYPE_CHECKING:  # Only a script with values in it is parsed.
    from matrix.formats.bash import Context, Hole

_OPERATOR = re.compile(rb"\|[|&]?|&&?|;|[0-9&]?>>?|<|<<<|[0-9]?>&[0-9]")
_FIND_ACTIONS = frozenset([b"-exec", b"-execdir", b"-ok", b"-okdir"])
_ASSIGNMENT = re.compile(rb"[A-Za-z_]\w*=")

# The "?" makes a shell that lacks the variable, such as one handed a function's text, fail
# instead of going on with an empty value.
_REFERENCES: dict["Context", bytes] = {
    "bare": b'"${%b?}"',
    "single": b"'\"${%b?}\"'",
    "ansi": b"'\"${%b?}\"$'",
    "double": b"${%b?}",
    "document": b"${%b?}",
    "expansion": b"${%b?}",
}


class Compiled(Struct, frozen=True):
    command: Command
    integers: tuple[Placeholder, ...] = ()
    """Bash evaluates these, so the command is safe only for tasks in which they are integers."""


def values_as_commands(columns: Columns, *, pipefail: bool) -> Compiled:
    return Compiled(Command(script=Pattern(tuple(spaced(_every(columns)))), pipefail=pipefail))


def compile_command(
    words: Sequence[bytes],
    columns: Columns,
    *,
    append: bool,
    pipefail: bool,
    environment: Mapping[bytes, bytes],
) -> Compiled:
    """With `append`, a command that has no placeholder gets the values as its last arguments."""
    if not words[0].strip():
        raise InputError("the command is empty. Is it a variable that is not set?")
    patterns = [compile_pattern(word, columns) for word in words]
    extra = _every(columns) if append and not any(p.placeholders() for p in patterns) else []
    if len(words) == 1:
        return _script(_appended(patterns[0], extra) if extra else patterns[0], pipefail)

    _refuse_shell_syntax(words)
    arguments: list[Pattern] = []
    for word, pattern in zip(words, patterns, strict=True):
        placeholders = placeholders_of(word, columns)
        arguments += (
            [Pattern((placeholder,)) for placeholder in placeholders] if placeholders else [pattern]
        )
    arguments += [Pattern((placeholder,)) for placeholder in extra]
    if is_exported_function(words[0], environment):
        return _script(joined(_call(arguments)), pipefail)
    return Compiled(Command(tuple(p if p.placeholders() else p.fill(0, ()) for p in arguments)))


def _every(columns: Columns) -> list[Placeholder]:
    return [Placeholder(column) for column in range(1, columns.count + 1)]


def _refuse_shell_syntax(words: Sequence[bytes]) -> None:
    syntax = [word for word in words if _OPERATOR.fullmatch(word)]
    if not _FIND_ACTIONS.isdisjoint(words):
        syntax = [word for word in syntax if word != b";"]
    if _ASSIGNMENT.match(words[0]):
        syntax.append(words[0])
    if syntax:
        raise InputError(
            f"a command of several words runs with no shell, so {os.fsdecode(syntax[0])!r} would "
            "be an ordinary word.\nTo use the shell, quote the whole command, as in "
            "'sort {} | uniq > {.}.out'."
        )


def is_exported_function(name: bytes, environment: Mapping[bytes, bytes]) -> bool:
    # Red Hat's builds of bash 4 use the second spelling.
    return any(b"BASH_FUNC_" + name + suffix in environment for suffix in (b"%%", b"()"))


def _call(arguments: list[Pattern]) -> Iterator[bytes | Placeholder]:
    """Yields a script in which each argument is one word."""
    for position, argument in enumerate(arguments):
        yield b" " if position else b""
        for fragment in argument.fragments or (b"",):
            yield quote(fragment) if isinstance(fragment, bytes) else fragment


def _appended(script: Pattern, placeholders: list[Placeholder]) -> Pattern:
    from matrix.formats.bash import HOLE, find_holes

    text = script.fill(0, ()).rstrip(b"\n")
    find_holes(text)  # The script's own mistakes get their own message.
    refusal = InputError(
        "the values cannot be appended, because the command does not end in a list of arguments.\n"
        "Write {} where they belong."
    )
    try:
        (hole,) = find_holes(text + b" " + HOLE)
    except InputError:
        raise refusal from None
    if hole.context != "bare" or hole.starts_command or ends_in_escape(text):
        raise refusal
    return Pattern((text + b" ", *spaced(placeholders)))


def _script(template: Pattern, pipefail: bool) -> Compiled:
    placeholders = template.placeholders()
    if not placeholders:
        return Compiled(Command(script=template, pipefail=pipefail))
    from matrix.formats.bash import HOLE, find_holes

    holes = find_holes(b"".join(p if isinstance(p, bytes) else HOLE for p in template.fragments))
    integers = [
        placeholder
        for placeholder, hole in zip(placeholders, holes, strict=True)
        if hole.arithmetic
    ]
    readable = not any(hole.opaque or hole.context == "ansi" for hole in holes)
    command = Command(
        script=joined(_with_variables(template, holes)),
        shown=joined(_with_values(template, holes)) if readable else None,
        pipefail=pipefail,
    )
    return Compiled(command, tuple(dict.fromkeys(integers)))


def _with_variables(template: Pattern, holes: list["Hole"]) -> Iterator[bytes | Placeholder]:
    """Assigns each value to a variable, and then runs the template with references to those."""
    names = {
        placeholder: b"_matrix_%d" % n
        for n, placeholder in enumerate(dict.fromkeys(template.placeholders()), 1)
    }
    for placeholder, name in names.items():
        yield from (name + b"=", Placeholder(placeholder.column, placeholder.part, "word"), b"; ")
    remaining = iter(holes)
    for fragment in template.fragments:
        if isinstance(fragment, bytes):
            yield fragment
        elif (context := next(remaining).context) == "unexpanded":
            # Only integers come here, and they mean nothing to the parser.
            yield Placeholder(fragment.column, fragment.part, "word")
        else:
            yield _REFERENCES[context] % names[fragment]


def _with_values(template: Pattern, holes: list["Hole"]) -> Iterator[bytes | Placeholder]:
    remaining = iter(holes)
    for fragment in template.fragments:
        if isinstance(fragment, bytes):
            yield fragment
        else:
            yield Placeholder(fragment.column, fragment.part, _quoting(next(remaining)))


def _quoting(hole: "Hole") -> Quoting:
    if hole.context == "single" or hole.context == "double":
        return hole.context
    return "always" if hole.may_form_syntax and not hole.arithmetic else "word"
