"""`--resume`: a new job inherits the successes of earlier ones, and supersedes them."""

import contextlib
import os
import time
from collections.abc import Collection, Iterable
from functools import lru_cache, partial
from typing import NamedTuple

from msgspec import msgpack

from matrix.client.control import cancel
from matrix.client.query.jobs import JobReader, is_uncommitted
from matrix.client.query.output import FILES_REMEMBERED, files_of
from matrix.client.session import Session
from matrix.client.submit.earlier import EarlierJobs
from matrix.client.submit.matching import Match, Matcher
from matrix.client.submit.submission import Upload
from matrix.cluster.directory import Directory
from matrix.home import keys
from matrix.home.clients import ABSENT_S, PRESENCE_S
from matrix.model.errors import InputError
from matrix.model.records import Eligibility, Outline, Result
from matrix.model.requests import CATALOGUE, GetFollowedJobs, RecordResults, Widen

BUFFER_BYTES = 4 << 20
_POLL_S = PRESENCE_S / 10


class StrandedJob(NamedTuple):
    """A job that still needed one that is now superseded."""

    reader: JobReader
    needed: int


class ResumeResult(NamedTuple):
    tasks: int
    """How many successes were inherited."""
    superseded: list[int]
    """The earlier jobs that were unfinished."""
    stranded: list[StrandedJob]
    without_output: int = 0
    """How many tasks had succeeded, but run again because their output is lost."""
    is_shared: bool = False


class SameWork(Exception):
    """A `run` in another allocation is running these very tasks, so its job is to be shared."""

    def __init__(self, reader: JobReader) -> None:
        self.reader = reader


def share(session: Session, reader: JobReader) -> None:
    assert session.pilot is not None
    helping = Eligibility(helpers=(session.pilot.name,))
    session.call(session.home_of(reader.id), Widen(reader.id, helping))


def inherit(
    session: Session,
    matcher: Matcher,
    upload: Upload,
    awaited: Collection[int] = (),
    *,
    may_share: bool = False,
) -> ResumeResult:
    """Cancel the earlier jobs that did not succeed, and record the successes in the new job.

    Call it before the new job is committed. From here on the session owns that job. `awaited` are
    the jobs that the new job comes after. Raises SameWork, and then owns that job instead.
    """
    _await_other_resumes(session, upload.job)
    earlier = EarlierJobs(session, matcher, may_write=True)
    unsettled = earlier.unsettled(also=awaited)
    summaries = {reader.id: reader.summary() for reader in unsettled}
    unfinished = [job for job, summary in summaries.items() if not summary.is_finished]
    if may_share:
        _find_same_work(session, upload.job, [one for one in unsettled if one.id in unfinished])
    _refuse_owned(session, set(unfinished))
    unsuccessful = {one.id: one for one in unsettled if not summaries[one.id].has_succeeded}
    if both := unsuccessful.keys() & awaited:
        raise InputError(
            f"job {min(both)} has tasks in common with this one, so --resume would cancel the job "
            "that it is to come after. Leave out one of the two options."
        )
    stranded = [
        StrandedJob(later, job)
        for job, reader in unsuccessful.items()
        if not reader.job.superseded
        for later in earlier.dependants(job)
        if _is_stranded(later, job) and not earlier.overlaps(later)
    ]
    # Cancelled first, so that nothing can succeed after we have looked.
    for reader in unsuccessful.values():
        cancel(session, reader, supersede=True)
    earlier.settle(unsettled)
    inherited = _record(session, upload, matcher.match(earlier.with_successes, session.directory))
    return ResumeResult(inherited, unfinished, stranded, matcher.without_output())


def _is_stranded(later: JobReader, job: int) -> bool:
    """Whether tasks of `later` are waiting for the job, or for a retry of it."""
    record = later.job
    if record.superseded or record.cancels.job >= record.generation:
        return False
    if job in record.spec.after_each:
        summary = later.recount()
        return bool(summary.waiting or summary.skipped)
    return record.after_state == "closed" or (
        record.after_state == "failed" and job in record.spec.after
    )


def _await_other_resumes(session: Session, job: int) -> None:
    """Keeps two resumes from each missing the other's job, which is not yet committed.

    Each announces that it owns its job before it looks for other owners, so at least one sees the
    other. If both do, the later job gives way.
    """
    while True:
        session.announce_presence(job)
        owned = set(session.call(CATALOGUE, GetFollowedJobs())) - {job}
        uncommitted = [other for other in owned if is_uncommitted(session, other)]
        if not uncommitted:
            return
        if min(uncommitted) < job:
            session.announce_presence()
        time.sleep(_POLL_S)


def _find_same_work(session: Session, job: int, unfinished: list[JobReader]) -> None:
    def digest_of(job: int) -> bytes | None:
        stored = session.get(CATALOGUE, keys.outline(job))
        return stored and msgpack.decode(stored, type=Outline).digest

    if (own := session.eligibility.owner) is None or not unfinished:
        return
    owned = session.call(CATALOGUE, GetFollowedJobs())
    for reader in unfinished:
        record = reader.job
        is_ours = own == record.eligibility.owner or own in record.eligibility.helpers
        is_live = reader.id in owned and record.cancels.job < record.generation
        if is_live and not is_ours and digest_of(reader.id) == digest_of(job):
            session.announce_presence(reader.id)
            raise SameWork(reader)


def _refuse_owned(session: Session, unfinished: set[int]) -> None:
    """Refuse jobs that another client owns. It waits, as a killed owner seems present a while."""
    deadline = time.monotonic() + ABSENT_S + PRESENCE_S
    while unfinished and (owned := unfinished & set(session.call(CATALOGUE, GetFollowedJobs()))):
        if time.monotonic() > deadline:
            raise InputError(
                f"another `matrix run` is running these tasks, as job {min(owned)}. "
                f"Let it finish, or stop it with `matrix cancel {min(owned)}`."
            )
        time.sleep(_POLL_S)


def _record(session: Session, upload: Upload, matches: Iterable[Match]) -> int:
    """Returns how many matches it has recorded as the new job's results."""
    buffered: dict[int, list[Result]] = {}
    link = lru_cache(FILES_REMEMBERED)(partial(_link, session.directory, upload.job))
    count = size = 0
    for match in matches:
        count += 1
        for file in files_of(match.result):
            link(match.found_in, file.name)
        buffered.setdefault(match.chunk, []).append(match.result)
        if (size := size + len(msgpack.encode(match.result))) > BUFFER_BYTES:
            _send(upload, buffered)
            size = 0
    _send(upload, buffered)
    return count


def _link(directory: Directory, job: int, earlier: int, name: str) -> None:
    """Hard-link an output file into the new job, so that it outlives `matrix forget` of the old.

    Files only ever grow in place, so a link has whatever the file gains later.
    """
    link = partial(os.link, directory.output(earlier) / name, directory.output(job) / name)
    # Two earlier jobs may have links to the same file.
    with contextlib.suppress(FileExistsError):
        try:
            link()
        except FileNotFoundError:
            if not (directory.output(earlier) / name).exists():
                raise InputError(
                    f"the output of job {earlier} was deleted meanwhile. Repeat the command."
                ) from None
            directory.output(job).mkdir(exist_ok=True)
            link()


def _send(upload: Upload, buffered: dict[int, list[Result]]) -> None:
    for chunk, results in buffered.items():
        upload.send(chunk, RecordResults(upload.job, chunk, results))
    upload.finish()
    buffered.clear()
