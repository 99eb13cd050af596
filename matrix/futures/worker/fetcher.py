"""A worker as a client of its cluster: for blobs, others' results, and other hosts' files."""

from collections import OrderedDict
from collections.abc import Iterable
from subprocess import CompletedProcess
from typing import Any

from matrix.client.access import connect
from matrix.client.query.output import JobOutput
from matrix.client.session import Session
from matrix.client.value_files import JobFiles
from matrix.cluster.directory import Directory
from matrix.futures.blobs import Blobs
from matrix.futures.errors import DependencyError
from matrix.futures.results.commands import completed
from matrix.futures.wire import BlobRef, ResultRef, ShellCall
from matrix.model.errors import ClusterError
from matrix.model.records import Result
from matrix.model.requests import GetResults

CACHE_BYTES = 512 << 20
"""How much of its blobs a worker keeps. The latest blob is kept whatever its size."""
_PER_FETCH = 256


def connect_from_worker(directory: Directory) -> Session:
    """It tells no notices. They would become a task's output, and the job's client tells them."""
    epoch = directory.newest()
    if epoch is None or (session := connect(directory, epoch)) is None:
        raise ClusterError(f"the cluster in {directory.path} has stopped")
    session.notices.tell = lambda notice: None
    return session


class Fetcher:
    def __init__(self, directory: Directory, job: int) -> None:
        self._session = session = connect_from_worker(directory)
        self._job = job
        self._output = JobOutput(directory.output(job))
        self.blobs = Blobs(session, job)
        self.files = JobFiles(session, job)
        self._cache: OrderedDict[BlobRef, bytes] = OrderedDict()
        self._cached_bytes = 0
        self._results: dict[tuple[int, int], Result | None] = {}

    def read(self, stored: BlobRef) -> bytes:
        if stored not in self._cache:
            while self._cache and self._cached_bytes + stored.size > CACHE_BYTES:
                self._cached_bytes -= len(self._cache.popitem(last=False)[1])
            self._cache[stored] = self.blobs.read(stored)
            self._cached_bytes += stored.size
        self._cache.move_to_end(stored)
        return self._cache[stored]

    def gather(self, refs: Iterable[ResultRef]) -> None:
        """Fetch the missing results in one round trip. If it takes one, drop unwanted ones."""
        wanted = {(ref.chunk, ref.offset) for ref in refs}
        if not (missing := wanted - self._results.keys()):
            return
        self._results = {key: self._results[key] for key in wanted - missing}
        by_chunk: dict[int, list[int]] = {}
        for chunk, offset in sorted(missing):
            by_chunk.setdefault(chunk, []).append(offset)
        session = self._session
        fetches = [
            GetResults(self._job, chunk, offsets[start : start + _PER_FETCH])
            for chunk, offsets in by_chunk.items()
            for start in range(0, len(offsets), _PER_FETCH)
        ]
        asked = [session.send(session.home_of(self._job, one.chunk), one) for one in fetches]
        for fetch, pending in zip(fetches, asked, strict=True):
            for offset, result in zip(fetch.offsets, pending.result(), strict=True):
                self._results[fetch.chunk, offset] = result

    def value_at(self, ref: ResultRef) -> bytes:
        if (value := self._result_at(ref).outcome.value) is None:
            raise DependencyError("the result of a task that this one depends on was not kept")
        return value

    def process_at(self, ref: ResultRef, shell: ShellCall) -> CompletedProcess[Any]:
        return completed(shell, self._result_at(ref), self._output)

    def _result_at(self, ref: ResultRef) -> Result:
        """The result must have been fetched by the last `gather`."""
        result = self._results[ref.chunk, ref.offset]
        # A command that may fail frees its dependants even if it timed out or crashed.
        if result is None or result.outcome.reason not in (None, "exit"):
            raise DependencyError("a task that this one depends on did not run to its end")
        return result
