"""Passes clients' questions to the launchers, and keeps the answers.

A node answers a request at once, so the client asks again until the launchers have answered.
"""

from collections.abc import Mapping
from typing import Generic, TypeVar

from matrix.model.launcher_messages import ReadExcerpts, Report, Retire, Stamp
from matrix.model.live_output import ANSWER_BYTES, Excerpt
from matrix.model.node_requests import (
    EndWorkers,
    Quoted,
    ReadOutput,
    Stamped,
    StampFiles,
    Unanswered,
)
from matrix.node.local.launchers import Launchers

T = TypeVar("T")
_Key = tuple[int, int]

MOST_STAMP_BATCHES, MOST_READS, MOST_RETIREMENTS = 64, 16, 256


class Questions:
    def __init__(self, launchers: Launchers) -> None:
        self._launchers = launchers
        self._stamps = _Answers[int](launchers, MOST_STAMP_BATCHES)
        self._excerpts = _Answers[Excerpt](launchers, MOST_READS)
        self._retirements = _Answers[None](launchers, MOST_RETIREMENTS)

    def stamp_files(self, request: StampFiles) -> Stamped:
        key = request.check, request.batch
        if request.queries is not None and (count := self._launchers.count):
            self._stamps.ask(key, {request.batch % count: Stamp(*key, request.queries)})
        return self._stamps.take(key)

    def read_output(self, request: ReadOutput) -> Quoted:
        key = request.client, request.number
        if (query := request.query) is not None:
            if not (launchers := self._launchers.running(query.tasks)):
                return []
            order = ReadExcerpts(*key, query, ANSWER_BYTES // len(launchers))
            self._excerpts.ask(key, dict.fromkeys(launchers, order))
        return self._excerpts.take(key)

    def end_workers(self, request: EndWorkers) -> list[None] | Unanswered:
        if not (count := self._launchers.count):
            return []
        key = request.job, 0
        self._retirements.ask(key, dict.fromkeys(range(count), Retire(request.job)))
        return self._retirements.take(key)

    def on_report(self, report: Report) -> None:
        for job in report.retired:
            self._retirements.add((job, 0), [])
        for check, batch, stamps in report.stamped:
            self._stamps.add((check, batch), stamps)
        for client, number, excerpts in report.excerpts:
            self._excerpts.add((client, number), excerpts)

    def forget_all(self) -> None:
        """A launcher has died, perhaps with some of the questions."""
        self._stamps.forget_pending()
        self._excerpts.forget_pending()
        self._retirements.forget_pending()


class _Answers(Generic[T]):
    """Holds up to `most` open questions, and as many answers. A client repeats what is dropped."""

    def __init__(self, launchers: Launchers, most: int) -> None:
        self._launchers = launchers
        self._most = most
        self._pending: dict[_Key, tuple[int, list[T]]] = {}
        """How many launchers have yet to answer, and what the others have said."""
        self._whole: dict[_Key, list[T]] = {}
        """Oldest first."""

    def ask(self, key: _Key, orders: Mapping[int, Stamp | ReadExcerpts | Retire]) -> None:
        if not (key in self._pending or key in self._whole or len(self._pending) >= self._most):
            self._pending[key] = len(orders), []
            for launcher, order in orders.items():
                self._launchers.ask(launcher, order)

    def take(self, key: _Key) -> list[T] | Unanswered:
        return self._whole.pop(key, "busy" if key in self._pending else "unknown")

    def add(self, key: _Key, items: list[T]) -> None:
        if key not in self._pending:
            return
        awaited, others = self._pending.pop(key)
        if awaited > 1:
            self._pending[key] = awaited - 1, others + items
            return
        self._whole[key] = others + items
        if len(self._whole) > self._most:
            del self._whole[next(iter(self._whole))]

    def forget_pending(self) -> None:
        self._pending.clear()
