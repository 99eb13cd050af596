"""A worker's side of values: loading a call's arguments, and storing its result."""

import os
import pickle
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import msgpack

from matrix.futures import current, segments
from matrix.futures.pickles import Pickled, join, load
from matrix.futures.wire import ATOMS, PROTOCOL, BlobRef, InFile, ResultRef, reference_in
from matrix.futures.worker.in_memory import detach, unpickle
from matrix.model.job import CHUNK_TASKS
from matrix.model.launcher_messages import in_memory
from matrix.model.outcome import INLINE_BYTES
from matrix.model.values import ValueFile

if TYPE_CHECKING:
    from matrix.futures.worker.fetcher import Fetcher

_ALWAYS_SMALL = ATOMS - {str, bytes, int}

ParentValues = dict[int, bytes] | None


class WorkerValues:
    def __init__(self, folder: str | None) -> None:
        """`folder` is as in `WorkerSetup`."""
        # Read now, as a function may change the environment.
        self._dir, self._job = os.environ["MATRIX_DIR"], int(os.environ["MATRIX_JOB"])
        self._node = os.environ["MATRIX_NODE"]
        self.has_files = folder is not None
        self._folder = f"{self._dir}/{folder}"
        self.written: ValueFile | None = None
        self.read: dict[ValueFile, None] = {}
        """This and `written` are the files of the call in progress."""
        self._kept: dict[bytes, Pickled] = {}
        """The results that fused calls are to take, by what stands for each."""

    @cached_property
    def _fetcher(self) -> "Fetcher":
        """Made on demand: few workers need one, and it doubles their size and time to start."""
        from matrix.cluster.directory import Directory
        from matrix.futures.worker.fetcher import Fetcher

        return Fetcher(Directory.find(self._dir), self._job)

    def blob(self, stored: BlobRef) -> bytes:
        return self._fetcher.read(stored)

    def remove_blobs(self, blobs: list[BlobRef]) -> None:
        if blobs:  # Otherwise there need be no connection.
            self._fetcher.blobs.remove(blobs)

    def path_of(self, file: ValueFile) -> str:
        return f"{self._folder}/{file.name}"

    def segments(self, file: ValueFile) -> list[memoryview]:
        self.read[file] = None
        try:
            return segments.mapped(self.path_of(file), file.size)
        except FileNotFoundError:
            return segments.mapped(str(self._fetcher.files.fetch(file)), file.size)

    def gather(self, calls: Iterable[tuple[list[bytes], ParentValues]]) -> None:
        """Ask the table for those of the calls' inputs that did not come with them."""
        refs = [
            ref
            for inputs, given in calls
            for ref in map(reference_in, inputs)
            if isinstance(ref, ResultRef) and not _given(ref, given)
        ]
        if refs:
            self._fetcher.gather(refs)

    def input(self, value: bytes, given: ParentValues) -> Any:
        """It must have been among those of the last `gather`."""
        if isinstance(ref := reference_in(value), ResultRef):
            if ref.shell is not None:
                return self._fetcher.process_at(ref, ref.shell)
            value = _given(ref, given) or self._fetcher.value_at(ref)
        return unpickle(self._kept.pop(value)) if value in self._kept else load(value, self)

    def keep(self, index: int, result: Pickled) -> None:
        detach(result)
        self._kept[in_memory(index)] = result

    def is_kept(self, index: int) -> bool:
        return in_memory(index) in self._kept

    def forget(self, given: ParentValues) -> None:
        for value in given.values() if given else ():
            self._kept.pop(value, None)

    def store_kept(self, index: int) -> bytes:
        return self.store(self._kept.pop(in_memory(index)), INLINE_BYTES)

    def dump(self, thing: object) -> bytes:
        if type(thing) in _ALWAYS_SMALL or (
            type(thing) is int and thing.bit_length() < INLINE_BYTES
        ):
            return pickle.dumps(thing, PROTOCOL)
        return self.store(Pickled.of(thing, self.has_files), INLINE_BYTES)

    def store(self, pickled: Pickled, inline_bytes: int) -> bytes:
        if pickled.size <= inline_bytes:
            return b"".join(pickled.stream)
        if pickled.needs_file:
            content = [pickled.stream, *([buffer.raw()] for buffer in pickled.buffers)]
            is_durable = bool((spec := current.spec) and spec.python and spec.python.run)
            self.written = segments.write(self._folder, self._node, content, is_durable=is_durable)
            return msgpack.encode(InFile(self.written))
        # Without files a result may be huge, and is then not to be copied into one piece.
        runs = [pickled.stream] if self.has_files else pickled.runs()
        return join(runs, [], inline_bytes, self._fetcher.blobs.write)


def _given(ref: ResultRef, given: ParentValues) -> bytes | None:
    return given.get(ref.chunk * CHUNK_TASKS + ref.offset) if given else None
