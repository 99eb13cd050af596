"""A job's command, and how one task's values fill it in."""

from collections.abc import Sequence

from msgspec import Struct


class Pattern(Struct, frozen=True):
    """Text with placeholders."""

    text: bytes

    def fill(self, index: int, values: Sequence[bytes]) -> bytes:
        return self.text


class Command(Struct, frozen=True):
    words: tuple[bytes, ...]

    def argv(self, index: int, values: Sequence[bytes]) -> list[bytes]:
        return [*self.words, *values]

    def line(self, index: int, values: Sequence[bytes]) -> bytes:
        return b" ".join(self.argv(index, values))
