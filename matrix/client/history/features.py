"""What history knows a task by: its kind, its features, and its likeness to earlier runs."""

from collections.abc import Callable

from msgspec import msgpack

from matrix.client.hashes import blake2b
from matrix.formats.words import programs_of
from matrix.model.job import Chunk, JobSpec
from matrix.model.pattern import INDEX, Pattern, Placeholder
from matrix.planning.sample import SIZE

ChunkFeatures = dict[int, dict[str, float]]
"""The features of a chunk's tasks, by offset. A task with none, or not measured, is left out."""


def is_sized_by_history(spec: JobSpec) -> bool:
    """Whether an option needs the tasks' estimates, however quick the tasks are."""
    demand = spec.demand
    return bool(demand.max_cpus or demand.is_memory_auto or spec.fill_until is not None)


def template_of(spec: JobSpec) -> bytes | None:
    """The command with its placeholders. None if it has no placeholder, or has nothing else."""
    command = spec.command
    words = [command.shown or command.script] if command.script else command.words
    fragments = [word.fragments if isinstance(word, Pattern) else (word,) for word in words]
    texts = [one for some in fragments for one in some if isinstance(one, bytes)]
    if len(texts) == sum(map(len, fragments)) or not b"".join(texts).strip():
        return None
    return b" ".join(b"".join(map(_spelled, some)) for some in fragments)


def _spelled(fragment: bytes | Placeholder) -> bytes:
    if isinstance(fragment, bytes):
        return fragment
    return f"{{{'#' if fragment.column == INDEX else fragment.column}{fragment.part}}}".encode()


class KindNamer:
    """Works out the kind and the likeness of each task that has one spec."""

    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec
        self.common = spec.kind.encode() if spec.kind else template_of(spec)
        """The kind of all these tasks, if they have one: the given name, or else the template."""

    def of(self, index: int, values: list[bytes]) -> bytes:
        """The task's kind. Anything after a NUL in it is not meant to be shown."""
        if self.spec.python:
            # A call's flags tell a single call from a slice of a map's items.
            name = self.spec.kind.encode() if self.spec.kind else values[0] + b"()"
            return b"%b\0%b" % (name, values[1])
        return self.common or programs_of(self.spec.command.line(index, values))

    def likeness(self, index: int, values: list[bytes], features: dict[str, float]) -> int:
        """A hash that is equal for tasks of a kind that have the same input and features."""
        spec = self.spec
        what = values[3:] if spec.python else (spec.command.line(index, values), values)
        described = msgpack.encode((what, features))
        return int.from_bytes(blake2b(described, digest_size=8).digest())


def call_features(row: list[bytes]) -> dict[str, float]:
    """The size of a function call is that of its pickled arguments."""
    return {SIZE: float(len(row[3]))}


def features_of(spec_of: Callable[[int], JobSpec], chunk: Chunk) -> ChunkFeatures:
    """A command's features were stored at submission. A function call's come from its row."""
    if chunk.features is not None:
        return msgpack.decode(chunk.features, type=ChunkFeatures)
    rows = enumerate(chunk.rows or ())
    return {at: call_features(row) for at, row in rows if spec_of(chunk.spec_id_at(at)).python}
