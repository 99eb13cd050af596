"""Gathers tasks into chunks, and appends those to the job."""

import contextlib
import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

from matrix.futures.future import Location, TaskFuture
from matrix.futures.link import SessionLink
from matrix.futures.results.collector import Collector
from matrix.futures.results.delivery import Futures
from matrix.futures.submit.dropped import dropped_calls
from matrix.futures.submit.estimates import Estimates
from matrix.futures.submit.numbering import Numbering
from matrix.model.estimate import Estimate
from matrix.model.job import CHUNK_BYTES, CHUNK_TASKS, Chunk, Limits, Parent
from matrix.model.requests import Append, Cancel

WINDOW = 8
"""Appends in flight."""
MAX_FULL = 16
"""With this many full chunks unsent, `submit` blocks."""
_PER_CANCEL = 100_000
_UNKNOWN = Estimate(1)


class _Linger(NamedTuple):
    """A chunk waits for more tasks until none has come for `quiet_s`, or it is `most_s` old."""

    quiet_s: float
    most_s: float


_FOR_GRAPH = _Linger(0.002, 0.1)
"""Only an edge within a chunk is pipelined, and each of the others costs a commit."""
_FOR_LOOP = _Linger(0.0002, 0.01)
"""Independent calls, which may be a graph's leaves, wait only while their loop is running."""


@dataclass(slots=True)
class _UnsentChunk:
    number: int
    is_first: bool
    """The outbox was idle when it was opened, so its first task may be a lone one."""
    opened_at: float
    spec_ids: list[int] = field(default_factory=list)
    limits: dict[int, Limits] = field(default_factory=dict)
    futures: list[TaskFuture[Any]] = field(default_factory=list)
    rows: list[list[bytes]] = field(default_factory=list)
    parents: dict[int, list[Parent]] = field(default_factory=dict)
    estimates: dict[int, Estimate] = field(default_factory=dict)
    pipelined: dict[int, list[int]] = field(default_factory=dict)
    size: int = 0
    is_graph: bool = False
    """One of its tasks has an unfinished parent."""
    identities: list[bytes] = field(default_factory=list)
    """Of all its tasks, or of none."""

    def must_follow(self, chunks: Container[int]) -> bool:
        """If its client died, a task would wait for ever for a parent that was never stored."""
        parents = itertools.chain.from_iterable(self.parents.values()) if self.identities else ()
        return any(parent.chunk in chunks for parent in parents)

    def link(self, offset: int, *, may_pipeline: bool) -> None:
        """Note whether the task waits, and which parents are calls of this chunk, with its spec."""
        future, ids = self.futures[offset], self.spec_ids
        self.is_graph = self.is_graph or not all(one.done() for one in future.parents)
        if may_pipeline and future.shell is None:
            here = (one.offset for one in self.parents[offset] if one.chunk == self.number)
            if alike := [at for at in here if ids[at] == ids[offset]]:
                self.pipelined[offset] = alike

    def chunk(self, first: int, dropped: frozenset[int]) -> Chunk:
        count = len(self.rows)
        estimates = (
            [self.estimates.get(at, _UNKNOWN) for at in range(count)] if self.estimates else None
        )
        indexes = [(first, first + count, 1)]
        ids = self.spec_ids
        return Chunk(
            indexes,
            self.rows,
            ids[0],
            parents=self.parents,
            estimates=estimates,
            spec_ids=ids if ids.count(ids[0]) < count else None,
            limits=self.limits,
            pipelined=self.pipelined,
            dropped=dropped,
            fused=self._fused(dropped) if dropped else {},
            identities=b"".join(self.identities) or None,
        )

    def _fused(self, dropped: frozenset[int]) -> dict[int, int]:
        dependants = Counter(itertools.chain.from_iterable(self.pipelined.values()))
        return {
            parent: child
            for child, parents in self.pipelined.items()
            if child in dropped and len(parents) == len(self.parents[child])
            for parent in parents
            if parent in dropped and dependants[parent] == 1
        }


