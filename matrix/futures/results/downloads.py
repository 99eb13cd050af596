"""Large results, which stay where they are until somebody asks for them.

A result must be there for as long as its future is. So before the job's files and blobs go, or the
way to them does, the results that nobody has asked for yet are *kept*: on disk, by a mapping.
"""

import contextlib
import io
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Any

from matrix.client.tables import read_table
from matrix.futures import segments
from matrix.futures.blobs import read_blob
from matrix.futures.pickles import load, reader_of
from matrix.futures.storage import Storage
from matrix.futures.sweeper import Handle
from matrix.futures.wire import BlobRef, Stored
from matrix.model.errors import ClusterError
from matrix.model.values import ValueFile
from zht.client.connection import ConnectionClosed

_UNREACHABLE = ClusterError, ConnectionClosed


class LazyResult:
    """A value that is downloaded and unpickled once, by the first thread that wants it."""

    __slots__ = (
        "__weakref__",
        "_downloads",
        "_outcome",
        "_value",
        "handles",
        "kept",
        "lock",
        "why_not_kept",
    )

    def __init__(self, downloads: "Downloads", value: bytes, handles: list[Handle]) -> None:
        self._downloads = downloads
        self._value = value
        self.handles = handles
        self.kept: bytes | memoryview | None = None
        """The contents of its one file or blob."""
        self.why_not_kept: Exception | None = None
        self.lock = threading.Lock()
        self._outcome: tuple[Any, Exception | None] | None = None

    @property
    def stored(self) -> Stored:
        return self.handles[0].stored

    def outcome(self) -> tuple[Any, Exception | None]:
        """The object, or the reason why it can never be had.

        Raises MemoryError and OSError, as the caller may free memory, files or disk and try again.
        """
        with self.lock:
            if self._outcome is None:
                try:
                    self._outcome = load(self._value, self), None
                except _UNREACHABLE as error:
                    self._outcome = None, BrokenExecutor(str(error))
                except (MemoryError, OSError):
                    raise
                except Exception as error:
                    self._outcome = None, error.with_traceback(None)
            return self._outcome

    def check(self) -> None:
        """Raises what `outcome` would give. It maps a file, and so does not read its arrays."""
        load(self._value, _Mapped(self._downloads))

    def blob(self, stored: BlobRef) -> bytes | memoryview:
        return self._download(lambda: self._downloads.blob(stored)) or self._kept()

    def segments(self, file: ValueFile) -> list[memoryview]:
        found = self._download(lambda: self._downloads.segments(file))
        return found or segments.read(reader_of([self._kept()]))

    def _download(self, download: Callable[[], Any]) -> Any:
        """None if it is kept, as it may come to be meanwhile."""
        if self.kept is None and self.why_not_kept and self._downloads.is_cut_off:
            raise self.why_not_kept
        try:
            return download() if self.kept is None else None
        except (*_UNREACHABLE, LookupError, OSError):
            if self.kept is None:
                raise
            return None

    def _kept(self) -> bytes | memoryview:
        assert self.kept is not None
        return self.kept


class _Mapped:
    def __init__(self, downloads: "Downloads") -> None:
        self.blob = downloads.blob
        self._files = downloads.storage.files

    def segments(self, file: ValueFile) -> list[memoryview]:
        return segments.mapped(str(self._files.fetch(file)), file.size)


