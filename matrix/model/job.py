"""What a user submits."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from matrix.model.command import Command, Pattern
from matrix.model.resources import Demand, Positive

Destination = Pattern | Literal["keep", "none"]
"""Where an output stream goes: a file per task, the store, or nowhere."""


class JobSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Everything that a job's tasks have in common."""

    command: Command
    directory: bytes
    """The submitter's working directory. Relative patterns start here."""
    environment: dict[bytes, bytes] = {}
    """The submitter's environment."""
    name: str | None = None
    demand: Demand = Demand()
    timeout_s: float | None = None
    grace_s: float = 10.0
    retries: int = 0
    priority: int = 0
    max_running: Positive | None = None
    max_fails: Positive | None = None
    cwd: Pattern | None = None
    env: dict[bytes, Pattern] = {}
    stdout: Destination = "keep"
    stderr: Destination = "keep"
    entry: str | None = None
    """The node that is handed every task. By default each chunk starts at its home."""


class Chunk(Struct, frozen=True, array_like=True):
    """The inputs of up to CHUNK_TASKS tasks. A task's place in its chunk is its *offset*."""

    indexes: list[tuple[int, int, int]]
    """Ascending, as (start, stop, step) ranges."""
    rows: list[list[bytes]] | None = None
    """Each task's values. None in an array, where the one value is the index."""

    def __len__(self) -> int:
        return sum(len(range(*span)) for span in self.indexes)

    def all_indexes(self) -> list[int]:
        return [index for span in self.indexes for index in range(*span)]

    def values(self, offset: int, index: int) -> list[bytes]:
        return [b"%d" % index] if self.rows is None else self.rows[offset]

    def tasks(self) -> Iterator[tuple[int, list[bytes]]]:
        """Each task's index and values."""
        for offset, index in enumerate(self.all_indexes()):
            yield index, self.values(offset, index)


CHUNK_TASKS = 1024
CHUNK_BYTES = 256 * 1024
"""A chunk closes once its values reach this size."""
MAX_TASKS = 100_000_000
