"""Finding GNU parallel's placeholders in text."""

import os
import re
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from matrix.formats.wording import shortened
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
PARTS: tuple[Part, ...] = ("", "/.", "//", "/", ".")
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
    advice: str = ""
    """What to do about a placeholder that finds no column."""
    header_choices: tuple[str, str] | None = None
    """If the header is a guess: what to type if there is none, and what if this is it."""

    @property
    def stored_names(self) -> tuple[str, ...]:
        """As a job keeps them, which is in UTF-8. Any other byte is spelled out, as in \\xf6."""
        return tuple(os.fsencode(name).decode(errors="backslashreplace") for name in self.names)

    def find(self, name: str) -> list[int]:
        """The columns of exactly this name, or else those that differ in case and spacing."""
        if name in self.names:
            return [n for n, known in enumerate(self.names, 1) if known == name]
        key = _loosely(name)
        found = [n for n, known in enumerate(self.names, 1) if key and _loosely(known) == key]
        return found or [n for n, known in enumerate(self.others, self.count + 1) if known == name]


class UsedColumns(Struct, frozen=True):
    """What the placeholders of a command and its options ask of a sheet."""

    names: frozenset[str] = frozenset()
    """The text in each pair of braces that may name a column, as in `reads/.`."""
    width: int = 0
    """The furthest column that is used by its position."""

    @classmethod
    def of(cls, patterns: Iterable[str]) -> "UsedColumns":
        found = (braces for text in patterns for braces in _BRACES.finditer(os.fsencode(text)))
        insides = {os.fsdecode(one["single"]) for one in found if one["single"] is not None}
        names, width = set(), 0
        for inside in insides - {"#", *PARTS}:
            if positions := [key for key, _ in _readings(inside) if _POSITION.fullmatch(key)]:
                width = max(width, abs(int(positions[0])))
            else:
                names.add(inside)
        return cls(frozenset(names), width)

    def count_in(self, columns: Columns) -> int:
        """How many of the names these columns have."""
        return sum(any(columns.find(key) for key, _ in _readings(name)) for name in self.names)

    def check(self, columns: Columns) -> None:
        """Raises InputError for a name that is no column's, or several columns'."""
        for name in sorted(self.names):
            _resolve(os.fsencode(name), columns)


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

    readings = _readings(text)
    for key, part in readings:
        if not key or _POSITION.fullmatch(key):
            return [Placeholder(column, part) for column in _by_position(text, key, columns)]
        if len(found := columns.find(key)) > 1:
            choices = " or ".join(repr(columns.names[column - 1]) for column in found)
            numbers = " or ".join(f"{{{column}{part}}}" for column in found)
            raise _refusal(text, f"could mean {choices} ({columns.origin}). Write {numbers}.")
        if found:
            return [Placeholder(found[0], part)]
    if columns.names and any(_NAME.fullmatch(key) for key, _ in readings):
        names = shortened(", ".join(repr(name) for name in columns.names if name), 600)
        problem = f"names no column. The columns ({columns.origin}) are {names}. {columns.advice}"
        raise _refusal(text, problem.rstrip())
    return None


def _readings(text: str) -> list[tuple[str, Part]]:
    """Each way to read the text in braces as a column and a part of its value."""
    return [(text.removesuffix(part), part) for part in PARTS if text.endswith(part)]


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
        raise _refusal(text, f"has no value: each task has {have}. {columns.advice}".rstrip())
    return [position if position > 0 else columns.count + 1 + position]


def _refusal(text: str, problem: str) -> InputError:
    written = "{" + text + "}"
    return InputError(f"{written} {problem} For the text {written} itself, write {{{written}}}.")


def _loosely(name: str) -> str:
    import unicodedata

    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name).removeprefix("#")).casefold()
