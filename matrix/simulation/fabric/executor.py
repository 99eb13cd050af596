"""An Executor's side of an open job: its production Collector, and checks on what that delivers."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import TypeVar

from msgspec import msgpack

from matrix.futures.results.collector import Collector
from matrix.model import requests as r
from matrix.model.job import Chunk
from matrix.model.records import Result
from matrix.model.states import UNFINISHED, StateCode
from matrix.simulation.fabric.checker import ProcessChecker
from matrix.simulation.fabric.client import Script, SimulatedClient
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.world import Violation

A = TypeVar("A")
TICK_S = 0.25


def draw_long_polls(random: Random) -> int:
    """With no long polls, or one, a job of a few chunks goes the way of a job of hundreds."""
    return random.choice((0, 1, 64))


class _Futures:
    """Those of one chunk."""

    def __init__(self, number: int, chunk: Chunk) -> None:
        self.number = number
        self.indexes = chunk.all_indexes()
        self.codes: dict[int, int] = {}
        """By offset: how each task that has been delivered ended."""

    def __len__(self) -> int:
        return len(self.indexes)


class SimulatedExecutor:
    """Like a real one, it ends with the epoch in which its job was opened."""

    def __init__(
        self,
        cluster: SimulatedCluster,
        client: SimulatedClient,
        checker: ProcessChecker,
        job: int,
        long_polls: int,
    ) -> None:
        self._cluster = cluster
        self._client = client
        self._checker = checker
        self.job = job
        self._epoch = cluster.epoch
        self._collector = Collector(self, self._on_results, self._on_peek, long_polls)
        self._chunks: list[_Futures] = []

    @property
    def is_connected(self) -> bool:
        return self._cluster.epoch == self._epoch

    def expect(self, number: int, chunk: Chunk) -> None:
        """Call it as the chunk is appended."""
        self._chunks.append(futures := _Futures(number, chunk))
        self._collector.expect(number, futures)

    def await_futures(self) -> Script[None]:
        while self.is_connected and any(len(one.codes) < len(one) for one in self._chunks):
            self._collector.follow()
            yield TICK_S

    def check_against(self, codes: list[int]) -> None:
        """`codes` are the job's final ones, in index order."""
        for futures in self._chunks:
            for offset, code in futures.codes.items():
                if code != codes[(index := futures.indexes[offset]) - 1]:
                    raise Violation(f"the future of task {self.job, index} got the wrong end")

    def ask(self, chunk: int, request: r.Request[A], then: Callable[[A], None]) -> None:
        def script() -> Script[None]:
            answer = yield from self._client.insist(self._client.home_of(self.job, chunk), request)
            if self.is_connected:
                then(answer)

        if self.is_connected:
            self._client.run(script())

    def on_broken(self, reason: str) -> None:
        raise Violation(f"an executor broke: {reason}")

    def on_peek(self, chunk: int, result: Result) -> None:
        """This and the next two are for subclasses."""

    def on_batch(self, chunk: int, results: list[Result]) -> None:
        """A dependant must get the very result that the future got."""

        def compare(result: Result, found: list[Result | None]) -> None:
            if found != [result]:
                raise Violation(f"a worker of job {self.job} fetched {found}, not {result}")

        for result in results:
            if result.code == StateCode.SUCCEEDED:
                request = r.GetResults(self.job, chunk, [result.offset])
                self.ask(chunk, request, partial(compare, result))

    def on_ended(self, chunk: int, offset: int, code: int) -> None:
        """Once for each task, with or without a result."""

    def _on_peek(self, futures: _Futures, batch: bytes) -> None:
        [result] = msgpack.decode(batch, type=list[Result])
        self._check_success(futures, result)
        self.on_peek(futures.number, result)

    def _on_results(self, futures: _Futures, new: r.NewResults) -> None:
        for batch in new.batches:
            results = msgpack.decode(batch, type=list[Result])
            self.on_batch(futures.number, results)
            for result in results:
                task = (self.job, futures.indexes[result.offset])
                if result.offset in futures.codes:
                    raise Violation(f"the future of task {task} got a second result")
                if self._check_success(futures, result):
                    self._checker.on_recorded(task)
                self._end(futures, result.offset, result.code)
        for offset, code in enumerate(new.codes or b""):
            if code not in UNFINISHED and offset not in futures.codes:
                if code in (StateCode.SUCCEEDED, StateCode.FAILED):
                    task = (self.job, futures.indexes[offset])
                    raise Violation(f"the result of task {task} was missed")
                self._end(futures, offset, code)

    def _end(self, futures: _Futures, offset: int, code: int) -> None:
        futures.codes[offset] = code
        self.on_ended(futures.number, offset, code)

    def _check_success(self, futures: _Futures, result: Result) -> bool:
        task = (self.job, futures.indexes[result.offset])
        if result.code == StateCode.SUCCEEDED and task not in self._checker.succeeded:
            raise Violation(f"the future of task {task} got a success that it never had")
        return result.code == StateCode.SUCCEEDED
