"""What a replica keeps in its store, and under which keys."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from msgspec import msgpack

from zht.messages import Change, Position

IDENTITY = b"identity"
VIEW = b"view"
VOTE = b"vote"
PROBE = b"probe"
"""Written only to see whether the disk answers."""


class StoreReader(Protocol):
    """A store as of its last completed write."""

    def get(self, key: bytes) -> bytes | None: ...

    def scan(self, prefix: bytes = b"", start: bytes = b"") -> Iterator[tuple[bytes, bytes]]: ...


class Clear(NamedTuple):
    """Removes every key with a prefix."""

    prefix: bytes


Write = Change | Clear


def partition_prefix(partition: int) -> bytes:
    return b"p" + partition.to_bytes(4)


def data_prefix(partition: int) -> bytes:
    """The prefix of a partition's replicated keys. A service's number follows it in each key."""
    return partition_prefix(partition) + b"d"


def service_prefix(partition: int, service: int) -> bytes:
    return data_prefix(partition) + bytes([service])


def position_key(partition: int) -> bytes:
    return partition_prefix(partition) + b"@"


def read_position(store: StoreReader, partition: int) -> Position:
    stored = store.get(position_key(partition))
    return Position() if stored is None else msgpack.decode(stored, type=Position)


def batch_writes(partition: int, view: int, sequence: int, changes: list[Change]) -> list[Write]:
    """What every copy writes, atomically, for one batch."""
    prefix = data_prefix(partition)
    position = Position(view, sequence, tuple(key for key, _ in changes))
    writes: list[Write] = [(prefix + key, value) for key, value in changes]
    writes.append((position_key(partition), msgpack.encode(position)))
    return writes
