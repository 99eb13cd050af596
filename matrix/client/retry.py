"""Queues again the tasks that did not succeed: all or some, and perhaps with other limits."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from matrix.client.access import refuse_other_release
from matrix.client.overrides import refuse_misfit
from matrix.client.query.follow import await_end, follow
from matrix.client.query.reader import STATES, JobReader, current_offsets
from matrix.client.query.selection import Selection
from matrix.client.session import Session
from matrix.client.submit.after import later_jobs
from matrix.client.value_files import JobFiles
from matrix.model.errors import InputError
from matrix.model.job import CHUNK_TASKS, Limits
from matrix.model.overrides import NO_LIMITS, bitmaps_of
from matrix.model.records import Eligibility
from matrix.model.requests import Retry, Widen
from matrix.model.states import State, StateCode


class RetryPlan(NamedTuple):
    request: Retry
    chosen: Counter[State]
    """The states of the tasks that were asked for."""
    descendants: int = 0
    """How many others go with them, as they were skipped for one of those."""

    @property
    def tasks(self) -> int:
        return self.chosen["failed"] + self.chosen["cancelled"] + self.chosen["skipped"]


def plan_retry(
    session: Session, reader: JobReader, selection: Selection | None, limits: Limits
) -> RetryPlan:
    """Without a selection, it is of every task that has not succeeded."""
    summary = reader.summary()
    if selection is None and limits == NO_LIMITS:
        ended: dict[State, int] = {
            "failed": summary.failed,
            "cancelled": summary.cancelled,
            "skipped": summary.skipped,
        }
        return RetryPlan(Retry(reader.id), Counter(ended))
    refuse_other_release(session, "it can only retry a whole job as it is")
    chosen, spec_ids, positions = Counter[State](), set[int](), set[int]()
    for chunk in selection or _with_unsuccessful(reader):
        state = reader.state(chunk)
        for offset in selection[chunk] if selection else current_offsets(state):
            chosen[name := STATES[state.codes[offset]]] += 1
            if name in ("failed", "cancelled") and limits != NO_LIMITS:
                spec_ids.add(state.spec_id_at(offset))
            if selection and name in ("failed", "cancelled", "skipped"):
                positions.add(chunk * CHUNK_TASKS + offset)
    variants = map(reader.job.overrides.variant, spec_ids)
    specs = (one.limits.applied_to(reader.spec(one.base)) for one in variants)
    refuse_misfit(session, reader, specs, limits)
    if selection is None:
        return RetryPlan(Retry(reader.id, limits=limits, spec_ids=sorted(spec_ids)), chosen)
    skipped = _skipped_descendants(reader, positions)
    failures_left = max(0, summary.failed - chosen["failed"])
    scope = bitmaps_of(positions | skipped), failures_left
    return RetryPlan(Retry(reader.id, *scope, limits, sorted(spec_ids)), chosen, len(skipped))


def _with_unsuccessful(reader: JobReader) -> list[int]:
    return [one.chunk for one in reader.all_counts() if one.failed or one.cancelled or one.skipped]


def _skipped_descendants(reader: JobReader, positions: set[int]) -> set[int]:
    children = defaultdict(list)
    for chunk in _with_unsuccessful(reader) if reader.job.has_parents else ():
        state = reader.state(chunk)
        for offset, parents in reader.parents(chunk).items():
            is_skipped = state.codes[offset] == StateCode.SKIPPED and offset not in state.outdated
            for parent in parents if is_skipped else ():
                if parent.job is None:
                    position = parent.chunk * CHUNK_TASKS + parent.offset
                    children[position].append(chunk * CHUNK_TASKS + offset)
    found, unvisited = set(), list(positions)
    while unvisited:
        found.update(below := children.pop(unvisited.pop(), []))
        unvisited += below
    return found - positions


def retry(session: Session, reader: JobReader, request: Retry) -> None:
    """Returns when the tasks are processing or waiting again."""
    if (lost := _forgotten_parent(reader)) is not None:
        raise InputError(
            f"job {reader.id} comes after job {lost}, which has been forgotten. "
            "Submit it again with --resume."
        )
    if session.eligibility.is_queued and not reader.job.eligibility.is_queued:
        session.call(session.home_of(reader.id), Widen(reader.id, Eligibility(is_queued=True)))
    if reader.job.run is not None:
        JobFiles(session, reader.id).hand_out()
    _await_retries(session, reader)
    session.call(session.home_of(reader.id), request)
    _await_retries(session, reader)


def _await_retries(session: Session, reader: JobReader) -> None:
    for progress in follow(session, reader, "nothing"):
        if not progress.summary.behind:
            return


def retry_skipped(session: Session, job: int, *, whole: bool) -> Iterator[tuple[JobReader, int]]:
    """After a job's retry, retry the jobs that were skipped for it, however indirectly.

    Unless `whole`, their own failures are left alone. Yields each job, and how many of its tasks
    are retried. A job comes only after older jobs, so by the time that it is retried they are
    unfinished again, and it is not skipped a second time.
    """
    retried = {job}
    for reader in later_jobs(session, job):
        record, spec = reader.job, reader.job.spec
        is_gated = record.after_state == "failed" and not retried.isdisjoint(spec.after)
        if not is_gated and retried.isdisjoint(spec.after_each):
            continue
        is_given_up = record.superseded or record.cancels.job >= record.generation
        if is_given_up or record.open_in_epoch is not None or _forgotten_parent(reader) is not None:
            continue
        # The summary may not count the latest skips yet.
        before = await_end(session, reader) if is_gated else reader.recount()
        if before.skipped:
            only = None if whole else bitmaps_of(_skipped(reader))
            retry(session, reader, Retry(reader.id, only, 0 if whole else before.failed))
            retried.add(reader.id)
            yield reader, before.done - before.succeeded if whole else before.skipped


def _skipped(reader: JobReader) -> Iterator[int]:
    for chunk in _with_unsuccessful(reader):
        codes = enumerate(reader.state(chunk).codes, chunk * CHUNK_TASKS)
        yield from (position for position, code in codes if code == StateCode.SKIPPED)


def _forgotten_parent(reader: JobReader) -> int | None:
    """An earlier job that this one needs but that is forgotten, so a retry would skip tasks."""
    spec = reader.job.spec
    needed = (*spec.after_each, *(spec.after if reader.job.after_state != "open" else ()))
    return next((job for job in needed if reader.related(job) is None), None)
