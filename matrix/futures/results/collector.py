"""Learns which of an executor's tasks have ended. It runs on the connection's thread."""

from collections import deque
from dataclasses import dataclass
from functools import partial

from msgspec import msgpack

from matrix.futures.link import Link
from matrix.futures.results.callback_thread import CallbackThread
from matrix.futures.results.delivery import Delivery, Futures
from matrix.home import keys
from matrix.model.records import ChunkCounts, Summary
from matrix.model.requests import NewResults, Page, PeekResult, PollResults, PollSummary, Scan
from matrix.model.states import StateCode

MAX_PARKED = 64
"""Chunks that have a request waiting at their home, which is the quickest way to hear of them.
The job's news say when to ask about the others."""
MAX_ASKING = 32
_APPENDED = 1
"""A chunk's version before any of its tasks has ended, unless the job was cancelled before."""


@dataclass(slots=True)
class _Chunk:
    number: int
    futures: Futures
    is_parked: bool
    is_due: bool = False
    version: int = 0
    announced: int = 0
    """The version that the news have told of."""
    batches: int = 0


class Collector:
    def __init__(self, link: Link, callbacks: CallbackThread, delivery: Delivery) -> None:
        self._link = link
        self._callbacks = callbacks
        self._delivery = delivery
        self._parked = 0
        self._others: dict[int, _Chunk] = {}
        self._due: deque[_Chunk] = deque()
        self._asking = 0
        self._stamp = 0
        """The news up to this one have been read, or were about none of `_others`."""
        self._is_following = False

    def expect(self, number: int, futures: Futures) -> None:
        chunk = _Chunk(number, futures, is_parked=self._parked < MAX_PARKED)
        if chunk.is_parked:
            self._parked += 1
            self._collect(chunk, _APPENDED)
            if len(futures) == 1:  # Somebody is probably waiting for a task that travels alone.
                peek = PeekResult(self._link.job, number)
                self._link.ask(number, peek, partial(self._on_peek, futures))
        else:
            self._others[number] = chunk
            self.follow()

    def follow(self) -> None:
        """Also called now and then, to notice a job that was forgotten."""
        if not self._is_following and (self._parked or self._others):
            self._is_following = True
            self._link.ask(0, PollSummary(self._link.job, self._stamp), self._on_summary)

    def _collect(self, chunk: _Chunk, newer_than: int) -> None:
        request = PollResults(self._link.job, chunk.number, newer_than, chunk.batches)
        self._link.ask(chunk.number, request, partial(self._on_collected, chunk))

    def _on_peek(self, futures: Futures, batch: bytes | None) -> None:
        if batch is not None:
            self._callbacks.post(partial(self._delivery.preview, futures, batch))

    def _on_collected(self, chunk: _Chunk, news: NewResults) -> None:
        codes = news.codes
        chunk.batches += len(news.batches)
        if codes is not None:
            chunk.version = news.version
        if codes is not None or news.batches:
            self._callbacks.post(partial(self._delivery.deliver, chunk.futures, news))
        is_finished = (
            codes is not None and StateCode.PENDING not in codes and StateCode.WAITING not in codes
        )
        if not chunk.is_parked:
            self._asking -= 1
            chunk.is_due = False
            if is_finished:
                del self._others[chunk.number]
            else:
                self._consider(chunk)
            self._ask_due()
        elif is_finished:
            self._parked -= 1
        else:
            self._collect(chunk, chunk.version)

    def _on_summary(self, summary: Summary | None) -> None:
        if summary is None:
            self._link.on_broken(f"job {self._link.job} has been forgotten")
        elif self._others:
            self._read_news(keys.news(self._link.job, self._stamp + 1), summary)
        else:
            self._stamp, self._is_following = summary.version, False

    def _read_news(self, start: bytes, summary: Summary) -> None:
        def on_page(page: Page) -> None:
            for _, stored in page.items:
                chunk_counts = msgpack.decode(stored, type=ChunkCounts)
                if chunk := self._others.get(chunk_counts.chunk):
                    chunk.announced = chunk_counts.version
                    self._consider(chunk)
            self._ask_due()
            if page.next is not None:
                self._read_news(page.next, summary)
            else:
                self._stamp, self._is_following = summary.version, False
                self.follow()

        self._link.ask(0, Scan(keys.news(self._link.job), start), on_page)

    def _consider(self, chunk: _Chunk) -> None:
        if chunk.announced > chunk.version and not chunk.is_due:
            chunk.is_due = True
            self._due.append(chunk)

    def _ask_due(self) -> None:
        while self._due and self._asking < MAX_ASKING:
            self._asking += 1
            chunk = self._due.popleft()
            self._collect(chunk, chunk.version)
