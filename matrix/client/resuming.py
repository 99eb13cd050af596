"""`--resume`: a new job inherits the successes of earlier ones, and supersedes them."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable, Iterator

from msgspec import msgpack
from msgspec.structs import replace

from matrix.client.output import outputs_of
from matrix.client.queries import JobReader, all_jobs
from matrix.client.session import Session
from matrix.client.steering import cancel
from matrix.client.submission import Upload
from matrix.home.catalogue import ABSENT_S, ATTEND_S
from matrix.model.errors import InputError
from matrix.model.job import CHUNK_TASKS, Chunk, JobSpec
from matrix.model.outcome import Blob
from matrix.model.records import SUCCEEDED, Result
from matrix.model.requests import CATALOGUE, Owned, Record

BUFFER_BYTES = 8 << 20


def identity(spec: JobSpec, index: int, values: list[bytes]) -> bytes:
    """What makes two tasks the same task. Their position is no part of it."""
    directory = spec.directory
    if spec.cwd is not None:
        directory = os.path.normpath(os.path.join(directory, spec.cwd.fill(index, values)))
    variables = sorted((name, pattern.fill(index, values)) for name, pattern in spec.env.items())
    described = msgpack.encode((directory, spec.command.line(index, values), values, variables))
    return hashlib.blake2b(described, digest_size=16).digest()


class Resumption:
    """Pass the new job's chunks through `note`; then call `inherit` before committing it."""

    def __init__(self, session: Session, spec: JobSpec) -> None:
        self._session = session
        self._spec = spec
        self._positions: dict[bytes, list[int]] = {}
        """Of the new job's tasks that are yet to be matched. Identical ones are counted."""
        self.inherited = 0

    def note(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for number, chunk in enumerate(chunks):
            for position, task in enumerate(chunk.tasks(), number * CHUNK_TASKS):
                self._positions.setdefault(identity(self._spec, *task), []).append(position)
            yield chunk

    def inherit(self, upload: Upload) -> None:
        earlier = [reader for reader in all_jobs(self._session) if self._overlaps(reader)]
        summaries = {reader.id: reader.summary() for reader in earlier}
        self._refuse_owned({job for job, summary in summaries.items() if not summary.is_finished})
        # Cancelled first, so that nothing can succeed after we have looked.
        for reader in earlier:
            if summaries[reader.id].succeeded < summaries[reader.id].total:
                cancel(self._session, reader, supersede=True)
        for positions in self._positions.values():
            positions.reverse()
        buffered: dict[int, list[Result]] = {}
        size = 0
        for chunk, result in self._matches(earlier, upload.job):
            self.inherited += 1
            buffered.setdefault(chunk, []).append(result)
            if (size := size + len(msgpack.encode(result))) > BUFFER_BYTES:
                _send(upload, buffered)
                size = 0
        _send(upload, buffered)

    def _overlaps(self, reader: JobReader) -> bool:
        spec = reader.job.spec
        if spec.directory != self._spec.directory and spec.cwd is None and self._spec.cwd is None:
            return False
        return any(
            task.values is not None and identity(spec, task.index, task.values) in self._positions
            for task in reader.tasks()
        )

    def _refuse_owned(self, unfinished: set[int]) -> None:
        """An owner that was killed counts as present for a few more seconds."""
        deadline = time.monotonic() + ABSENT_S + ATTEND_S
        while unfinished and (owned := unfinished & set(self._session.call(CATALOGUE, Owned()))):
            if time.monotonic() > deadline:
                raise InputError(
                    f"another `matrix run` is running these tasks, as job {min(owned)}. "
                    f"Let it finish, or stop it with `matrix cancel {min(owned)}`."
                )
            time.sleep(ATTEND_S / 4)

    def _matches(self, earlier: list[JobReader], job: int) -> Iterator[tuple[int, Result]]:
        origins: set[tuple[int, int]] = set()
        for reader in reversed(earlier):
            for task in reader.tasks():
                if task.code != SUCCEEDED or task.result is None or task.values is None:
                    continue
                # An inherited success is still one success, however many jobs show it.
                origin = task.result.origin or (reader.id, task.index)
                positions = self._positions.get(identity(reader.job.spec, task.index, task.values))
                if positions and origin not in origins:
                    origins.add(origin)
                    self._link_blobs(task.result, reader.id, job)
                    chunk, offset = divmod(positions.pop(), CHUNK_TASKS)
                    yield chunk, replace(task.result, offset=offset, generation=0, origin=origin)

    def _link_blobs(self, result: Result, old: int, new: int) -> None:
        """So that the logs outlive `matrix forget` of the earlier job."""
        output = self._session.directory.output
        for blob in (*outputs_of(result, "stdout"), *outputs_of(result, "stderr")):
            if isinstance(blob, Blob):
                output(new).mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileNotFoundError, FileExistsError):
                    os.link(output(old) / blob.name, output(new) / blob.name)


def _send(upload: Upload, buffered: dict[int, list[Result]]) -> None:
    for chunk, results in buffered.items():
        upload.send(chunk, Record(upload.job, chunk, results))
    upload.finish()
    buffered.clear()
