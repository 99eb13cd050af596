"""Submits a job whole or not at all: its chunks are inert until its record is committed."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

from msgspec.structs import replace

from matrix.client.access import refuse_other_release
from matrix.client.query.reader import JobReader
from matrix.client.session import PendingAnswer, Session
from matrix.client.submit.fit import Supply
from matrix.client.submit.outline import Outliner
from matrix.cluster.directory import Directory
from matrix.model.errors import ClusterError, InputError
from matrix.model.job import Adopted, Chunk, JobSpec
from matrix.model.records import Job, Layout, Lineage
from matrix.model.requests import (
    CATALOGUE,
    Commit,
    NewJob,
    PutChunks,
    PutOutlines,
    PutSpecs,
    Request,
)

MAX_IN_FLIGHT = 64
"""Requests in flight."""
ARRAY_CHUNKS = 64
"""An array's chunks are tiny, so this many share a request."""
SPECS_PER_REQUEST = 8
"""Each spec has a whole environment, which Linux lets reach 2 MiB."""


class NamedSpec(NamedTuple):
    spec: JobSpec
    task: str
    """A task that needs all that this spec asks for, as a message is to name it."""


class Upload:
    """Keeps a bounded number of a submission's requests in flight."""

    def __init__(self, session: Session, job: int, outliner: Outliner, lineage: Lineage) -> None:
        self._session = session
        self._outliner = outliner
        self.job = job
        self.lineage = lineage
        self.adopted: dict[int, Adopted] = {}
        """These two go into the job's record, so they may be changed until the commit."""
        self.has_parents = False
        self.beside_commit: Callable[[], None] = lambda: None
        """Waits for other writes, which the job does not need. So they cost it no sync."""
        self._pending: deque[PendingAnswer[None]] = deque()

    def send(self, chunk: int, request: Request[None]) -> None:
        self._send_to(self._session.home_of(self.job, chunk), request)

    def _send_to(self, partition: int, request: Request[None]) -> None:
        if len(self._pending) >= MAX_IN_FLIGHT:
            self._await_oldest()
        self._pending.append(self._session.send(partition, request))

    def finish(self) -> None:
        while self._pending:
            self._await_oldest()

    def _await_oldest(self) -> None:
        """If the wait is interrupted, the request stays in `_pending` for `abandon` to await."""
        self._pending[0].result()
        self._pending.popleft()

    def abandon(self) -> None:
        """Erase the job, after the last request that could write to it again."""
        from matrix.client.control import erase

        with contextlib.suppress(ClusterError):
            while self._pending:
                with contextlib.suppress(InputError):
                    self._pending.popleft().result()
            erase(self._session, self.job)

    def put_specs(self, specs: Sequence[NamedSpec]) -> None:
        for start in range(1, len(specs), SPECS_PER_REQUEST):
            some = enumerate(specs[start : start + SPECS_PER_REQUEST], start)
            self.send(0, PutSpecs(self.job, {spec_id: named.spec for spec_id, named in some}))

    def put(self, chunks: Iterable[Chunk]) -> Layout:
        layout = Layout([], [])
        gathered: dict[int, dict[int, Chunk]] = {}
        for number, chunk in enumerate(chunks):
            if chunk.spec_ids or chunk.limits:
                refuse_other_release(self._session, "its tasks cannot differ in so many options")
            self._outliner.add(chunk)
            layout.starts.append(chunk.indexes[0][0])
            layout.sizes.append(len(chunk))
            partition = self._session.home_of(self.job, number)
            gathered.setdefault(partition, {})[number] = chunk
            self.has_parents |= bool(chunk.parents)
            is_tiny = chunk.rows is None and not (
                chunk.parents or chunk.start_orders or chunk.features
            )
            if not is_tiny or len(gathered[partition]) == ARRAY_CHUNKS:
                self.send(number, PutChunks(self.job, gathered.pop(partition)))
        for some in gathered.values():
            self.send(min(some), PutChunks(self.job, some))
        return layout

    def put_outline(self, needed_jobs: Iterable[int]) -> None:
        """Returns when this and all earlier requests are answered."""
        if self._session.has_our_format:
            self._send_to(CATALOGUE, PutOutlines({self.job: self._outliner.outline(needed_jobs)}))
        self.finish()


