"""`map`: each task has a slice of the items, sized by how long the last slices took."""

import heapq
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from matrix.futures.errors import TaskError
from matrix.futures.future import TaskFuture
from matrix.futures.job import OpenJob
from matrix.futures.results.downloads import LazyResult
from matrix.futures.submit.abandoned import stop_now, stop_when_in_the_way
from matrix.futures.submit.serialize import PackedFunction
from matrix.futures.submit.tasks import submit_call
from matrix.futures.waiting import waiting
from matrix.futures.wire import SLICE, SliceResult

SLICE_S = 0.05
"""What a slice is meant to take. A worker hands back what is left after twice this."""
LEAST_S = 0.002
"""Towards the end slices shrink, so that workers finish together, but not below this."""
SLICE_BYTES = 4 << 20
MAX_ITEMS = 16_384
GROWTH = 16
"""The most by which a slice may be larger than one that has ended."""
SLICES_PER_SLOT = 4
MAX_WINDOW = 8192
PROMPT_S = 0.5
"""Slices of a given `chunksize` may be very short, so more are sent while they end this soon."""


@dataclass(frozen=True)
class MapPlan:
    spec_id: int
    function: PackedFunction
    columns: Sequence[Sequence[object]]
    """The items of each iterable. All columns have the same length."""
    after: Sequence[Future[Any]]
    slots: int
    chunksize: int | None


def columns_of(iterables: Sequence[Iterable[object]]) -> list[Sequence[object]]:
    """Tuples, since the garbage collector would walk a list of all the items at each full pass."""
    if len(iterables) == 1:
        [items] = iterables
        return [items if isinstance(items, range) else tuple(items)]
    rows = list(zip(*iterables, strict=False))
    return [tuple([row[at] for row in rows]) for at in range(len(iterables))] or [()]


class _SliceOutcome(NamedTuple):
    """A slice's results. Reading ends at the first failure, so nothing after it is kept."""

    results: list[object]
    error: BaseException | None


class _SentSlice(NamedTuple):
    start: int
    stop: int
    sent_bytes: int
    sent_at: float


