"""Follows a job until it is finished."""

import math
import time
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from matrix.client.query.reader import JobReader, TaskRecord
from matrix.client.session import Session
from matrix.cluster.diagnosis import Stopped
from matrix.model.errors import ClusterError, InputError, OutOfTime
from matrix.model.records import Result, Summary
from matrix.model.states import UNFINISHED, StateCode

if TYPE_CHECKING:
    from matrix.client.query.selection import Selection
    from matrix.client.queue.watch import QueueWatch

_LONG_POLL_S, _SHORT_POLL_S = 1.5, 0.05
"""A home may hold a poll for the first, so near a deadline we ask at the second."""

Interest = Literal["nothing", "failures", "output", "as-they-end", "in-order"]
"""Which tasks to report. `output`: those that printed anything. The last two: every task."""


class Progress(NamedTuple):
    summary: Summary
    tasks: Iterator[TaskRecord]
    """The tasks that have ended since the last `Progress`. Read them before asking for the next."""


def follow(
    session: "Session | QueueWatch",
    reader: JobReader,
    interest: Interest,
    every_s: float | None = None,
    until: float = math.inf,
    check: Callable[[Summary], None] = lambda summary: None,
) -> Iterator[Progress]:
    """Yields at each change, and about once a second, while a cluster is up; or `every_s`.

    All that it reports is recorded on every copy. It ends early at the monotonic time `until`.
    While the job is unfinished, `check` may raise OutOfTime. All that has ended is yielded first.
    """
    ordered, unordered = _InOrder(reader), AsTheyEnd(reader, interest)
    version = -1
    while True:
        stop: ClusterError | None = None
        left_s = until - time.monotonic()
        if left_s < _LONG_POLL_S:
            every_s = every_s or _SHORT_POLL_S
        try:
            summary = _next_summary(session, reader, version if every_s is None else -1)
            if not summary.is_finished:
                check(summary)
        except (Stopped, OutOfTime) as error:
            # `recount` raises too, unless the reader reopens its table. Recorded output must be
            # shown now, as a resumed job does not print it.
            summary, stop = reader.recount(), error
        is_over = bool(stop) and isinstance(session, Session)
        if interest == "nothing" or (summary.version == version and not stop):
            yield Progress(summary, iter(()))
        elif interest == "in-order":
            yield Progress(
                summary, ordered.advance(is_last=summary.is_finished or is_over, skips=is_over)
            )
        else:
            yield Progress(summary, unordered.advance(has_stopped=bool(stop)))
        if summary.is_finished or left_s <= 0:
            return
        if stop:
            if isinstance(session, Session):
                raise stop
            session.await_cluster(until)
        elif every_s is not None:
            time.sleep(every_s)
        version = -1 if stop else summary.version


def await_end(session: Session, reader: JobReader) -> Summary:
    for progress in follow(session, reader, "nothing"):
        summary = progress.summary
    return summary


def await_tasks(session: "Session | QueueWatch", reader: JobReader, tasks: "Selection") -> None:
    left = list(tasks.items())
    for _ in follow(session, reader, "nothing"):
        while left:
            chunk, offsets = left[-1]
            codes = reader.state(chunk).codes
            if any(codes[offset] in UNFINISHED for offset in offsets):
                break
            left.pop()
        if not left:
            return


def is_paused(session: Session, reader: JobReader) -> bool:
    """Whether the cluster has only temporary pilots, none of which may run the job."""
    pilots, eligibility = session.pilots, reader.job.eligibility
    return not any(eligibility.admits(one.pilot, reader.id, pilots) for one in pilots.values())


def refuse_paused(session: Session, reader: JobReader) -> None:
    if is_paused(session, reader):
        raise ClusterError(
            f"job {reader.id} is paused on the temporary cluster that is up. When that has "
            "stopped, `matrix up` starts one that runs it."
        )


def _next_summary(session: "Session | QueueWatch", reader: JobReader, version: int) -> Summary:
    summary = session.poll_summary(reader.id, version)
    if summary is None:
        raise InputError(f"job {reader.id} has been forgotten")
    return summary


class AsTheyEnd:
    def __init__(
        self, reader: JobReader, interest: Interest, chunks: Collection[int] | None = None
    ) -> None:
        """It reads only these `chunks`, if they are given."""
        self._reader = reader
        self._chunks = chunks
        self._interest = interest
        self._stamp = 0
        self._batches_read: dict[int, int] = {}

    def skip_to_now(self) -> None:
        for counts in self._reader.changed_counts():
            self._stamp, self._batches_read[counts.chunk] = counts.stamp, counts.batches

    def advance(self, *, has_stopped: bool) -> Iterator[TaskRecord]:
        """`has_stopped`: the cluster stopped, so the job's home may lack the last chunk counts."""
        reader, wanted = self._reader, self._chunks
        counted = (reader.state(chunk).chunk_counts(chunk) for chunk in wanted or reader.chunks())
        for counts in counted if has_stopped else reader.changed_counts(self._stamp):
            self._stamp, chunk = counts.stamp, counts.chunk
            read = self._batches_read.get(chunk, 0)
            if self._interest == "failures" and not counts.failed:
                self._batches_read[chunk] = max(read, counts.batches)
            elif counts.batches > read and (wanted is None or chunk in wanted):
                for batch in self._reader.batches(chunk, read):
                    read = self._batches_read[chunk] = read + 1
                    for result in filter(self._is_wanted, batch):
                        yield self._reader.task_of(chunk, result)

    def _is_wanted(self, result: Result) -> bool:
        if self._interest == "failures":
            return result.code != StateCode.SUCCEEDED
        return self._interest != "output" or result.has_output


class _InOrder:
    """Keeps in memory only the results of the next task's chunk; the table keeps the rest."""

    def __init__(self, reader: JobReader) -> None:
        self._reader = reader
        self._chunks_done = self._offset = self._batches_read = 0
        self._last: dict[int, Result] = {}

    def advance(self, *, is_last: bool, skips: bool) -> Iterator[TaskRecord]:
        """With `skips`, it passes over the unfinished tasks, and does not wait for them."""
        for chunk in self._reader.chunks()[self._chunks_done :]:
            if chunk != self._chunks_done and not is_last:
                return  # A chunk before it may yet arrive.
            # Read the state first: each result that it counts is then among the batches.
            state = self._reader.state(chunk)
            for batch in self._reader.batches(chunk, self._batches_read):
                self._batches_read += 1
                self._last.update((result.offset, result) for result in batch)
            for offset in range(self._offset, len(state.codes)):
                if state.codes[offset] in UNFINISHED:
                    if skips:
                        continue
                    return
                self._offset = offset + 1
                if not state.is_withdrawn(offset):
                    yield self._reader.task(chunk, offset, state, self._last.pop(offset, None))
            self._chunks_done += 1
            self._offset = self._batches_read = 0
            self._last.clear()
