"""One graph on a simulated cluster, for benchmarks and tests, which bring any faults themselves."""

from matrix.model.settings import ClusterSettings, NodeSettings
from matrix.simulation.fabric.checker import ProcessChecker
from matrix.simulation.fabric.client import Script, SimulatedClient
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.fault_free import MEASURED
from matrix.simulation.fabric.values.executor import GraphExecutor
from matrix.simulation.fabric.values.graphs import CallGraph
from matrix.simulation.fabric.values.ledger import ValueLedger
from matrix.simulation.fabric.values.workers import SimulatedWorkers
from matrix.simulation.fabric.world import World
from zht.membership.placement import PARTITIONS

SUBMIT_S = 0.00005
"""What the client spends on each call."""


class GraphRun:
    """It begins to submit at once. The seed also picks the job's id, and so its chunks' homes."""

    def __init__(
        self,
        graph: CallGraph,
        nodes: list[NodeSettings],
        *,
        seed: int = 0,
        is_shared: bool = True,
        hides_files: bool = False,
        partitions: int = PARTITIONS,
    ) -> None:
        world = self.world = World(seed, MEASURED)
        self.checker = ProcessChecker(world, lambda process: workers.behave(process))
        settings = ClusterSettings(is_shared=is_shared)
        self.fabric = SimulatedCluster(world, self.checker, nodes, settings, partitions=partitions)
        workers = SimulatedWorkers(self.fabric, hides_files=hides_files)
        self.ledger = workers.ledgers[seed + 1] = ValueLedger(seed + 1, graph)
        self.client = SimulatedClient(self.fabric, "user")
        self.executor = GraphExecutor(self.fabric, self.client, self.checker, self.ledger, 64)
        self.client.run(self.executor.open())
        world.run(3)  # The nodes have then told each other that they are idle.
        self._began = world.now
        self.client.run(self._submit(graph))

    @property
    def is_whole(self) -> bool:
        """Any one node may now die with its disk."""
        return self.fabric.is_calm and not self.fabric.values.disks.at_risk()

    def _submit(self, graph: CallGraph) -> Script[None]:
        for number, chunk in enumerate(graph.chunks):
            yield SUBMIT_S * len(chunk)
            self.executor.append(number)
        yield from self.executor.await_futures()

    def finish(self, within_s: float = 600.0) -> float:
        """The time until every future has its result. Raises Violation if a value is wrong."""
        ledger = self.ledger
        self.world.run_until(
            "every future has ended", lambda: len(ledger.codes) == len(ledger.graph.calls), within_s
        )
        ledger.check_values()
        return self.executor.ended_at - self._began