class Outbox:
    """A chunk is sent when it is full, or when the outbox is idle, so it grows with load.

    One that a loop is still adding to lingers a moment, so that a graph's edges stay within it.
    """

    def __init__(
        self,
        link: SessionLink,
        collector: Collector[Futures],
        is_wanted: Callable[[Any], bool],
        estimates: Estimates,
        numbering: Numbering,
        run: int | None,
        *,
        may_mix: bool,
    ) -> None:
        """Format 1 may not mix: each spec has chunks of its own, and nothing is pipelined."""
        self._link = link
        self._may_mix = may_mix
        self._collector = collector
        self._is_wanted = is_wanted
        self._estimates = estimates
        self.lock = threading.Lock()
        """A future gets its location under this lock, and only if it is still wanted."""
        self._changed = threading.Condition(self.lock)
        self._numbering = numbering
        self._run = run
        self._open: dict[int, _UnsentChunk] = {}
        self._full: deque[_UnsentChunk] = deque()
        self._in_flight: dict[int, list[TaskFuture[Any]]] = {}
        """By chunk number."""
        self._is_woken = False
        self._added_at = 0.0
        self._holds = 0
        self._is_lingering = False
        """A timer will call `_send`."""
        self._lingering = link.timer(self._on_lingered)
        self._is_abandoned = False

    def add(
        self,
        future: TaskFuture[Any],
        spec_id: int,
        row: list[bytes],
        parents: list[Parent],
        limits: Limits | None = None,
        identity: bytes = b"",
    ) -> None:
        """Each of `parents` is named once."""
        size = sum(map(len, row))
        if parents:
            size += 8 * len(parents)
            # A function's first call waits for its history, which must not cut a graph in two.
            with self.held():
                estimate = self._estimates.of(spec_id, row)
                self._added_at = time.monotonic()
        else:
            estimate = self._estimates.of(spec_id, row)
        try:
            with self.lock:
                while len(self._full) >= MAX_FULL and not self._is_abandoned:
                    self._changed.wait()
                unsent = self._open.get(key := 0 if self._may_mix else spec_id) or self._number(key)
                if self._is_abandoned or not self._is_wanted(future):
                    return
                self._added_at, offset = time.monotonic(), len(unsent.rows)
                # Ctrl-C can land after any call, and must leave no chunk with half of a task.
                # So there is no call until the chunk is whole again, not even of `append`.
                self._open[key] = unsent
                future.location = unsent.number, offset
                unsent.futures += (future,)
                unsent.rows += (row,)
                unsent.spec_ids += (spec_id,)
                unsent.size += size
                if identity:
                    unsent.identities += (identity,)
                if limits:
                    unsent.limits[offset] = limits
                if estimate:
                    unsent.estimates[offset] = estimate
                if parents:
                    unsent.parents[offset] = parents
                if offset + 1 == CHUNK_TASKS or unsent.size >= CHUNK_BYTES:
                    del self._open[key]
                    self._full += (unsent,)
                if parents:
                    unsent.link(offset, may_pipeline=self._may_mix)
                is_held_up = self._in_flight and not (unsent.is_first and offset == 0)
                if self._is_woken or ((is_held_up or self._is_lingering) and not self._full):
                    return
                self._is_woken = True
            self._link.post(self._send)
        except BaseException:
            self._link.post(self._send)  # It may have come between `_is_woken` and the post.
            raise

    def _number(self, key: int) -> _UnsentChunk:
        """A new chunk, unless another thread opens one while this waits for a number."""
        while (number := self._numbering.take()) is None:
            self.lock.release()  # The answer comes on the connection's thread, which takes it.
            try:
                self._numbering.refill()
            finally:
                self.lock.acquire()
            if key in self._open:
                return self._open[key]
        return _UnsentChunk(number, self._is_idle() and not self._full, time.monotonic())

    def _is_idle(self) -> bool:
        """Nothing is in flight, except lone tasks whose results have overtaken their commits."""
        in_flight = self._in_flight.values()
        return not any(len(futures) > 1 or self._is_wanted(futures[0]) for futures in in_flight)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """More of a graph is about to come, so a chunk that is not full waits, though not long."""
        with self.lock:
            self._holds += 1
        try:
            yield
        finally:
            with self.lock:
                self._holds -= 1

    def cancel(self, locations: list[Location]) -> None:
        """Have the job cancel these tasks, whether they are unsent, waiting or running."""
        positions = sorted(chunk * CHUNK_TASKS + offset for chunk, offset in locations)
        size = _PER_CANCEL if self._may_mix else 1
        for start in range(0, len(positions), size):
            first, *more = positions[start : start + size]
            request = Cancel(self._link.job, first, more=more)
            self._link.post(partial(self._link.ask, 0, request, lambda _: None))

    def drain(self) -> None:
        """Wait until every task that was added is in the table."""
        with self.lock:
            while (self._open or self._full or self._in_flight) and not self._is_abandoned:
                self._changed.wait()

    def abandon(self) -> None:
        with self.lock:
            self._is_abandoned = True
            self._open.clear()
            self._full.clear()
            self._changed.notify_all()

    def _send(self) -> None:
        with self.lock:
            self._is_woken = False
            if self._open and self._is_idle():
                if not self._should_linger():
                    self._full.extend(self._open.values())
                    self._open.clear()
                elif not self._is_lingering:
                    self._is_lingering = True
                    self._lingering.set(_FOR_LOOP.quiet_s)
            ready, full, in_flight = [], self._full, self._in_flight
            while full and len(in_flight) < WINDOW and not full[0].must_follow(in_flight):
                ready.append(full.popleft())
                in_flight[ready[-1].number] = ready[-1].futures
            self._changed.notify_all()
        for unsent in ready:
            number = unsent.number
            first = self._numbering.first_index(number, len(unsent.rows))
            append = Append(
                self._link.job, number, unsent.chunk(first, self._drop(unsent)), self._run
            )
            self._link.ask(number, append, partial(self._on_appended, number))
            self._collector.expect(number, cast(Futures, unsent.futures))

    def _should_linger(self) -> bool:
        if not self._may_mix:
            return False
        [unsent], now = self._open.values(), time.monotonic()
        if self._holds:
            return now - unsent.opened_at < _FOR_GRAPH.most_s
        is_lone = len(unsent.rows) == 1
        if unsent.is_graph and not (unsent.is_first and is_lone):
            quiet_s, most_s = _FOR_GRAPH
        elif not (unsent.is_first or is_lone):
            quiet_s, most_s = _FOR_LOOP
        else:
            return False
        return now - self._added_at < quiet_s and now - unsent.opened_at < most_s

    def _on_lingered(self) -> None:
        with self.lock:
            self._is_lingering = False
        self._send()

    def _drop(self, unsent: _UnsentChunk) -> frozenset[int]:
        if not unsent.pipelined or unsent.identities:
            return frozenset()
        dropped = dropped_calls(unsent.futures, unsent.pipelined, self._is_wanted)
        for offset in dropped:
            unsent.futures[offset].is_intermediate = True
        return dropped

    def _on_appended(self, number: int, _: None) -> None:
        with self.lock:
            del self._in_flight[number]
        self._send()
