"""Finding GNU parallel's placeholders in text."""

import os
import re
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from matrix.model.errors import InputError
from matrix.model.pattern import INDEX, Part, Pattern, Placeholder

_BRACES = re.compile(
    rb"""
      \$\$ | \$\{[\w\#%=-]      # A parameter of the shell's, unless its "$" is the second of two.
    | \{\{ (?P<doubled>[^{}]*) \}\}
    | \{ (?P<single>[^{}]* | -?\d*=.*?=) \}
    """,
    re.VERBOSE | re.DOTALL,
)
_PARTS: tuple[Part, ...] = ("", "/.", "//", "/", ".")
_POSITION = re.compile(r"-?[0-9]{1,9}")
_PERL = re.compile(r"-?[0-9]*=.*=", re.DOTALL)
_NAME = re.compile(r"\w+(?:[ .-]\w+)*")


class Columns(Struct, frozen=True):
    """The values that each task of a source has."""

    count: int
    names: tuple[str, ...] = ()
    """A sheet's header. Without one, {word} is ordinary text."""
    origin: str = ""
    """The file and line of the header."""
    others: tuple[str, ...] = ()
    """Names of values that follow the `count` columns. The header's own names win."""

    def find(self, name: str) -> list[int]:
        """The column of exactly this name, or else those that differ in case and spacing."""
        if name in self.names:
            return [self.names.index(name) + 1]
        key = _loosely(name)
        found = [n for n, known in enumerate(self.names, 1) if key and _loosely(known) == key]
        return found or [n for n, known in enumerate(self.others, self.count + 1) if known == name]


def compile_pattern(text: bytes, columns: Columns) -> Pattern:
    """Raises InputError for a placeholder that these columns cannot fill."""
    if b"\0" in text:
        raise InputError(f"{os.fsdecode(text)!r} holds a NUL byte, which no program can be given.")
    return joined(_fragments(text, columns))


def as_glob(pattern: Pattern) -> Pattern:
    """The pattern's own wildcards count, and those in values do not."""
    fragments = pattern.fragments
    return Pattern(
        tuple(one if isinstance(one, bytes) else replace(one, quoting="glob") for one in fragments)
    )


def placeholders_of(word: bytes, columns: Columns) -> list[Placeholder] | None:
    """Returns what the word stands for if it is one placeholder and nothing else."""
    braces = _BRACES.fullmatch(word)
    return _resolve(braces["single"], columns) if braces and braces["single"] is not None else None


def names_a_column(text: bytes, columns: Columns) -> bool:
    """Whether a placeholder in the text names a column of the header."""
    insides = (os.fsdecode(braces["single"] or b"") for braces in _BRACES.finditer(text))
    keys = (inside.removesuffix(part) for inside in insides for part in _PARTS)
    return any(key and not _POSITION.fullmatch(key) and columns.find(key) for key in keys)


def spaced(placeholders: list[Placeholder]) -> list[bytes | Placeholder]:
    return [fragment for placeholder in placeholders for fragment in (b" ", placeholder)][1:]


def joined(fragments: Iterator[bytes | Placeholder]) -> Pattern:
    """A pattern with no empty text, and no text next to text."""
    merged: list[bytes | Placeholder] = []
    for fragment in fragments:
        if merged and isinstance(fragment, bytes) and isinstance(merged[-1], bytes):
            merged[-1] += fragment
        elif fragment != b"":
            merged.append(fragment)
    return Pattern(tuple(merged))


def _fragments(text: bytes, columns: Columns) -> Iterator[bytes | Placeholder]:
    done = 0
    for braces in _BRACES.finditer(text):
        yield text[done : braces.start()]
        done = braces.end()
        if braces["doubled"] is not None and _needs_doubling(braces["doubled"], columns):
            yield braces[0][1:-1]
        elif braces["single"] is not None and (placeholders := _resolve(braces["single"], columns)):
            yield from spaced(placeholders)
        else:
            yield braces[0]
    yield text[done:]


def _needs_doubling(inside: bytes, columns: Columns) -> bool:
    try:
        return _resolve(inside, columns) is not None
    except InputError:
        return True


def _resolve(inside: bytes, columns: Columns) -> list[Placeholder] | None:
    """What a pair of braces stands for, or None if it is ordinary text."""
    text = os.fsdecode(inside)
    if text == "#":
        return [Placeholder(INDEX)]
    if text == "%":
        raise _refusal(text, "is not supported: tasks have no slot numbers. {#} is the index.")
    if _PERL.fullmatch(text):
        raise _refusal(text, "is not supported: MATRIX runs no Perl. Use the shell: v={}; ${v%.*}.")

    readings = [(text.removesuffix(part), part) for part in _PARTS if text.endswith(part)]
    for key, part in readings:
        if not key or _POSITION.fullmatch(key):
            return [Placeholder(column, part) for column in _by_position(text, key, columns)]
        if len(found := columns.find(key)) > 1:
            choices = " or ".join(repr(columns.names[column - 1]) for column in found)
            raise _refusal(text, f"could mean {choices} ({columns.origin}). Spell one exactly.")
        if found:
            return [Placeholder(found[0], part)]
    if columns.names and any(_NAME.fullmatch(key) for key, _ in readings):
        names = ", ".join(repr(name) for name in columns.names if name)
        raise _refusal(
            text,
            f"names no column. The header ({columns.origin}) has {names}. "
            "If that line is a title, delete it.",
        )
    return None


def _by_position(text: str, key: str, columns: Columns) -> list[int]:
    if not columns.count:
        raise _refusal(
            text, "has no value. List values after :::, or read piped lines with --each -."
        )
    if not key:
        return list(range(1, columns.count + 1))
    position = int(key)
    if not 1 <= abs(position) <= columns.count:
        have = "only {1}" if columns.count == 1 else f"{{1}} to {{{columns.count}}}"
        raise _refusal(text, f"has no value: each task has {have}.")
    return [position if position > 0 else columns.count + 1 + position]


def _refusal(text: str, problem: str) -> InputError:
    written = "{" + text + "}"
    return InputError(f"{written} {problem} For the text {written} itself, write {{{written}}}.")


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.removeprefix("#")).casefold()
