"""Values too large to travel with a task, kept in the table in pieces."""

import hashlib
import itertools
import pickle
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from msgspec import msgpack

from matrix.futures.wire import Joined, Stored, reference_in
from matrix.home import keys
from matrix.model.requests import Erase, Get, PutBlob, Request

if TYPE_CHECKING:
    from matrix.client.session import Pending, Session

A = TypeVar("A")

MAX_VALUE_BYTES = 2 << 30
PIECE_BYTES = 256 * 1024
"""LevelDB reads a piece whole to find a small record that is stored beside it."""
WINDOW = 16
"""Pieces in flight. A daemon handles at most these between two of its heartbeats."""
ERASE_WINDOW = 2
"""An erase scans its partition. All at once, among large values, they would outlast a lease."""
_OWN_PART_BYTES = 256 * 1024
_INLINE_PART_BYTES = 1024


class Segments(list[memoryview]):
    """A file for a pickler, which writes each large buffer by itself and without copying it."""

    size = 0

    def write(self, data: bytes) -> None:
        self.append(pickle.PickleBuffer(data).raw())
        self.size += len(self[-1])
        if self.size > MAX_VALUE_BYTES:
            raise ValueError(
                f"a function, its arguments and its result may each pickle to at most "
                f"{MAX_VALUE_BYTES / 2**30:g} GiB. Write the data to a file, and pass its path."
            )

    def parts(self) -> Iterator[bytes | memoryview]:
        """Cut so that what many pickles share is likely to make the same parts in each."""
        yield self[0]
        for is_large, run in itertools.groupby(self[1:-1], lambda s: len(s) >= _OWN_PART_BYTES):
            segments = list(run)
            yield from segments if is_large else [b"".join(segments)]
        yield from self[1:][-1:]


def to_value(
    segments: Segments, inline_bytes: int, store: Callable[[bytes | memoryview], Stored]
) -> bytes:
    if segments.size <= inline_bytes:
        return b"".join(segments)
    small = min(inline_bytes, _INLINE_PART_BYTES)
    parts = [bytes(part) if len(part) <= small else store(part) for part in segments.parts()]
    value = msgpack.encode(Joined(parts))
    return value if len(value) <= inline_bytes else msgpack.encode(Joined([store(value)]))


def to_pickle(value: bytes, read: Callable[[Stored], bytes]) -> bytes:
    while isinstance(joined := reference_in(value), Joined):
        value = b"".join(part if isinstance(part, bytes) else read(part) for part in joined.parts)
    return value


class Blobs:
    """One job's blobs. Every method blocks."""

    def __init__(self, session: "Session", job: int) -> None:
        self._session = session
        self._job = job

    def write(self, data: bytes | memoryview) -> Stored:
        stored = Stored(secrets.token_bytes(12), len(data))
        self._finish(
            (partition, PutBlob(self._job, name, bytes(data[start : start + PIECE_BYTES])))
            for partition, name, start in self._pieces(stored)
        )
        return stored

    def read(self, stored: Stored) -> bytes:
        asked = ((home, Get(keys.blob(self._job, name))) for home, name, _ in self._pieces(stored))
        data = b"".join(filter(None, self._answers(asked)))
        if len(data) != stored.size:
            raise LookupError(f"a large value of job {self._job} is no longer stored")
        return data

    def remove(self, stored: Stored) -> None:
        self._finish(
            (home, PutBlob(self._job, name, None)) for home, name, _ in self._pieces(stored)
        )

    def remove_all(self) -> None:
        erase = Erase(self._job, only_blobs=True)
        self._finish(((home, erase) for home in range(self._session.partitions)), ERASE_WINDOW)

    def _pieces(self, stored: Stored) -> Iterator[tuple[int, bytes, int]]:
        first = int.from_bytes(stored.name)
        for number, start in enumerate(range(0, stored.size, PIECE_BYTES)):
            partition = (first + number) % self._session.partitions
            yield partition, stored.name + number.to_bytes(4), start

    def _finish(self, requests: Iterable[tuple[int, Request[None]]], most: int = WINDOW) -> None:
        deque(self._answers(requests, most), maxlen=0)

    def _answers(
        self, requests: Iterable[tuple[int, Request[A]]], most: int = WINDOW
    ) -> Iterator[A]:
        window: deque[Pending[A]] = deque()
        for partition, request in requests:
            window.append(self._session.send(partition, request))
            if len(window) == most:
                yield window.popleft().result()
        while window:
            yield window.popleft().result()


class BlobHandle:
    """A blob is kept for as long as its claim exists."""

    def __init__(self, stored: Stored, on_gone: Callable[[Stored], None]) -> None:
        self.stored = stored
        weakref.finalize(self, on_gone, stored).atexit = False


class Uploads:
    """Stores each content once while it is claimed.

    Content that comes back later gets a new name, so an upload never races with a removal.
    """

    def __init__(self, blobs: Blobs, on_gone: Callable[[Stored], None]) -> None:
        self._blobs = blobs
        self._on_gone = on_gone
        self._claims: weakref.WeakValueDictionary[bytes, BlobHandle] = weakref.WeakValueDictionary()
        self._uploading = threading.Lock()

    def to_value(self, segments: Segments, inline_bytes: int, claims: list[BlobHandle]) -> bytes:
        """Adds to `claims` whatever the value refers to."""

        def store(data: bytes | memoryview) -> Stored:
            digest = hashlib.sha256(data).digest()
            with self._uploading:
                if (claim := self._claims.get(digest)) is None:
                    claim = self._claims[digest] = BlobHandle(
                        self._blobs.write(data), self._on_gone
                    )
            claims.append(claim)
            return claim.stored

        return to_value(segments, inline_bytes, store)

    def download(self, value: bytes, claims: list[BlobHandle]) -> bytes:
        """The pickle of a result, whose blobs are ours to remove from now on."""

        def read(stored: Stored) -> bytes:
            claims.append(BlobHandle(stored, self._on_gone))
            return self._blobs.read(stored)

        return to_pickle(value, read)
