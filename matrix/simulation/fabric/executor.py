"""An Executor's side of an open job: its production Collector, and checks on what that delivers."""

from collections.abc import Callable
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
        self, cluster: SimulatedCluster, client: SimulatedClient, checker: ProcessChecker, job: int
    ) -> None:
        self._cluster = cluster
        self._client = client
        self._checker = checker
        self.job = job
        self._epoch = cluster.epoch
        # With no long polls, or one, a job of a few chunks goes the way of a job of hundreds.
        long_polls = cluster.world.random.choice((0, 1, 64))
        self._collector = Collector(self, self._on_results, self._on_peek, long_polls)
        self._chunks: list[_Futures] = []

    @property
    def _is_connected(self) -> bool:
        return self._cluster.epoch == self._epoch

    def expect(self, number: int, chunk: Chunk) -> None:
        """Call it as the chunk is appended."""
        self._chunks.append(futures := _Futures(number, chunk))
        self._collector.expect(number, futures)

    def await_futures(self) -> Script[None]:
        while self._is_connected and any(len(one.codes) < len(one) for one in self._chunks):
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
            if self._is_connected:
                then(answer)

        if self._is_connected:
            self._client.run(script())

    def on_broken(self, reason: str) -> None:
        raise Violation(f"an executor broke: {reason}")

    def _on_peek(self, futures: _Futures, batch: bytes) -> None:
        [result] = msgpack.decode(batch, type=list[Result])
        self._check_success(futures, result)

    def _on_results(self, futures: _Futures, new: r.NewResults) -> None:
        for result in (one for b in new.batches for one in msgpack.decode(b, type=list[Result])):
            task = (self.job, futures.indexes[result.offset])
            if result.offset in futures.codes:
                raise Violation(f"the future of task {task} got a second result")
            futures.codes[result.offset] = result.code
            if self._check_success(futures, result):
                self._checker.on_recorded(task)
                self._fetch_as_a_worker(futures.number, result)
        for offset, code in enumerate(new.codes or b""):
            if code in (StateCode.SUCCEEDED, StateCode.FAILED) and offset not in futures.codes:
                raise Violation(
                    f"the result of task {self.job, futures.indexes[offset]} was missed"
                )
            if code not in UNFINISHED:
                futures.codes.setdefault(offset, code)

    def _check_success(self, futures: _Futures, result: Result) -> bool:
        task = (self.job, futures.indexes[result.offset])
        if result.code == StateCode.SUCCEEDED and task not in self._checker.succeeded:
            raise Violation(f"the future of task {task} got a success that it never had")
        return result.code == StateCode.SUCCEEDED

    def _fetch_as_a_worker(self, chunk: int, result: Result) -> None:
        """A dependant must get the very result that the future got."""

        def compare(found: list[Result | None]) -> None:
            if found != [result]:
                raise Violation(f"a worker of job {self.job} fetched {found}, not {result}")

        self.ask(chunk, r.GetResults(self.job, chunk, [result.offset]), compare)
