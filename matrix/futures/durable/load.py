"""`matrix.load`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from subprocess import CompletedProcess
from typing import Any

from matrix.client.log import log
from matrix.client.query.jobs import find_job, job_names
from matrix.client.query.output import JobOutput
from matrix.client.query.reader import JobReader, Table, read_job
from matrix.client.session import Session
from matrix.client.tables import open_table, reopening_table
from matrix.client.value_files import JobFiles
from matrix.cluster.directory import Directory
from matrix.formats.wording import plural
from matrix.futures import pickles, segments, wire
from matrix.futures.blobs import read_blob
from matrix.futures.durable.stored import (
    CallRecord,
    is_finished_work,
    keys_in,
    of_script,
    record_at,
)
from matrix.futures.results.commands import completed
from matrix.futures.wire import BlobRef, ResultRef, ShellCall
from matrix.home import keys
from matrix.model.errors import ClusterError, InputError
from matrix.model.records import Result
from matrix.model.values import ValueFile

FinishedCall = tuple[tuple[Any, ...], dict[str, Any], Any]


def load(job: int | str, dir: str | os.PathLike[str] | None = None) -> Iterator[FinishedCall]:
    """Yields `(args, kwargs, result)` for each finished call of an `Executor(resume=True)`.

    `job` is its id or name. The cluster may be down. A future among the arguments is replaced by
    its result.
    """
    directory = Directory.find(dir)
    try:
        with open_table(directory) as table:
            found = _find(table, str(job))
    except (ClusterError, InputError) as error:
        raise ValueError(str(error)) from None
    return _calls(directory, found)


def _find(table: Table, typed: str) -> int:
    """A job of the command line may have the same name."""
    named = (read_job(table, job) for job, name in job_names(table).items() if name == typed)
    reader = next((one for one in named if one and one.job.run), None) or find_job(table, typed)
    if reader.job.run is None:
        raise InputError(f"job {reader.id} keeps no calls: it was not made with resume=True")
    return reader.id


def _calls(directory: Directory, job: int) -> Iterator[FinishedCall]:
    unreadable, why = 0, ""
    with ExitStack() as stack:
        stored = _StoredCalls(directory, job, stack)
        for chunk, offset, record in stored.finished():
            try:
                call = stored.call(chunk, offset, record)
            except (ClusterError, InputError, MemoryError):
                raise
            except Exception as error:
                unreadable, why = unreadable + 1, why or repr(error)
            else:
                yield call
    if unreadable:
        message = "matrix: left out %s of job %d that cannot be unpickled here. The first gave %s."
        log.warning(message, plural(unreadable, "call"), job, why)


class _StoredCalls:
    def __init__(self, directory: Directory, job: int, stack: ExitStack) -> None:
        table = stack.enter_context(open_table(directory))
        self._files = JobFiles(table, job) if isinstance(table, Session) else None
        self._folder = directory.values(job)
        self._table = stack.enter_context(reopening_table(table))
        if (reader := read_job(self._table, job)) is None:
            raise ValueError(f"job {job} has been forgotten")
        self._reader: JobReader = reader
        self._output = stack.enter_context(JobOutput(directory.output(job)))
        self._results = lru_cache(maxsize=32)(self._read_results)

    def finished(self) -> Iterator[tuple[int, int, CallRecord]]:
        """In the order of submission. Of a call that has run again, only the latest task counts."""
        table, prefix = self._table, keys.identities(self._reader.id)
        scans = (table.scan(partition, prefix) for partition in range(table.partitions))
        chunks = sorted(one for items in scans for one in of_script(items))
        latest = {key: chunk for chunk, identities in chunks for key in keys_in(identities)}
        for chunk, identities in chunks:
            state = self._reader.state(chunk)
            self._results.cache_clear()  # The job may be running.
            for offset, result in sorted(self._results(chunk).items()):
                record = record_at(identities, offset)
                is_current = latest[record.key] == chunk and offset not in state.outdated
                is_finished = is_finished_work(result, may_fail=record.may_fail)
                if is_current and is_finished and state.codes[offset] == result.code:
                    yield chunk, offset, record

    def call(self, chunk: int, offset: int, record: CallRecord) -> FinishedCall:
        inputs = self._reader.inputs(chunk).chunk
        row = inputs.values(offset, 0)
        if self._reader.spec(inputs.spec_id_at(offset)).python is None:
            shell = ShellCall(os.fsdecode(row[0]), not record.may_fail, record.is_text)
            return (shell.args,), {}, self._process(ResultRef(chunk, offset), shell)
        parents = pickles.load(row[4], self) if row[4:] else ()
        try:
            wire.inputs[:] = map(self._value, parents)
            args, kwargs = pickles.load(row[3], self)
        finally:
            wire.inputs.clear()
        return args, kwargs, self._returned(ResultRef(chunk, offset))

    def blob(self, stored: BlobRef) -> bytes:
        return read_blob(self._table, self._reader.id, stored)

    def segments(self, file: ValueFile) -> list[memoryview]:
        path = self._files.fetch(file) if self._files else self._folder / file.name
        with segments.open_whole(str(path), file.size) as stream:
            return segments.read(stream)

    def _value(self, value: bytes) -> object:
        if not isinstance(ref := wire.reference_in(value), ResultRef):
            return pickles.load(value, self)
        return self._process(ref, ref.shell) if ref.shell else self._returned(ref)

    def _returned(self, ref: ResultRef) -> object:
        return pickles.load(self._results(ref.chunk)[ref.offset].outcome.value or b"", self)

    def _process(self, ref: ResultRef, shell: ShellCall) -> CompletedProcess[Any]:
        return completed(shell, self._results(ref.chunk)[ref.offset], self._output)

    def _read_results(self, chunk: int) -> dict[int, Result]:
        return {one.offset: one for batch in self._reader.batches(chunk) for one in batch}
