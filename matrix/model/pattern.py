"""Text with placeholders, compiled so that filling it in parses nothing."""

from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct

from matrix.model.quoting import (
    inside_double_quotes,
    inside_glob,
    inside_single_quotes,
    quote,
    quote_always,
)

INDEX = 0
"""The column of a task's index. The task's values are columns 1, 2, ..."""

Part = Literal["", ".", "/", "//", "/."]
"""Which part of a path to take, spelled as in the placeholder."""

Quoting = Literal["raw", "word", "always", "single", "double", "glob"]
"""How to write a value: as it is, as a shell word, between quotes that are open, or in a glob."""


class Placeholder(Struct, frozen=True, array_like=True):
    """Where one of a task's values goes in a pattern."""

    column: int
    part: Part = ""
    quoting: Quoting = "raw"
    plus: int = 0
    digits: int = 0
    """An index has `plus` added to it, and is padded with zeros to so many digits."""

    def fill(self, index: int, values: Sequence[bytes]) -> bytes:
        if self.column == INDEX:
            value = b"%0*d" % (self.digits, index + self.plus)
        else:
            value = values[self.column - 1]
        if self.part:
            value = _PARTS[self.part](value)
        return value if self.quoting == "raw" else _QUOTINGS[self.quoting](value)


class Pattern(Struct, frozen=True, array_like=True):
    """Text with placeholders."""

    fragments: tuple[bytes | Placeholder, ...]

    def fill(self, index: int, values: Sequence[bytes]) -> bytes:
        text = b""
        for fragment in self.fragments:
            text += fragment if isinstance(fragment, bytes) else fragment.fill(index, values)
        return text

    def placeholders(self) -> list[Placeholder]:
        return [fragment for fragment in self.fragments if isinstance(fragment, Placeholder)]


# These follow GNU parallel, which differs from os.path on ".bashrc", "a/b/" and "a".
def _without_extension(path: bytes) -> bytes:
    stem, dot, extension = path.rpartition(b".")
    return stem if dot and b"/" not in extension else path


def _basename(path: bytes) -> bytes:
    return path.rpartition(b"/")[2]


def _dirname(path: bytes) -> bytes:
    parent = path.rstrip(b"/").rpartition(b"/")[0].rstrip(b"/")
    return parent or (b"/" if path.startswith(b"/") else b".")


def _stem(path: bytes) -> bytes:
    return _without_extension(_basename(path))


_PARTS: dict[Part, Callable[[bytes], bytes]] = {
    ".": _without_extension,
    "/": _basename,
    "//": _dirname,
    "/.": _stem,
}
_QUOTINGS: dict[Quoting, Callable[[bytes], bytes]] = {
    "word": quote,
    "always": quote_always,
    "single": inside_single_quotes,
    "double": inside_double_quotes,
    "glob": inside_glob,
}