class MapCall:
    """One call of `map`. The callback thread drives it, whether or not anybody reads results."""

    def __init__(self, job: OpenJob, plan: MapPlan) -> None:
        self._job = job
        self._plan = plan
        self._are_calls = plan.chunksize == 1
        """An item that travels alone is a plain call, which costs half as much at both ends."""
        flags = plan.function.flags + (b"" if self._are_calls else SLICE)
        self._function = plan.function._replace(flags=flags)
        self._total = len(plan.columns[0])
        self._window = SLICES_PER_SLOT * plan.slots
        self._unsent = [(0, self._total)] if self._total else []
        """A heap of ranges: the earliest go first, as the reader waits for them."""
        self._size, self._least = plan.chunksize or 1, 1
        self._in_flight: dict[Future[Any], _SentSlice] = {}
        self._ended: deque[Future[Any]] = deque()
        self._done: dict[int, _SliceOutcome | Callable[[], _SliceOutcome]] = {}
        """By first item. What is large is downloaded only when the reader comes to it."""
        self._changed = threading.Condition()
        self._whole: Future[None] = Future()
        """Keeps the executor open between slices. A cancel or a lost cluster ends it early."""
        self._is_abandoned = False
        job.admit(self._whole)
        # Not a method: that cycle would keep unread results stored until a garbage collection.
        self._whole.add_done_callback(partial(_notify, self._changed))
        job.callbacks.post(self._send)

    def results(self, deadline: float | None) -> Iterator[Any]:
        is_interrupted = False
        try:
            position = 0
            while position < self._total:
                results, error = self._take(position, deadline)
                position += len(results)
                results.reverse()
                while results:  # A result is freed as soon as the reader lets go of it.
                    yield results.pop()
                if error is not None:
                    raise error
        except KeyboardInterrupt:
            is_interrupted = True
            raise
        finally:
            self._job.callbacks.post(partial(self._abandon, is_interrupted=is_interrupted))

    def _abandon(self, *, is_interrupted: bool) -> None:
        """As with the standard pool, Ctrl-C ends running calls, and nothing else does at once."""
        self._is_abandoned = True
        self._done.clear()
        if is_interrupted:
            stop_now(self._job.kill, self._in_flight, "an interrupted map")
        elif running := [one for one in self._in_flight if not (one.cancel() or one.done())]:
            stop_when_in_the_way(self._job, running)

    def _take(self, position: int, deadline: float | None) -> _SliceOutcome:
        def is_decided() -> bool:
            return position in self._done or (self._whole.done() and not self._in_flight)

        timeout = None if deadline is None else deadline - time.monotonic()
        if not is_decided():
            with waiting(timeout), self._changed:
                if not self._changed.wait_for(is_decided, timeout):
                    raise TimeoutError
        with self._changed:
            if position not in self._done:
                self._whole.result()
                raise CancelledError
            outcome = self._done.pop(position)
        return outcome if isinstance(outcome, _SliceOutcome) else outcome()

    def _send(self) -> None:
        if self._is_abandoned or self._whole.done():
            self._unsent.clear()
        while self._unsent and len(self._in_flight) < self._window:
            start, stop = heapq.heappop(self._unsent)
            fair_size = max(self._least, math.ceil((self._total - start) / self._window))
            end = min(stop, start + (self._plan.chunksize or min(self._size, fair_size)))
            if end < stop:
                heapq.heappush(self._unsent, (end, stop))
            self._submit(start, end)
        if not self._in_flight:
            self._job.callbacks.succeed(self._whole, None)
        _notify(self._changed)

    def _submit(self, start: int, stop: int) -> None:
        job, plan = self._job, self._plan
        future: TaskFuture[Any] = TaskFuture(job, self._function.name)
        args: tuple[object, ...]
        if self._are_calls:
            args = tuple([column[start] for column in plan.columns])
        else:
            limit_s = math.inf if plan.chunksize else 2 * SLICE_S
            args = [column[start:stop] for column in plan.columns], limit_s
        sent = 0
        try:
            job.admit(future, is_follow_up=True)
        except BrokenExecutor as error:
            future.set_exception(error)
        else:
            try:
                sent = submit_call(job, future, plan.spec_id, self._function, args, {}, plan.after)
            except Exception as error:
                job.callbacks.fail(future, error)
        self._in_flight[future] = _SentSlice(start, stop, sent, time.monotonic())
        future.add_done_callback(self._on_done)

    def _on_done(self, future: Future[Any]) -> None:
        self._ended.append(future)
        self._job.callbacks.post(self._collect)

    def _collect(self) -> None:
        """Handle all the slices that have ended together, so that the next ones share a chunk."""
        if not self._ended:
            return
        while self._ended:
            future = self._ended.popleft()
            self._on_ended(future, self._in_flight[future])
            del self._in_flight[future]  # Only now, or the reader would take it for cancelled.
        self._send()

    def _on_ended(self, future: Future[Any], sent: _SentSlice) -> None:
        start, stop, sent_bytes, sent_at = sent
        if self._plan.chunksize:
            step = 1 if time.monotonic() - sent_at < PROMPT_S else -1
            usual = SLICES_PER_SLOT * self._plan.slots
            self._window = max(usual, min(self._window + step, MAX_WINDOW))
        error = CancelledError() if future.cancelled() else future.exception()
        if error is None and self._are_calls:
            assert isinstance(future, TaskFuture)
            read = partial(_read_call, future)
            self._done[start] = read() if future.is_downloaded else read
        elif error is None:
            answer, results = future.result()
            self._done[start] = partial(_read_slice, results)
            self._resize(answer, sent_bytes / (stop - start))
            self._split(start + answer.done, stop)
        elif stop - start > 1 and not isinstance(
            error, TaskError | CancelledError | BrokenExecutor
        ):
            self._split(start, stop)  # No item ran, and one of them is to blame.
        else:
            self._done[start] = _SliceOutcome([], error)
            self._is_abandoned |= future.cancelled()

    def _resize(self, answer: SliceResult, sent_each: float) -> None:
        each_s = max(answer.seconds / answer.done, 1e-8)
        each_bytes = sent_each + answer.size / answer.done
        most = min(SLICE_S / each_s, SLICE_BYTES / each_bytes, MAX_ITEMS)
        self._size = max(1, int(min(most, max(self._size, GROWTH * answer.done))))
        self._least = max(1, int(LEAST_S / each_s))

    def _split(self, start: int, stop: int) -> None:
        """Queue these items again, in slices that start small: slow items tend to be neighbours."""
        first = start
        while first < stop:
            end = min(stop, first + max(1, (first - start) // 2))
            heapq.heappush(self._unsent, (first, end))
            first = end


def _notify(changed: threading.Condition, _: object = None) -> None:
    with changed:
        changed.notify_all()


def _read_call(future: Future[Any]) -> _SliceOutcome:
    return _SliceOutcome([future.result()], None)


def _read_slice(stored: LazyResult) -> _SliceOutcome:
    pair, error = stored.outcome()
    if error is not None:
        return _SliceOutcome([], error)
    results, failure = pair
    return _SliceOutcome(results, failure and failure.exception())
