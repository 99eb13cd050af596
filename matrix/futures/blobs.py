"""Values too large to travel with a task, kept in the table in buffers."""

import hashlib
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from matrix.futures.pickles import Pickled, join
from matrix.futures.wire import BlobRef
from matrix.home import keys
from matrix.model.requests import Erase, Get, PutBlob, Request

if TYPE_CHECKING:
    from matrix.client.session import PendingAnswer, Session

A = TypeVar("A")

SEGMENT_BYTES = 256 * 1024
"""LevelDB reads a segment whole to find a small record that is stored beside it."""
WINDOW = 16
"""Segments in flight. A daemon handles at most this many between two of its heartbeats."""
ERASE_WINDOW = 2
"""Erases in flight. Each scans a partition, and all at once over blobs would outlast a lease."""


class Blobs:
    """One job's blobs. Every method blocks."""

    def __init__(self, session: "Session", job: int) -> None:
        self._session = session
        self._job = job

    def write(self, data: bytes | memoryview) -> BlobRef:
        stored = BlobRef(secrets.token_bytes(12), len(data))
        self._finish(
            (partition, PutBlob(self._job, name, bytes(data[start : start + SEGMENT_BYTES])))
            for partition, name, start in self._segments(stored)
        )
        return stored

    def read(self, stored: BlobRef) -> bytes:
        asked = (
            (home, Get(keys.blob(self._job, name))) for home, name, _ in self._segments(stored)
        )
        data = b"".join(filter(None, self._answers(asked)))
        if len(data) != stored.size:
            raise LookupError(f"a large value of job {self._job} is no longer stored")
        return data

    def remove(self, stored: BlobRef) -> None:
        self._finish(
            (home, PutBlob(self._job, name, None)) for home, name, _ in self._segments(stored)
        )

    def remove_all(self) -> None:
        erase = Erase(self._job, only_blobs=True)
        self._finish(((home, erase) for home in range(self._session.partitions)), ERASE_WINDOW)

    def _segments(self, stored: BlobRef) -> Iterator[tuple[int, bytes, int]]:
        """Yields each segment's partition, its name, and where it starts in the blob."""
        first = int.from_bytes(stored.name)
        for number, start in enumerate(range(0, stored.size, SEGMENT_BYTES)):
            partition = (first + number) % self._session.partitions
            yield partition, stored.name + number.to_bytes(4), start

    def _finish(self, requests: Iterable[tuple[int, Request[None]]], most: int = WINDOW) -> None:
        deque(self._answers(requests, most), maxlen=0)

    def _answers(
        self, requests: Iterable[tuple[int, Request[A]]], most: int = WINDOW
    ) -> Iterator[A]:
        window: deque[PendingAnswer[A]] = deque()
        for partition, request in requests:
            window.append(self._session.send(partition, request))
            if len(window) == most:
                yield window.popleft().result()
        while window:
            yield window.popleft().result()


class BlobHandle:
    """A blob is kept for as long as its handle exists."""

    def __init__(self, stored: BlobRef, on_gone: Callable[[BlobRef], None]) -> None:
        self.stored = stored
        weakref.finalize(self, on_gone, stored).atexit = False


class BlobUploads:
    """Stores each content once, for as long as a handle of it exists.

    Content that comes back later gets a new name, so an upload never races with a removal.
    """

    def __init__(self, blobs: Blobs, on_gone: Callable[[BlobRef], None]) -> None:
        self._blobs = blobs
        self._on_gone = on_gone
        self._handles = weakref.WeakValueDictionary[bytes, BlobHandle]()
        self._uploading = threading.Lock()

    def to_value(self, pickled: Pickled, inline_bytes: int, handles: list[BlobHandle]) -> bytes:
        """Returns the value, and adds to `handles` a handle of each blob that it refers to."""

        def store(data: bytes | memoryview) -> BlobRef:
            digest = hashlib.sha256(data).digest()
            with self._uploading:
                if (handle := self._handles.get(digest)) is None:
                    handle = BlobHandle(self._blobs.write(data), self._on_gone)
                    self._handles[digest] = handle
            handles.append(handle)
            return handle.stored

        if pickled.size <= inline_bytes:
            return b"".join(pickled.stream)
        return join(pickled.runs(), [], inline_bytes, store)

    def download(self, stored: BlobRef, handles: list[BlobHandle]) -> bytes:
        """A result's blob is removed when the new handle is dropped."""
        handles.append(BlobHandle(stored, self._on_gone))
        return self._blobs.read(stored)
