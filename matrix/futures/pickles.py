"""From an object to a value and back, with no copy of its large buffers on the way."""

import bisect
import io
import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol, Self

from msgspec import msgpack

from matrix.futures import namespace
from matrix.futures.picklers import ResultPickler
from matrix.futures.wire import BlobRef, Globals, InFile, Joined, Scoped, SegmentRef, reference_in
from matrix.model.values import FILE_BYTES, ValueFile

MAX_VALUE_BYTES = 128 << 30
MAX_BLOB_VALUE_BYTES = 2 << 30
"""The limit with daemons of format 1, which know no value files."""
_INLINE_PART_BYTES = 1024
_PICKLE = pickle.PROTO[0]


class Pickled:
    """A file for a pickler, which writes each large buffer by itself and without copying it."""

    def __init__(self, has_files: bool, limit: int | None = None) -> None:
        self._has_files, self._limit = has_files, limit
        self.stream: list[memoryview] = []
        self.buffers: list[pickle.PickleBuffer] = []
        """Those that are out of band."""
        self.size = 0

    @classmethod
    def of(cls, thing: object, has_files: bool) -> Self:
        pickled = cls(has_files)
        ResultPickler(pickled, buffer_callback=pickled.is_in_band).dump(thing)
        return pickled

    @property
    def needs_file(self) -> bool:
        return self._has_files and self.size >= FILE_BYTES

    def write(self, data: bytes) -> None:
        self.stream.append(piece := pickle.PickleBuffer(data).raw())
        self._count(len(piece))

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if not self._has_files or (size := len(buffer.raw())) < FILE_BYTES:
            return True
        self.buffers.append(buffer)
        self._count(size)
        return False

    def runs(self) -> Iterator[list[memoryview]]:
        """Cut the stream so that data which many pickles share is likely to be the same run."""
        first, *rest = self.stream
        yield [first]
        for is_large, run in itertools.groupby(rest[:-1], lambda piece: len(piece) >= FILE_BYTES):
            pieces = list(run)
            yield from ([piece] for piece in pieces) if is_large else [pieces]
        if rest:
            yield rest[-1:]

    def _count(self, size: int) -> None:
        self.size += size
        if self._limit and self.size > self._limit:
            raise ValueError(f"it is larger than {self._limit / 2**20:g} MiB")
        if self.size > (limit := MAX_VALUE_BYTES if self._has_files else MAX_BLOB_VALUE_BYTES):
            raise ValueError(
                f"a function, its arguments and its result may each pickle to at most "
                f"{limit / 2**30:g} GiB. Write the data to a file, and pass its path."
            )


def join(
    runs: Iterable[list[memoryview] | SegmentRef],
    buffers: list[SegmentRef],
    inline_bytes: int,
    store: Callable[[bytes | memoryview], BlobRef],
) -> bytes:
    """A value of at most `inline_bytes`. The longer runs that are in no file become blobs."""
    found = [_whole(run) if isinstance(run, list) else run for run in runs]
    sizes = sorted(len(one) for one in found if isinstance(one, memoryview))
    fitting = sizes[: bisect.bisect(list(itertools.accumulate(sizes)), inline_bytes // 2)]
    small = max([min(inline_bytes, _INLINE_PART_BYTES), *fitting])
    parts = [
        None if isinstance(one, SegmentRef) else bytes(one) if len(one) <= small else store(one)
        for one in found
    ]
    filed = [one for one in found if isinstance(one, SegmentRef)]
    value = msgpack.encode(Joined(parts, [*filed, *buffers]))
    return value if len(value) <= inline_bytes else msgpack.encode(Joined([store(value)]))


def _whole(run: list[memoryview]) -> memoryview:
    return run[0] if len(run) == 1 else memoryview(b"".join(run))


class Source(Protocol):
    def blob(self, stored: BlobRef, /) -> bytes | memoryview: ...

    def segments(self, file: ValueFile, /) -> list[memoryview]:
        """Writable, and shared with no other caller."""


def load(value: bytes, source: Source) -> Any:
    if value[0] == _PICKLE:
        return pickle.loads(value)
    if isinstance(opened := load_or_scope(value, source), Scoped):
        return namespace.load_scoped(opened, partial(load, source=source))
    return opened


def load_or_scope(value: bytes, source: Source) -> Any:
    """As `load`, but a `Scoped` value is returned as it is."""
    if (reference := reference_in(value)) is None:
        return pickle.loads(value)
    if isinstance(reference, Scoped):
        return reference
    if isinstance(reference, InFile):
        stream, *buffers = source.segments(reference.file)
        return pickle.loads(stream, buffers=buffers)
    assert isinstance(reference, Joined)
    views = _views(reference.segments, source)
    parts = [_read(part, views, source) for part in reference.parts]
    if parts[0][0] != _PICKLE:
        return load_or_scope(b"".join(parts), source)
    if len(parts) == 1:
        return pickle.loads(parts[0], buffers=views)
    return pickle.load(reader_of(parts), buffers=views)


def scope_of(value: bytes, source: Source) -> tuple[Globals, ...]:
    """The globals that come with a value. Nothing is unpickled."""
    reference = reference_in(value)
    if isinstance(reference, Joined) and len(reference.parts) == 1:
        whole = _read(reference.parts[0], _views(reference.segments, source), source)
        return () if whole[0] == _PICKLE else scope_of(bytes(whole), source)
    return reference.groups if isinstance(reference, Scoped) else ()


def _read(
    part: bytes | BlobRef | None, views: Iterator[memoryview], source: Source
) -> bytes | memoryview:
    return next(views) if part is None else part if isinstance(part, bytes) else source.blob(part)


def _views(segments: list[SegmentRef], source: Source) -> Iterator[memoryview]:
    """Two arrays that are equal have one segment, and must not come to share their memory."""
    unused: dict[ValueFile, dict[int, memoryview]] = {}
    for segment in segments:
        if segment.number not in unused.get(segment.file, ()):
            unused[segment.file] = dict(enumerate(source.segments(segment.file)))
        yield unused[segment.file].pop(segment.number)


def reader_of(parts: Iterable[bytes | memoryview]) -> io.BufferedReader:
    """Reads the parts one after another, without first joining them."""
    return io.BufferedReader(_Concatenation(parts))


class _Concatenation(io.RawIOBase):
    def __init__(self, parts: Iterable[bytes | memoryview]) -> None:
        self._parts = deque(memoryview(part) for part in parts if part)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._parts:
            return 0
        part = self._parts.popleft()
        count = min(len(part), len(buffer))
        buffer[:count] = part[:count]
        if count < len(part):
            self._parts.appendleft(part[count:])
        return count
