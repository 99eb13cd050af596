"""What history knows a task by: its kind, its features, and its likeness to earlier runs."""

import hashlib

from msgspec import msgpack

from matrix.formats.words import programs_of
from matrix.model.job import Chunk, JobSpec
from matrix.model.pattern import INDEX, Pattern, Placeholder
from matrix.planning.prediction import SIZE

Traits = dict[int, dict[str, float]]
"""The features of those of a chunk's tasks that were measured and have any, by offset."""


def template_of(spec: JobSpec) -> bytes | None:
    """The command with its placeholders, unless it has none, or nothing else."""
    command = spec.command
    words = [command.shown or command.script] if command.script else command.words
    pieces = [word.pieces if isinstance(word, Pattern) else (word,) for word in words]
    texts = [piece for some in pieces for piece in some if isinstance(piece, bytes)]
    if len(texts) == sum(map(len, pieces)) or not b"".join(texts).strip():
        return None
    return b" ".join(b"".join(map(_spelled, some)) for some in pieces)


def _spelled(piece: bytes | Placeholder) -> bytes:
    if isinstance(piece, bytes):
        return piece
    return f"{{{'#' if piece.column == INDEX else piece.column}{piece.part}}}".encode()


class Kinds:
    """Names the kinds, in history's sense, of the tasks that share a spec."""

    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec
        self.template = template_of(spec)
        """If there is one, it is the kind of them all."""

    def of(self, index: int, values: list[bytes]) -> bytes:
        """What follows a NUL is not for showing."""
        if self.spec.python:
            # A call's flags tell a single call from a group of a map's items.
            return b"%b()\0%b" % (values[0], values[1])
        return self.template or programs_of(self.spec.command.line(index, values))

    def likeness(self, index: int, values: list[bytes], features: dict[str, float]) -> int:
        """Equal for tasks of a kind that do the very same."""
        spec = self.spec
        what = values[3:] if spec.python else (spec.command.line(index, values), values)
        described = msgpack.encode((what, features))
        return int.from_bytes(hashlib.blake2b(described, digest_size=8).digest())


def call_features(row: list[bytes]) -> dict[str, float]:
    """A call's input is its pickled arguments."""
    return {SIZE: float(len(row[3]))}


def features_of(spec: JobSpec, chunk: Chunk) -> Traits:
    """Those stored at submission, or that a call's row shows."""
    if spec.python:
        return {at: call_features(row) for at, row in enumerate(chunk.rows or ())}
    return {} if chunk.features is None else msgpack.decode(chunk.features, type=Traits)
