"""`--resume`: a new job inherits the successes of earlier ones, and supersedes them."""

import contextlib
import os
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec import msgpack

from matrix.client.control import cancel
from matrix.client.query.jobs import JobReader, job_names, read_job
from matrix.client.query.output import outputs_of
from matrix.client.session import Session
from matrix.client.submit.after import dependants
from matrix.client.submit.matching import Match, Matcher
from matrix.client.submit.submission import Upload
from matrix.cluster.recovery.private_parts import fetch_output
from matrix.home.catalogue import ABSENT_S, ATTEND_S
from matrix.model.errors import InputError
from matrix.model.outcome import OutputFile
from matrix.model.records import Result
from matrix.model.requests import CATALOGUE, GetFollowedJobs, RecordResults

BUFFER_BYTES = 4 << 20
_POLL_S = ATTEND_S / 10


class Inheritance(NamedTuple):
    tasks: int
    superseded: list[int]
    """The earlier jobs that were unfinished."""
    stranded: list[tuple[JobReader, int]]
    """Each job that still needed a superseded one, with that one."""


def inherit(
    session: Session, matcher: Matcher, upload: Upload, awaited: Collection[int] = ()
) -> Inheritance:
    """Call it before the job is committed. From here on the session owns the job.

    `awaited` are the jobs that it comes after.
    """
    _await_turn(session, upload.job)
    earlier = matcher.earlier_jobs(session)
    summaries = {reader.id: reader.summary() for reader in earlier}
    unfinished = [job for job, summary in summaries.items() if not summary.is_finished]
    _refuse_owned(session, set(unfinished))
    doomed = {
        one.id: one for one in earlier if summaries[one.id].succeeded < summaries[one.id].total
    }
    if both := doomed.keys() & awaited:
        raise InputError(
            f"job {min(both)} has tasks in common with this one, so --resume would cancel the job "
            "that it is to come after. Leave out one of the two options."
        )
    stranded = [
        (later, job)
        for job, reader in doomed.items()
        if not reader.job.superseded
        for later in dependants(session, job)
        if later.id not in summaries and _is_stranded(later, job)
    ]
    # Cancelled first, so that nothing can succeed after we have looked.
    for reader in doomed.values():
        cancel(session, reader, supersede=True)
    return Inheritance(_record(session, upload, matcher.match(earlier)), unfinished, stranded)


def _is_stranded(later: JobReader, job: int) -> bool:
    """Whether tasks of `later` are waiting for the job, or for a retry of it."""
    record = later.job
    if record.superseded or record.cancels.job >= record.generation:
        return False
    if job in record.spec.after_each:
        summary = later.recount()
        return bool(summary.waiting or summary.skipped)
    return record.gate == "closed" or (record.gate == "failed" and job in record.spec.after)


def _await_turn(session: Session, job: int) -> None:
    """Keeps two resumes from each missing the other's job, which is not yet committed.

    Each claims its job before it looks for other claims, so at least one sees the other.
    If both do, the later job gives way.
    """
    while True:
        session.attend(job)
        owned = set(session.call(CATALOGUE, GetFollowedJobs())) - {job}
        # A forgotten job has no record either, but it has no name.
        rivals = [
            other for other in owned & job_names(session).keys() if not read_job(session, other)
        ]
        if not rivals:
            return
        if min(rivals) < job:
            session.attend()
        time.sleep(_POLL_S)


def _refuse_owned(session: Session, unfinished: set[int]) -> None:
    """An owner that was killed counts as present for a few more seconds."""
    deadline = time.monotonic() + ABSENT_S + ATTEND_S
    while unfinished and (owned := unfinished & set(session.call(CATALOGUE, GetFollowedJobs()))):
        if time.monotonic() > deadline:
            raise InputError(
                f"another `matrix run` is running these tasks, as job {min(owned)}. "
                f"Let it finish, or stop it with `matrix cancel {min(owned)}`."
            )
        time.sleep(_POLL_S)


def _record(session: Session, upload: Upload, matches: Iterable[Match]) -> int:
    buffered: dict[int, list[Result]] = {}
    count = size = 0
    for match in matches:
        count += 1
        _link_blobs(session, match, upload.job)
        buffered.setdefault(match.chunk, []).append(match.result)
        if (size := size + len(msgpack.encode(match.result))) > BUFFER_BYTES:
            _send(upload, buffered)
            size = 0
    _send(upload, buffered)
    return count


def _link_blobs(session: Session, match: Match, job: int) -> None:
    """So that the logs outlive `matrix forget` of the earlier job."""
    output = session.directory.output
    for blob in (*outputs_of(match.result, "stdout"), *outputs_of(match.result, "stderr")):
        if isinstance(blob, OutputFile):
            output(job).mkdir(parents=True, exist_ok=True)
            fetch_output(output(match.found_in) / blob.name, match.result.nodes)
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                os.link(output(match.found_in) / blob.name, output(job) / blob.name)


def _send(upload: Upload, buffered: dict[int, list[Result]]) -> None:
    for chunk, results in buffered.items():
        upload.send(chunk, RecordResults(upload.job, chunk, results))
    upload.finish()
    buffered.clear()
