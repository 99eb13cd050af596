"""Gathers tasks into chunks, and appends those to the job."""

import itertools
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from matrix.futures.future import TaskFuture
from matrix.futures.link import SessionLink
from matrix.futures.results.collector import Collector
from matrix.futures.results.delivery import Futures
from matrix.futures.submit.estimates import Estimates
from matrix.model.job import CHUNK_BYTES, CHUNK_TASKS, Chunk, Estimate, Limits, Parent
from matrix.model.requests import Append

WINDOW = 8
"""Appends in flight."""
MAX_FULL = 16
"""With this many full chunks unsent, `submit` blocks."""
_UNKNOWN = Estimate(1)


@dataclass(slots=True)
class _UnsentChunk:
    number: int
    spec_ids: list[int] = field(default_factory=list)
    limits: dict[int, Limits] = field(default_factory=dict)
    futures: Futures = field(default_factory=list)
    rows: list[list[bytes]] = field(default_factory=list)
    parents: dict[int, list[Parent]] = field(default_factory=dict)
    estimates: dict[int, Estimate] = field(default_factory=dict)
    size: int = 0

    def chunk(self, first: int) -> Chunk:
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
        )


class Outbox:
    """A chunk is sent when it is full, or when nothing is in flight, so it grows with load."""

    def __init__(
        self,
        link: SessionLink,
        collector: Collector[Futures],
        is_wanted: Callable[[Any], bool],
        estimates: Estimates,
        *,
        may_mix: bool,
    ) -> None:
        """Unless it `may_mix` them, as format 1 may not, each spec has chunks of its own."""
        self._link = link
        self._may_mix = may_mix
        self._collector = collector
        self._is_wanted = is_wanted
        self._estimates = estimates
        self.lock = threading.Lock()
        """A future gets its location under this lock, and only if it is still wanted."""
        self._changed = threading.Condition(self.lock)
        self._numbers = itertools.count()
        self._open: dict[int, _UnsentChunk] = {}
        self._full: deque[_UnsentChunk] = deque()
        self._in_flight = 0
        self._is_woken = False
        self._is_abandoned = False
        self.total = 0

    def add(
        self,
        future: TaskFuture[Any],
        spec_id: int,
        row: list[bytes],
        parents: list[Parent],
        limits: Limits | None = None,
    ) -> None:
        estimate = self._estimates.of(spec_id, row)
        with self.lock:
            while len(self._full) >= MAX_FULL and not self._is_abandoned:
                self._changed.wait()
            if self._is_abandoned or not self._is_wanted(future):
                return
            if (unsent := self._open.get(key := 0 if self._may_mix else spec_id)) is None:
                unsent = self._open[key] = _UnsentChunk(next(self._numbers))
            offset = len(unsent.rows)
            future.location = unsent.number, offset
            unsent.futures.append(future)
            unsent.rows.append(row)
            unsent.size += sum(map(len, row))
            unsent.spec_ids.append(spec_id)
            if limits:
                unsent.limits[offset] = limits
            if estimate:
                unsent.estimates[offset] = estimate
            if parents:
                unsent.parents[offset] = parents
                unsent.size += 8 * len(parents)
            if offset + 1 == CHUNK_TASKS or unsent.size >= CHUNK_BYTES:
                self._full.append(self._open.pop(key))
            if self._is_woken or (self._in_flight and not self._full):
                return
            self._is_woken = True
        self._link.post(self._send)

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
            if not self._in_flight:
                self._full.extend(self._open.values())
                self._open.clear()
            count = min(len(self._full), WINDOW - self._in_flight)
            ready = [self._full.popleft() for _ in range(count)]
            self._in_flight += count
            self._changed.notify_all()
        for unsent in ready:
            first, self.total = self.total + 1, self.total + len(unsent.rows)
            append = Append(self._link.job, unsent.number, unsent.chunk(first))
            self._link.ask(unsent.number, append, self._on_appended)
            self._collector.expect(unsent.number, unsent.futures)

    def _on_appended(self, _: None) -> None:
        with self.lock:
            self._in_flight -= 1
        self._send()