def lineage_of(directory: Directory, spec: JobSpec, workflow: bytes | None = None) -> Lineage:
    root = os.fsencode(directory.path.parent.resolve())
    is_inside = os.path.commonpath((root, spec.directory)) == root
    return Lineage(root=root if is_inside else None, workflow=workflow)


def for_process(session: Session, spec: JobSpec) -> JobSpec:
    return replace(spec, demand=session.settings.for_process(spec.demand))


def submit(
    session: Session,
    spec: JobSpec,
    chunks: Iterable[Chunk],
    before_commit: Callable[[Upload], None] = lambda upload: None,
    specs: Sequence[NamedSpec] = (),
    lineage: Lineage = Lineage(),  # noqa: B008 - it is immutable
    *,
    inherits: bool = False,
) -> JobReader:
    """Check the job, upload its specs and chunks, and commit its record.

    `specs` are by spec id, for a job that has several. `spec` is the job's own, and is stored in
    place of the first of them. With `inherits`, `before_commit` records results in the chunks.
    """
    spec = for_process(session, spec)
    specs = [NamedSpec(for_process(session, named.spec), named.task) for named in specs]
    _refuse_unfit(session, spec, specs)
    all_specs = [spec, *(named.spec for named in specs[1:])]
    outliner, outline, only_chunk = Outliner(all_specs, lineage), None, None
    if session.has_our_format and not inherits:
        only_chunk, chunks = _if_only_one(chunks)
    if only_chunk:  # The job then takes two commits in place of four.
        outliner.add(only_chunk)
        outline = outliner.outline(spec.earlier_jobs)
    job_id = session.call(CATALOGUE, NewJob(spec.name, outline=outline))
    upload = Upload(session, job_id, outliner, lineage)
    try:
        upload.put_specs(specs)
        if only_chunk:
            layout = Layout([only_chunk.indexes[0][0]], [len(only_chunk)])
            upload.has_parents = bool(only_chunk.parents)
        else:
            layout = upload.put(chunks)
            upload.put_outline(spec.earlier_jobs)
        upload.finish()
        before_commit(upload)
    except ClusterError:
        raise  # No cluster is there to erase the job. The next start does not carry it over.
    except BaseException:
        upload.abandon()
        raise
    job = Job(
        id=upload.job,
        spec=spec,
        chunks=len(layout.sizes),
        submitted=time.time(),
        has_parents=upload.has_parents,
        eligibility=session.eligibility,
        lineage=upload.lineage,
        adopted=upload.adopted,
    )
    reader = JobReader(session, job)
    committing = session.send(session.home_of(job.id), Commit(job, layout, only_chunk))
    try:
        committing.result()
        with contextlib.suppress(ClusterError):  # The job exists, and the caller must hear so.
            upload.beside_commit()
    except InputError:
        upload.abandon()
        raise
    except KeyboardInterrupt:
        from matrix.client.control import order_cancel

        # A request cannot be taken back, and the caller will never learn of this job.
        committing.result()
        order_cancel(session, reader)
        raise
    return reader


def _refuse_unfit(session: Session, spec: JobSpec, specs: Sequence[NamedSpec]) -> None:
    supply = Supply(session)
    for named in specs:
        try:
            supply.refuse_misfit(named.spec)
        except InputError as error:
            raise InputError(f"{named.task}: {error}") from None
    supply.refuse_misfit(spec)
    supply.refuse_distribution(spec)
    all_specs = [spec, *(named.spec for named in specs[1:])]
    if any(one.inputs or one.outputs for one in all_specs):
        refuse_other_release(session, "it knows no inputs and outputs")
    if any(one.append for one in all_specs):
        refuse_other_release(session, "it would empty the files that --append is to add to")


def _if_only_one(chunks: Iterable[Chunk]) -> tuple[Chunk | None, Iterable[Chunk]]:
    """The chunk, if there is just one; and all of them again."""
    remaining = iter(chunks)
    first = list(islice(remaining, 2))
    return first[0] if len(first) == 1 else None, chain(first, remaining)
