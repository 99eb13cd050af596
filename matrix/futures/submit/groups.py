"""`map`: items travel in groups, sized by how long the last ones took."""

import heapq
import math
import pickle
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from matrix.futures.errors import TaskError
from matrix.futures.future import TaskFuture
from matrix.futures.job import OpenJob
from matrix.futures.submit.serialize import Function
from matrix.futures.submit.tasks import submit_call
from matrix.futures.wire import GROUP, Group

GROUP_S = 0.05
"""What a group is meant to take. A worker hands back what is left after twice this."""
LEAST_S = 0.002
"""Towards the end groups shrink, so that workers finish together, but not below this."""
GROUP_BYTES = 4 << 20
MAX_ITEMS = 16_384
GROWTH = 16
GROUPS_PER_SLOT = 4
MAX_WINDOW = 8192
PROMPT_S = 0.5
"""Groups of a given `chunksize` may be very short, so more fly while they return within this."""


@dataclass(frozen=True)
class Plan:
    spec_id: int
    function: Function
    columns: Sequence[Sequence[object]]
    """One for each iterable, of equal length."""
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


class _Done(NamedTuple):
    """Neighbouring items. Reading ends at the first failure, so nothing after it is kept."""

    results: list[object]
    error: BaseException | None


class _Flight(NamedTuple):
    start: int
    stop: int
    sent_bytes: int
    sent_at: float


class Mapping:
    """Driven by the courier, so it goes on whether or not anybody reads the results."""

    def __init__(self, job: OpenJob, plan: Plan) -> None:
        self._job = job
        self._plan = plan
        self._are_calls = plan.chunksize == 1
        """An item that travels alone is a plain call, which costs both ends half as much."""
        flags = plan.function.flags + (b"" if self._are_calls else GROUP)
        self._function = plan.function._replace(flags=flags)
        self._total = len(plan.columns[0])
        self._window = GROUPS_PER_SLOT * plan.slots
        self._unsent = [(0, self._total)] if self._total else []
        """A heap of ranges: the earliest go first, as the reader waits for them."""
        self._size, self._least = plan.chunksize or 1, 1
        self._in_flight: dict[Future[Any], _Flight] = {}
        self._landed: deque[Future[Any]] = deque()
        self._done: dict[int, _Done] = {}
        self._changed = threading.Condition()
        self._whole: Future[None] = Future()
        """Keeps the executor open between groups, and ends early if that is cancelled or broken."""
        self._is_abandoned = False
        job.admit(self._whole)
        self._whole.add_done_callback(self._notify)
        job.callbacks.post(self._send)

    def results(self, deadline: float | None) -> Iterator[Any]:
        try:
            position = 0
            while position < self._total:
                results, error = self._take(position, deadline)
                position += len(results)
                yield from results
                if error is not None:
                    raise error
        finally:
            self._job.callbacks.post(self._abandon)

    def _abandon(self) -> None:
        """As with the standard pools, a reader that gives up cancels what has not started."""
        self._is_abandoned = True
        for future in list(self._in_flight):
            future.cancel()

    def _take(self, position: int, deadline: float | None) -> _Done:
        def is_decided() -> bool:
            return position in self._done or (self._whole.done() and not self._in_flight)

        with self._changed:
            timeout = None if deadline is None else deadline - time.monotonic()
            if not self._changed.wait_for(is_decided, timeout):
                raise TimeoutError
            if position not in self._done:
                self._whole.result()
                raise CancelledError
            return self._done.pop(position)

    def _notify(self, _: object = None) -> None:
        with self._changed:
            self._changed.notify_all()

    def _send(self) -> None:
        if self._is_abandoned or self._whole.done():
            self._unsent.clear()
        while self._unsent and len(self._in_flight) < self._window:
            start, stop = heapq.heappop(self._unsent)
            share = max(self._least, math.ceil((self._total - start) / self._window))
            end = min(stop, start + (self._plan.chunksize or min(self._size, share)))
            if end < stop:
                heapq.heappush(self._unsent, (end, stop))
            self._submit(start, end)
        if not self._in_flight:
            self._job.callbacks.succeed(self._whole, None)
        self._notify()

    def _submit(self, start: int, stop: int) -> None:
        job, plan = self._job, self._plan
        future: TaskFuture[Any] = TaskFuture(job, self._function.name)
        args: tuple[object, ...]
        if self._are_calls:
            args = tuple([column[start] for column in plan.columns])
        else:
            limit_s = math.inf if plan.chunksize else 2 * GROUP_S
            args = [column[start:stop] for column in plan.columns], limit_s
        sent = 0
        try:
            job.admit(future, is_sequel=True)
        except BrokenExecutor as error:
            future.set_exception(error)
        else:
            try:
                sent = submit_call(job, future, plan.spec_id, self._function, args, {}, plan.after)
            except Exception as error:
                job.callbacks.fail(future, error)
        self._in_flight[future] = _Flight(start, stop, sent, time.monotonic())
        future.add_done_callback(self._on_done)

    def _on_done(self, future: Future[Any]) -> None:
        self._landed.append(future)
        self._job.callbacks.post(self._collect)

    def _collect(self) -> None:
        """All that have landed are replaced at once, so that their sequels share a chunk."""
        if not self._landed:
            return
        while self._landed:
            future = self._landed.popleft()
            self._on_landed(future, self._in_flight[future])
            del self._in_flight[future]  # Only now, or the reader would take it for cancelled.
        self._send()

    def _on_landed(self, future: Future[Any], flight: _Flight) -> None:
        start, stop, sent_bytes, sent_at = flight
        if self._plan.chunksize:
            step = 1 if time.monotonic() - sent_at < PROMPT_S else -1
            usual = GROUPS_PER_SLOT * self._plan.slots
            self._window = max(usual, min(self._window + step, MAX_WINDOW))
        error = CancelledError() if future.cancelled() else future.exception()
        if error is None and self._are_calls:
            self._done[start] = _Done([future.result()], None)
        elif error is None:
            group = future.result()
            self._done[start] = _unpack(group)
            self._resize(group, sent_bytes / (stop - start))
            self._split(start + group.done, stop)
        elif stop - start > 1 and not isinstance(
            error, TaskError | CancelledError | BrokenExecutor
        ):
            self._split(start, stop)  # No item ran, and one of them is to blame.
        else:
            self._done[start] = _Done([], error)
            self._is_abandoned |= future.cancelled()

    def _resize(self, group: Group, sent_each: float) -> None:
        each_s = max(group.seconds / group.done, 1e-8)
        each_bytes = sent_each + len(group.results) / group.done
        most = min(GROUP_S / each_s, GROUP_BYTES / each_bytes, MAX_ITEMS)
        self._size = max(1, int(min(most, max(self._size, GROWTH * group.done))))
        self._least = max(1, int(LEAST_S / each_s))

    def _split(self, start: int, stop: int) -> None:
        """Finest at the start, as slow items tend to stand side by side."""
        first = start
        while first < stop:
            end = min(stop, first + max(1, (first - start) // 2))
            heapq.heappush(self._unsent, (first, end))
            first = end


def _unpack(group: Group) -> _Done:
    try:
        results = pickle.loads(group.results)
    except Exception as error:
        return _Done([], error)
    if not group.failures:
        return _Done(results, None)
    first = min(group.failures)
    return _Done(results[:first], group.failures[first].exception())
