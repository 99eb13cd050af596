"""The calls that earlier runs have left in the table."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, count
from typing import Any

from msgspec import msgpack

from matrix.client.query.reader import JobReader
from matrix.futures.durable.stored import RECORD_BYTES, keys_in, record_at, versions_in
from matrix.futures.future import TaskFuture
from matrix.model.job import CHUNK_TASKS
from matrix.model.records import ChunkState, Result
from matrix.model.requests import NewResults
from matrix.model.states import UNFINISHED

_decode_results = msgpack.Decoder(list[Result]).decode


@dataclass(slots=True)
class EarlierChunk:
    number: int
    identities: bytes
    unclaimed: set[int]
    """The offsets of the calls that this run has not made."""
    state: ChunkState | None = None
    """None until it is first needed."""
    results: dict[int, Result] = field(default_factory=dict)
    """The latest of each unclaimed or adopted call."""
    adopted: dict[int, TaskFuture[Any]] = field(default_factory=dict)
    """The futures that wait for its unfinished calls."""
    is_followed: bool = False
    read_at: float = -math.inf

    def read(self, reader: JobReader) -> ChunkState:
        """Bring it up to date."""
        known, state = self.state.batches if self.state else 0, reader.state(self.number)
        if state.batches > known:
            self._add(chain.from_iterable(reader.batches(self.number, known)))
        self.state, self.read_at = state, time.monotonic()
        return state

    def state_for(self, reader: JobReader, offset: int, fresh_s: float) -> ChunkState:
        """It is read again if this call was unfinished, and that was longer than `fresh_s` ago."""
        if self.state is None:
            return self.read(reader)
        is_old = time.monotonic() - self.read_at > fresh_s
        return (
            self.read(reader) if is_old and self.state.codes[offset] in UNFINISHED else self.state
        )

    def on_results(self, new: NewResults) -> None:
        assert self.state is not None
        self._add(chain.from_iterable(map(_decode_results, new.batches)))
        if new.codes is not None and new.version > self.state.version:
            self.state.codes, self.state.version = bytearray(new.codes), new.version

    def take_result(self, offset: int) -> Result | None:
        """None unless it is of the attempt that gave the call its state, and not an earlier one."""
        assert self.state is not None
        result = self.results.pop(offset, None)
        if result and result.code == self.state.codes[offset]:
            return result if result.generation == self.state.generations.get(offset, 0) else None
        return None

    def _add(self, results: Iterable[Result]) -> None:
        for result in results:
            if result.offset in self.unclaimed or result.offset in self.adopted:
                self.results[result.offset] = result


class EarlierCalls:
    def __init__(self, identities: Mapping[int, bytes]) -> None:
        self.chunks: dict[int, EarlierChunk] = {}
        self._positions: dict[bytes, int] = {}
        """By key. A call that has run again is known by its latest task."""
        self.versions = set[tuple[int, int]]().union(*map(versions_in, identities.values()))
        for number, stored in sorted(identities.items()):
            offsets = set(range(len(stored) // RECORD_BYTES))
            self.chunks[number] = EarlierChunk(number, stored, offsets)
            self._positions.update(zip(keys_in(stored), count(number * CHUNK_TASKS)))

    def named(self, name: int) -> list[tuple[EarlierChunk, int]]:
        """Those of this name that are unclaimed."""
        return [(chunk, at) for chunk, at in self._by_name.get(name, ()) if at in chunk.unclaimed]

    @cached_property
    def _by_name(self) -> dict[int, list[tuple[EarlierChunk, int]]]:
        found = defaultdict(list)
        for chunk in self.chunks.values():
            for offset in chunk.unclaimed:
                found[record_at(chunk.identities, offset).name].append((chunk, offset))
        return found

    def find(self, key: bytes) -> tuple[EarlierChunk, int] | None:
        """A call can be found once."""
        if (position := self._positions.pop(key, None)) is None:
            return None
        number, offset = divmod(position, CHUNK_TASKS)
        return self.chunks[number], offset
