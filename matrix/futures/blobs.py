"""Values too large to travel with a task and too small for a file, kept in the table."""

import secrets
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from matrix.futures.wire import BlobRef
from matrix.home import keys
from matrix.model.requests import Erase, Get, PutBlob, Request

if TYPE_CHECKING:
    from matrix.client.query.reader import Table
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
            for partition, name, start in _segments(stored, self._session.partitions)
        )
        return stored

    def read(self, stored: BlobRef) -> bytes:
        places = _segments(stored, self._session.partitions)
        asked = ((home, Get(keys.blob(self._job, name))) for home, name, _ in places)
        return _joined(self._answers(asked), self._job, stored)

    def remove(self, blobs: Iterable[BlobRef]) -> None:
        self._finish(
            (home, PutBlob(self._job, name, None))
            for stored in blobs
            for home, name, _ in _segments(stored, self._session.partitions)
        )

    def remove_all(self) -> None:
        erase = Erase(self._job, only_blobs=True)
        self._finish(((home, erase) for home in range(self._session.partitions)), ERASE_WINDOW)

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


def read_blob(table: "Table", job: int, stored: BlobRef) -> bytes:
    """Slower than `Blobs.read`, but the table may be that of a cluster which has stopped."""
    places = _segments(stored, table.partitions)
    return _joined((table.get(home, keys.blob(job, name)) for home, name, _ in places), job, stored)


def _segments(stored: BlobRef, partitions: int) -> Iterator[tuple[int, bytes, int]]:
    """Yields each segment's partition, its name, and where it starts in the blob."""
    first = int.from_bytes(stored.name)
    for number, start in enumerate(range(0, stored.size, SEGMENT_BYTES)):
        yield (first + number) % partitions, stored.name + number.to_bytes(4), start


def _joined(segments: Iterable[bytes | None], job: int, stored: BlobRef) -> bytes:
    if len(data := b"".join(filter(None, segments))) != stored.size:
        raise LookupError(f"a large value of job {job} is no longer stored")
    return data
