"""A random user of executors: submits graphs, cancels some calls, and checks every value."""

from collections.abc import Callable

from msgspec.structs import replace

from matrix.model.job import CHUNK_TASKS
from matrix.model.requests import Cancel
from matrix.model.states import StateCode
from matrix.simulation.fabric.checker import ProcessChecker
from matrix.simulation.fabric.client import Script, SimulatedClient
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.executor import draw_long_polls
from matrix.simulation.fabric.values.executor import FUNCTION, GraphExecutor
from matrix.simulation.fabric.values.graphs import draw_graph
from matrix.simulation.fabric.values.ledger import ValueLedger
from matrix.simulation.fabric.values.workers import SimulatedWorkers
from matrix.simulation.fabric.world import Violation


class GraphUser:
    def __init__(
        self,
        cluster: SimulatedCluster,
        client: SimulatedClient,
        checker: ProcessChecker,
        is_done: Callable[[], bool],
    ) -> None:
        self._cluster = cluster
        self._world, self._random = cluster.world, cluster.world.random
        self._client = client
        self._checker = checker
        self._is_done = is_done
        self.workers = SimulatedWorkers(cluster)
        self._finished: list[tuple[ValueLedger, int]] = []
        """Each with its `retries`."""

    def use(self) -> Script[None]:
        while not self._is_done():
            job = yield from self._client.new_job()
            yield from self._run(ValueLedger(job, draw_graph(self._random)))
            yield self._random.uniform(0, 1)

    def check_nothing_ran_twice(self) -> None:
        for ledger, retries in self._finished:
            ledger.check_starts(retries)

    def _run(self, ledger: ValueLedger) -> Script[None]:
        random, graph = self._random, ledger.graph
        spec = replace(
            FUNCTION,
            retries=random.choice((0, 0, 1)),
            priority=random.choice((0, 1, 2, 2)),
            max_running=random.choice((None, None, None, 2)),
        )
        self._world.note(f"job {ledger.job}: retries={spec.retries}, {graph.numbers} {graph.calls}")
        self.workers.ledgers[ledger.job] = ledger
        executor = GraphExecutor(
            self._cluster, self._client, self._checker, ledger, draw_long_polls(random)
        )
        if not (yield from executor.open(spec, replace(spec, timeout_s=3600.0))):
            return
        for number in range(len(graph.chunks)):
            executor.append(number)
            yield random.choice((0.0, 0.0, 0.01, 0.5))
        is_controlled = yield from self._cancel_some(executor)
        yield from executor.await_futures()
        if executor.is_connected:
            ledger.check_values()
            self._finished.append((ledger, spec.retries))
            if StateCode.CANCELLED in ledger.codes.values() and not is_controlled:
                raise Violation(f"a call of job {ledger.job} is cancelled, and nobody cancelled it")
        self._client.run(self._close_later(executor))

    def _close_later(self, executor: GraphExecutor) -> Script[None]:
        """The kept values must outlast any fault."""
        until = self._world.now + self._random.choice((0.0, 4.0, 40.0))
        while self._world.now < until and not self._is_done():
            yield 1.0
        yield from executor.close()

    def _cancel_some(self, executor: GraphExecutor) -> Script[bool]:
        random, client, graph = self._random, self._client, executor.ledger.graph
        calls, numbers = graph.calls, range(len(graph.calls))
        cancels = random.choice((0, 0, 0, 1, 3))
        for _ in range(cancels):
            yield random.uniform(0, 2) * random.choice(calls).seconds
            if random.random() < 0.6:
                number = random.choice([n for n in numbers if not graph.is_dropped(n)])
                self._world.note(f"the future of call {executor.job, number + 1} is cancelled")
                yield from executor.withdraw(number)
            else:
                places = random.sample(graph.places, 2)
                first, other = (chunk * CHUNK_TASKS + offset for chunk, offset in places)
                some = Cancel(executor.job, first, more=[other])
                queued = Cancel(executor.job, only_queued=True)
                request = random.choice((Cancel(executor.job), queued, queued, some))
                self._world.note(repr(request))
                yield from client.insist(client.home_of(executor.job), request)
                break
        return cancels > 0
