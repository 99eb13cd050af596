"""Stores large functions and arguments: each content once, however many calls take it."""

import errno
import hashlib
import threading
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import partial
from typing import Protocol

from matrix.futures import segments
from matrix.futures.pickles import Pickled, join
from matrix.futures.segments import Segment
from matrix.futures.storage import Storage
from matrix.futures.sweeper import Handle
from matrix.futures.wire import BlobRef, SegmentRef
from matrix.model.values import CLIENT, FILE_BYTES, ValueFile

MOST_FILES = 32
"""Each large part of a value has a file to itself, so that other values can share it.

But each file costs a sync. Of more parts than this, those under that fraction share one file.
"""
_SAMPLED_PIECES, _SAMPLED_BYTES = 16, 1024


class Memo(Protocol):
    def handle_of(
        self, owner: object, fingerprint: Hashable, store: Callable[[], Handle]
    ) -> Handle:
        """What `store` gave for this object before, if the object is taken to be as it was."""


memo = ContextVar[Memo | None]("memo", default=None)
"""While one is set, buffers that it knows are not compared with their files again."""


class Uploads:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._uploading = threading.Lock()

    def to_value(self, pickled: Pickled, inline_bytes: int, handles: list[Handle]) -> bytes:
        """Returns the value, and adds to `handles` a handle of all that it refers to."""
        if pickled.size <= inline_bytes:
            return b"".join(pickled.stream)
        # A loop may take turns with two values, whose files are a little larger than they are.
        self._storage.sweeper.let_linger(2 * pickled.size + FILE_BYTES)
        runs = list(pickled.runs())
        contents = [*runs, *([buffer.raw()] for buffer in pickled.buffers)]
        owners = {at: memoryview(one).obj for at, one in enumerate(pickled.buffers, len(runs))}
        filed: dict[int, SegmentRef] = {}
        for group in _groups(contents, pickled.size) if pickled.needs_file else ():
            owner = owners.get(group[0]) if len(group) == 1 else None
            handles.append(handle := self._file([contents[at] for at in group], owner))
            assert isinstance(handle.stored, ValueFile)
            filed |= {at: SegmentRef(handle.stored, number) for number, at in enumerate(group)}
        parts = [filed.get(at, run) for at, run in enumerate(runs)]
        return join(parts, [filed[at] for at in owners], inline_bytes, partial(self._blob, handles))

    def _blob(self, handles: list[Handle], data: bytes | memoryview) -> BlobRef:
        storage, digest = self._storage, hashlib.sha256(data).digest()
        with self._uploading:
            [handle] = storage.sweeper.find(digest) or [
                storage.hold(storage.blobs.write(data), digest)
            ]
        handles.append(handle)
        assert isinstance(handle.stored, BlobRef)
        return handle.stored

    def _file(self, content: list[Segment], owner: object) -> Handle:
        fingerprint = _fingerprint(content)
        store = partial(self._find_or_write, content, fingerprint)
        known = memo.get()
        return known.handle_of(owner, fingerprint, store) if known else store()

    def _find_or_write(self, content: list[Segment], fingerprint: Hashable) -> Handle:
        with self._uploading:
            if handle := self._find(content, fingerprint):
                return handle
            file = self._write(content)
            try:
                self._storage.files.persist(file)
            except BaseException:
                self._storage.hold(file)  # With no key and no handle left, it is deleted.
                raise
            return self._storage.hold(file, fingerprint)

    def _find(self, content: list[Segment], fingerprint: Hashable) -> Handle | None:
        """Comparing every byte is several times quicker than a hash that could be trusted."""
        for handle in self._storage.sweeper.find(fingerprint):
            assert isinstance(handle.stored, ValueFile)
            if segments.holds(str(self._storage.files.fetch(handle.stored)), content):
                return handle
        return None

    def _write(self, content: list[Segment]) -> ValueFile:
        files = self._storage.files
        write = partial(segments.write, str(files.folder), CLIENT, is_durable=files.is_durable)
        try:
            return write(content)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        self._storage.sweeper.sweep()
        return write(content)


def _groups(contents: list[list[memoryview]], total: int) -> list[list[int]]:
    """The positions of the contents that go to files, file by file."""
    sizes = (sum(map(len, content)) for content in contents)
    large = {at: size for at, size in enumerate(sizes) if size >= FILE_BYTES}
    least = total / MOST_FILES if len(large) > MOST_FILES else 0
    groups = [[at] for at, size in large.items() if size >= least]
    lesser = [at for at, size in large.items() if size < least]
    return [*groups, lesser] if lesser else groups


def _fingerprint(content: list[Segment]) -> Hashable:
    """Equal for equal contents, and seldom for others. An odd step meets all bytes of a number."""
    pieces = [piece for segment in content for piece in segment]
    sampled = pieces[:: len(pieces) // _SAMPLED_PIECES + 1]
    samples = (bytes(piece[:: len(piece) // _SAMPLED_BYTES | 1]) for piece in sampled)
    return sum(map(len, pieces)), hash(tuple(samples))
