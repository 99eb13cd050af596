"""Learns which of an executor's tasks have ended.

It is a state machine with no I/O. An executor runs it on its connection's thread, and the simulator
runs it under faults.
"""

from collections import deque
from collections.abc import Callable, Sized
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

from msgspec import msgpack

from matrix.home import keys
from matrix.model.records import ChunkCounts, Summary
from matrix.model.requests import (
    NewResults,
    Page,
    PeekResult,
    PollResults,
    PollSummary,
    Request,
    Scan,
)
from matrix.model.states import UNFINISHED

MAX_ASKING = 32
_APPENDED = 1
"""A chunk's version before any of its tasks has ended, unless the job was cancelled before."""

A = TypeVar("A")
Futures = TypeVar("Futures", bound=Sized)
"""Whatever stands for one chunk's tasks."""


class JobLink(Protocol):
    job: int

    def ask(self, chunk: int, request: Request[A], then: Callable[[A], None]) -> None:
        """Send a request to that chunk's home, and resend it until it is answered."""

    def on_broken(self, reason: str, /) -> None: ...


@dataclass(slots=True)
class _Chunk:
    number: int
    on_results: Callable[[NewResults], None]
    has_long_poll: bool
    is_due: bool = False
    version: int = 0
    announced: int = 0
    """The latest version of which the job's home has counts."""
    batches: int = 0


class Collector(Generic[Futures]):
    """`on_results` gets each batch of recorded results once, in order.

    `on_peek` may get the result of a task that was submitted alone, before that is recorded.

    Up to `max_long_polls` chunks have a request waiting at their home, which is the quickest way to
    hear of them. The other chunks are asked only when the job's home has new counts for them.
    """

    def __init__(
        self,
        link: JobLink,
        on_results: Callable[[Futures, NewResults], None],
        on_peek: Callable[[Futures, bytes], None],
        max_long_polls: int,
    ) -> None:
        self._max_long_polls = max_long_polls
        self._link = link
        self._on_results = on_results
        self._on_peek = on_peek
        self._long_polls = 0
        self._others: dict[int, _Chunk] = {}
        self._due: deque[_Chunk] = deque()
        self._asking = 0
        self._stamp = 0
        """The counts up to this version of the summary are read, or were of none of `_others`."""
        self._is_following = False

    def expect(self, number: int, futures: Futures) -> None:
        has_long_poll = self._long_polls < self._max_long_polls
        chunk = _Chunk(number, partial(self._on_results, futures), has_long_poll)
        if chunk.has_long_poll:
            self._long_polls += 1
            self._poll(chunk, _APPENDED)
            if len(futures) == 1:  # Somebody is probably waiting for a task that travels alone.
                peek = PeekResult(self._link.job, number)
                self._link.ask(number, peek, partial(self._on_peeked, futures))
        else:
            self._others[number] = chunk
            self.follow()

    def adopt(
        self, number: int, version: int, batches: int, on_results: Callable[[NewResults], None]
    ) -> None:
        """Follow a chunk that another client has appended, from this version on."""
        has_long_poll = self._long_polls < self._max_long_polls
        chunk = _Chunk(number, on_results, has_long_poll, version=version, batches=batches)
        if has_long_poll:
            self._long_polls += 1
            self._poll(chunk, version)
        else:
            # Its newer counts may have gone by, so it is asked once, and answers at once.
            self._others[number] = chunk
            chunk.version, chunk.announced = version - 1, version
            self._consider(chunk)
            self._ask_due()
            self.follow()

    def follow(self) -> None:
        """Also called now and then, to notice a job that was forgotten."""
        if not self._is_following and (self._long_polls or self._others):
            self._is_following = True
            self._link.ask(0, PollSummary(self._link.job, self._stamp), self._on_summary)

    def _poll(self, chunk: _Chunk, newer_than: int) -> None:
        request = PollResults(self._link.job, chunk.number, newer_than, chunk.batches)
        self._link.ask(chunk.number, request, partial(self._on_polled, chunk))

    def _on_peeked(self, futures: Futures, batch: bytes | None) -> None:
        if batch is not None:
            self._on_peek(futures, batch)

    def _on_polled(self, chunk: _Chunk, new: NewResults) -> None:
        codes = new.codes
        chunk.batches += len(new.batches)
        if codes is not None:
            chunk.version = new.version
        if codes is not None or new.batches:
            chunk.on_results(new)
        is_finished = codes is not None and not any(code in codes for code in UNFINISHED)
        if not chunk.has_long_poll:
            self._asking -= 1
            chunk.is_due = False
            if is_finished:
                del self._others[chunk.number]
            else:
                self._consider(chunk)
            self._ask_due()
        elif is_finished:
            self._long_polls -= 1
        else:
            self._poll(chunk, chunk.version)

    def _on_summary(self, summary: Summary | None) -> None:
        if summary is None:
            self._link.on_broken(f"job {self._link.job} has been forgotten")
        elif self._others:
            self._read_counts(keys.counts_by_stamp(self._link.job, self._stamp + 1), summary)
        else:
            self._stamp, self._is_following = summary.version, False

    def _read_counts(self, start: bytes, summary: Summary) -> None:
        def on_page(page: Page) -> None:
            for _, stored in page.items:
                counts = msgpack.decode(stored, type=ChunkCounts)
                if chunk := self._others.get(counts.chunk):
                    chunk.announced = counts.version
                    self._consider(chunk)
            self._ask_due()
            if page.next is not None:
                self._read_counts(page.next, summary)
            else:
                self._stamp, self._is_following = summary.version, False
                self.follow()

        self._link.ask(0, Scan(keys.counts_by_stamp(self._link.job), start), on_page)

    def _consider(self, chunk: _Chunk) -> None:
        if chunk.announced > chunk.version and not chunk.is_due:
            chunk.is_due = True
            self._due.append(chunk)

    def _ask_due(self) -> None:
        while self._due and self._asking < MAX_ASKING:
            self._asking += 1
            chunk = self._due.popleft()
            self._poll(chunk, chunk.version)
