"""`--resume`: a new job inherits the successes of earlier ones, and supersedes them."""

import time
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial

from msgspec import msgpack
from msgspec.structs import replace

from matrix.client.files import StampCollector
from matrix.client.query.jobs import is_uncommitted
from matrix.client.query.output import FILES_REMEMBERED, files_of, link_output
from matrix.client.query.reader import JobReader, read_job
from matrix.client.query.selection import Selection
from matrix.client.resume.earlier import EarlierJobs
from matrix.client.resume.new_tasks import NewTasks
from matrix.client.resume.orphans import find_orphans, has_losses
from matrix.client.resume.plan import ResumePlan, select_redo
from matrix.client.resume.result import ResumeResult
from matrix.client.resume.supersede import cancel_all_but, supersede
from matrix.client.session import Session
from matrix.client.submit.submission import Upload
from matrix.home import keys
from matrix.model.errors import InputError
from matrix.model.records import Eligibility, Outline, Result
from matrix.model.requests import (
    ABSENT_S,
    CATALOGUE,
    PRESENCE_S,
    GetFollowedJobs,
    RecordResults,
    Widen,
)

BUFFER_BYTES = 4 << 20
RIVALS_SHOWN = 3
CAMPAIGN_JOBS = 10_000
_POLL_S = PRESENCE_S / 10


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
    new: NewTasks,
    upload: Upload,
    files: StampCollector,
    redo: Sequence[str] = (),
    *,
    may_share: bool = False,
) -> ResumeResult:
    """Cancel the earlier jobs that did not succeed, and record the successes in the new job.

    Call it before the new job is committed. From here on the session owns that job. Raises
    SameWork, and then owns that job instead.
    """
    to_redo, awaited = select_redo(new, redo), new.specs[0].earlier_jobs
    _await_other_resumes(session, upload.job)
    earlier = EarlierJobs(session, new, may_write=True)
    unsettled = earlier.unsettled(also=awaited)
    summaries = {reader.id: reader.summary() for reader in unsettled}
    unfinished = [job for job, summary in summaries.items() if not summary.is_finished]
    if may_share and not redo:
        _find_same_work(session, upload.job, [one for one in unsettled if one.id in unfinished])
    _refuse_owned(session, set(unfinished))
    unsuccessful = {one.id: one for one in unsettled if not summaries[one.id].has_succeeded}
    if both := unsuccessful.keys() & awaited:
        raise InputError(
            f"job {min(both)} has tasks in common with this one, so --resume would cancel the job "
            "that it is to come after. Leave out one of the two options."
        )
    orphans = find_orphans(earlier, unsuccessful.values())
    # Cancelled first, so that nothing can succeed after we have looked.
    spared = {
        job: supersede(session, reader, partial(earlier.is_wanted, reader))
        for job, reader in unsuccessful.items()
    }
    earlier.settle(one.id for one in unsettled if not spared.get(one.id))
    running = {task: attempt for some in spared.values() for task, attempt in some.items()}
    plan = ResumePlan(session, session.directory, new, earlier, files, running, to_redo)
    _record(session, upload, plan)
    adopted = {(one.job, one.chunk, one.offset) for one in plan.adopted.values()}
    for job, some in spared.items():
        if some.keys() - adopted:
            cancel_all_but(session, unsuccessful[job], some.keys() & adopted)
    # A job whose last tasks are all adopted may yet succeed.
    orphans = [one for one in orphans if has_losses(unsuccessful[one.needed])]
    upload.adopted = plan.adopted
    if adopted:
        upload.put_outline({*awaited, *(job for job, _, _ in adopted)})
    upload.lineage = replace(
        upload.lineage,
        is_resumed=True,
        left_behind=plan.notes.left_behind,
        has_stale=plan.has_stale,
        redo=_spans(new, to_redo),
        campaign=_campaign(session, unsuccessful.values(), plan.sources),
    )
    rivals = (
        f"job {job} is unfinished, and is another version of this workflow.\n"
        f"If it would overwrite this one's files, run `matrix cancel {job}`."
        for job in earlier.rivals[-RIVALS_SHOWN:]
    )
    notes = [*plan.notes.lines(), *rivals]
    return ResumeResult(plan.done, unfinished, orphans, plan.without_output, notes)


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


def _record(session: Session, upload: Upload, plan: ResumePlan) -> None:
    """Records the successes as the new job's results."""
    buffered: dict[int, list[Result]] = {}
    link = lru_cache(FILES_REMEMBERED)(partial(link_output, session.directory, upload.job))
    size = 0
    for chunk, run, result, offset in plan.successes():
        for file in files_of(result):
            link(run.found_in, run.origin[0], file.name)
        outcome = result.outcome
        if outcome.files != run.files:
            outcome = replace(outcome, files=run.files)
        result = replace(result, offset=offset, generation=0, origin=run.origin, outcome=outcome)
        buffered.setdefault(chunk, []).append(result)
        if (size := size + len(msgpack.encode(result))) > BUFFER_BYTES:
            _send(upload, buffered)
            size = 0
    _send(upload, buffered)


def _campaign(
    session: Session, superseded: Iterable[JobReader], sources: set[int]
) -> tuple[int, ...]:
    carried_on = (
        one for job in sources if (one := read_job(session, job)) and one.job.lineage.campaign
    )
    jobs = {
        job for one in (*superseded, *carried_on) for job in (one.id, *one.job.lineage.campaign)
    }
    return tuple(sorted(jobs)[-CAMPAIGN_JOBS:])


def _spans(new: NewTasks, selection: Selection) -> tuple[tuple[int, int], ...]:
    spans: list[tuple[int, int]] = []
    for chunk, offsets in selection.items():
        indexes = new.chunk(chunk).all_indexes()
        for index in map(indexes.__getitem__, offsets):
            start = spans.pop()[0] if spans and spans[-1][1] == index else index
            spans.append((start, index + 1))
    return tuple(spans)


def _send(upload: Upload, buffered: dict[int, list[Result]]) -> None:
    for chunk, results in buffered.items():
        upload.send(chunk, RecordResults(upload.job, chunk, results))
    upload.finish()
    buffered.clear()
