"""Reads many small records at once, where a request for each would cost more than they do.

A program may submit thousands of jobs, and tasks that submit tasks make a chunk for every one or
two.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from matrix.client.session import Session
from matrix.home import keys
from matrix.model.requests import Get, Request, Scan, home_of

T = TypeVar("T")

BATCH_RECORDS = 1024
BATCH_TASKS = 256
"""The chunks that are read together have at most so many tasks."""


class Table(Protocol):
    partitions: int

    def get(self, partition: int, key: bytes) -> bytes | None: ...

    def scan(
        self, partition: int, prefix: bytes, start: bytes = b""
    ) -> Iterator[tuple[bytes, bytes]]: ...


class ReadAhead:
    """A table with some keys as they were when it was made."""

    def __init__(self, table: Table, wanted: Sequence[tuple[int, bytes]]) -> None:
        """Each key comes after the job at whose home it is."""
        self.partitions, self.scan, self._table = table.partitions, table.scan, table
        homes = ((home_of(job, 0, table.partitions), key) for job, key in wanted)
        self._found = table.get_many(homes) if isinstance(table, Session) else {}

    def get(self, partition: int, key: bytes) -> bytes | None:
        return self._found[key] if key in self._found else self._table.get(partition, key)


def in_batches(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, BATCH_RECORDS)), [])


@runtime_checkable
class RemoteTable(Protocol):
    partitions: int

    def call_all(self, requests: Sequence[tuple[int, Request[Any]]]) -> list[Any] | None:
        """Each has its partition. None if the table is no longer that of a running cluster."""


def ask_all(table: Table, requests: Sequence[tuple[int, Request[T]]]) -> Sequence[T | None]:
    """The answers of a running cluster. Any other table gives None for each."""
    return (isinstance(table, RemoteTable) and table.call_all(requests)) or [None] * len(requests)


def scan_all(
    table: Table, partitions: Collection[int], prefix: bytes
) -> Iterator[tuple[bytes, bytes]]:
    """A scan of each partition. A running cluster is asked for all the first pages at once."""
    pages = ask_all(table, [(partition, Scan(prefix)) for partition in partitions])
    for partition, page in zip(partitions, pages, strict=True):
        yield from page.items if page else ()
        if (rest := page.next if page else b"") is not None:
            yield from table.scan(partition, prefix, rest)


class StoredChunk(NamedTuple):
    state: bytes
    inputs: bytes
    batches: list[bytes]


def chunk_batches(chunks: Sequence[int], sizes: Sequence[int]) -> list[list[int]]:
    found, room = list[list[int]](), 0
    for chunk, size in zip(chunks, sizes, strict=True):
        if size > room:
            found.append([])
            room = BATCH_TASKS
        found[-1].append(chunk)
        room -= size
    return found


def read_batch(table: RemoteTable, job: int, chunks: list[int]) -> dict[int, StoredChunk]:
    """It leaves out those that one answer does not hold, or that have gone."""
    homes = [(home_of(job, chunk, table.partitions), chunk) for chunk in chunks]
    states = table.call_all([(home, Get(keys.state(job, chunk))) for home, chunk in homes])
    # Only now, so that the batches include every result that the states count.
    pages = table.call_all([(home, Scan(keys.results(job, chunk))) for home, chunk in homes])
    inputs = table.call_all([(home, Get(keys.inputs(job, chunk))) for home, chunk in homes])
    if not (states and pages and inputs):
        return {}
    return {
        chunk: StoredChunk(state, its_inputs, [batch for _, batch in page.items])
        for chunk, state, its_inputs, page in zip(chunks, states, inputs, pages, strict=True)
        if state and its_inputs and page.next is None
    }