class Downloads:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._pid = os.getpid()
        self._lazy = weakref.WeakValueDictionary[int, LazyResult]()
        self._keeps_new = False
        _all[id(self)] = self

    @property
    def is_cut_off(self) -> bool:
        """Whether this process can count only on what is kept."""
        return self._keeps_new or os.getpid() != self._pid

    def result(self, value: bytes, handles: list[Handle]) -> LazyResult:
        """`handles` are of what the value refers to."""
        result = LazyResult(self, value, handles)
        # Without files a value may be any number of blobs, and these of any size.
        if not self.storage.has_files:
            with contextlib.suppress(MemoryError, OSError):
                result.outcome()
        elif handles:
            self._lazy[id(result)] = result
            if self._keeps_new:
                self._keep([result])
        return result

    def blob(self, stored: BlobRef) -> bytes:
        storage = self.storage
        with contextlib.suppress(*_UNREACHABLE):
            if storage.is_reachable:
                return storage.blobs.read(stored)
        return read_table(storage.directory, lambda table: read_blob(table, storage.job, stored))

    def segments(self, file: ValueFile) -> list[memoryview]:
        with self._open(file) as stream:
            return segments.read(stream)

    def keep(self, *, from_now_on: bool = True) -> None:
        """Make the results that nobody has asked for yet independent of the cluster."""
        if os.getpid() == self._pid:
            was_cut_off = self._keeps_new
            self._keeps_new |= from_now_on
            unkept = (one for one in _alive(self._lazy) if one.kept is None)
            if results := [one for one in unkept if not (was_cut_off and one.why_not_kept)]:
                self._keep(results)

    def forget_locks(self) -> None:
        """In a forked child, where the threads that held them are gone."""
        for result in _alive(self._lazy):
            result.lock = threading.Lock()

    def _open(self, file: ValueFile) -> io.BufferedReader:
        return segments.open_whole(str(self.storage.files.fetch(file)), file.size)

    def _keep(self, results: list[LazyResult]) -> None:
        """The largest files are mapped as they are. All else is copied to one temporary file."""
        results.sort(key=lambda result: result.stored.size, reverse=True)
        with contextlib.closing(_Spill()) as spill:
            blobs = []
            for result in results:
                if isinstance(stored := result.stored, BlobRef):
                    blobs.append((result, stored))
                else:
                    self._keep_file(result, stored, spill)
            try:
                self._keep_blobs(blobs, spill)
            except (*_UNREACHABLE, OSError) as error:
                for result, _ in blobs:
                    result.why_not_kept = error.with_traceback(None)

    def _keep_file(self, result: LazyResult, file: ValueFile, spill: "_Spill") -> None:
        try:
            with self._open(file) as stream:
                if segments.spare_mappings():
                    result.kept = segments.map_file(stream.fileno(), file.size)
                else:
                    spill.add(result, stream.read())
        except (*_UNREACHABLE, LookupError, OSError) as error:
            result.why_not_kept = error.with_traceback(None)

    def _keep_blobs(self, left: list[tuple[LazyResult, BlobRef]], spill: "_Spill") -> None:
        """Takes each out of `left` once it is dealt with."""
        storage = self.storage

        def copy(read: Callable[[BlobRef], bytes]) -> None:
            while left:
                result, stored = left[-1]
                try:
                    spill.add(result, read(stored))
                except LookupError as error:
                    result.why_not_kept = error.with_traceback(None)
                left.pop()

        with contextlib.suppress(*_UNREACHABLE):
            if storage.is_reachable:
                copy(storage.blobs.read)
        if left:
            read_table(
                storage.directory,
                lambda table: copy(lambda stored: read_blob(table, storage.job, stored)),
            )


class _Spill:
    """A file with no name. What does not fit on its disk stays in memory."""

    def __init__(self) -> None:
        self._file: io.FileIO | None = None
        self._places: list[tuple[LazyResult, slice]] = []
        self._size = 0

    def add(self, result: LazyResult, data: bytes) -> None:
        with contextlib.suppress(OSError):
            self._file = self._file or tempfile.TemporaryFile(buffering=0, prefix="matrix-")  # noqa: SIM115
            if os.pwrite(self._file.fileno(), data, self._size) == len(data):
                self._places.append((result, slice(self._size, self._size + len(data))))
                self._size += len(data)
                return
        result.kept = data

    def close(self) -> None:
        with self._file or contextlib.nullcontext():
            if self._file and self._places:
                whole = segments.map_file(self._file.fileno(), self._size)
                for result, place in self._places:
                    result.kept = whole[place]


_all = weakref.WeakValueDictionary[int, Downloads]()


def _alive(things: weakref.WeakValueDictionary[int, Any]) -> Iterable[Any]:
    """Unlike `values`, this is safe while other threads add to it."""
    return [thing for reference in things.valuerefs() if (thing := reference()) is not None]


def keep_results_of(cluster_dir: Path) -> None:
    """For each of this process's executors on a cluster that is about to go."""
    for downloads in _alive(_all):
        if downloads.storage.directory.path.resolve() == cluster_dir.resolve():
            downloads.keep()


def _before_fork() -> None:
    """The child has no connection, and its parent deletes the values of futures that it drops."""
    for downloads in _alive(_all):
        downloads.keep(from_now_on=False)


def _in_child() -> None:
    for downloads in _alive(_all):
        downloads.forget_locks()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
