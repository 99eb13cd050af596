"""Streaming the lines of a file, as bytes."""

import codecs
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from typing import BinaryIO

from msgspec import Struct

from matrix.model.errors import InputError

MAX_LINE_BYTES = 1024 * 1024
_BLOCK_BYTES = 64 * 1024


Say = Callable[[str], None]


def say_nothing(_: str) -> None:
    pass


class TextFile(Struct, frozen=True):
    path: str
    """"-" stands for standard input."""
    stdin: BinaryIO | None = None
    """None if standard input is a terminal, or is not to be read."""
    null: bool = False
    """Lines end in NUL, and every other byte is data."""
    say: Say = say_nothing
    """Tells the user what was skipped or guessed, or is likely a mistake."""

    @property
    def name(self) -> str:
        return "standard input" if self.path == "-" else self.path

    def can_reread(self) -> bool:
        return self.path != "-" and os.path.isfile(self.path)

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.name}, line {line}: {problem}")

    def note(self, line: int, remark: str) -> None:
        self.say(f"note: {self.name}, line {line}: {remark}")

    def lines(self) -> Iterator[bytes]:
        """Every line, without its ending (LF, CRLF or CR) or a byte-order mark."""
        return chain.from_iterable(lines for _, lines in self.batches())

    def read(self, most_bytes: int) -> bytes:
        """Returns the whole file unchanged, for formats that have no lines."""
        try:
            with self._open() as stream:
                data = stream.read(most_bytes + 1)
        except OSError as error:
            raise self._unreadable(error) from None
        if len(data) > most_bytes:
            raise InputError(f"{self.name} is larger than the limit of {most_bytes >> 20} MiB.")
        return data

    def _unreadable(self, error: OSError) -> InputError:
        return InputError(f"cannot read {self.name}: {error.strerror}.")

    def batches(self) -> Iterator[tuple[int, list[bytes]]]:
        """The lines, many at a time for speed. Each batch comes with the number of its first."""
        number = 1
        for text in self._whole_lines():
            if self.null:
                batch = text.removesuffix(b"\0").split(b"\0")
            else:
                batch = self._split(text, number)
            # Any other line lies within one block.
            if len(batch[0]) > MAX_LINE_BYTES:
                raise self.error(
                    number,
                    f"it is longer than the limit of {MAX_LINE_BYTES >> 20} MiB. "
                    "Put long data in a file, and give the task its name.",
                )
            yield number, batch
            number += len(batch)

    def _split(self, text: bytes, number: int) -> list[bytes]:
        batch = text.splitlines()
        if b"\0" in text:
            raise self.error(
                number + next(n for n, line in enumerate(batch) if b"\0" in line),
                "it holds a NUL byte, which no task can be given. If NULs separate the values, "
                "add -0. If the file is compressed, a workbook, UTF-32, or UTF-16 with no "
                "byte-order mark, save it as UTF-8 text.",
            )
        if codecs.BOM_UTF8 in text:
            # Files joined with cat have a mark at the start of each.
            return [line.removeprefix(codecs.BOM_UTF8) for line in batch]
        return batch

    def _whole_lines(self) -> Iterator[bytes]:
        """Yields the file in blocks that end where a line does, or that pass a line's limit."""
        rest = b""
        try:
            with self._open() as stream:
                blocks = iter(partial(stream.read, _BLOCK_BYTES), b"")
                for block in blocks if self.null else _as_utf_8(blocks):
                    rest += block
                    # A CR at the very end may be half of a CRLF.
                    last = (
                        rest.rfind(b"\0")
                        if self.null
                        else max(rest.rfind(b"\n"), rest.rfind(b"\r", 0, -1))
                    )
                    if last >= 0:
                        yield rest[: last + 1]
                        rest = rest[last + 1 :]
                    elif len(rest) > MAX_LINE_BYTES + 1:
                        break
        except OSError as error:
            raise self._unreadable(error) from None
        except UnicodeDecodeError as error:
            raise InputError(f"{self.name} is damaged UTF-16: {error.reason}.") from None
        if rest:
            yield rest

    def _open(self) -> AbstractContextManager[BinaryIO]:
        if self.path != "-":
            return open(self.path, "rb")
        if self.stdin is None:
            raise InputError("standard input is a terminal. Pipe the lines in, or name a file.")
        return nullcontext(self.stdin)


def _as_utf_8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Honours a byte-order mark. Without UTF-16's, every byte is kept, whether UTF-8 or not."""
    import webencodings

    texts, _ = webencodings.iter_decode(blocks, "utf-8", errors="surrogateescape")
    return (text.encode(errors="surrogateescape") for text in texts)


def ends_in_escape(text: bytes) -> bool:
    return (len(text) - len(text.rstrip(b"\\"))) % 2 == 1
