"""One job on a simulated cluster without faults: what `matrix simulate` and the benchmarks run."""

from collections.abc import Callable, Iterable, Sequence

from matrix.model.job import Chunk, JobSpec
from matrix.model.records import Job
from matrix.model.resources import CORES, GPUS, Amount, Demand
from matrix.model.settings import ClusterSettings, NodeSettings
from matrix.simulation.fabric.client import SimulatedClient
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.launcher import Behaviour, Process
from matrix.simulation.fabric.start import StartCosts
from matrix.simulation.fabric.world import Costs, World
from zht.membership.placement import PARTITIONS

MEASURED = Costs(
    message_s=0.00045,
    sync_s=0.00023,
    turn_s=0.0001,
    spawn_s=0.0013,
    frame_cpu_s=0.000175,
    task_cpu_s=0.000046,
    envelope_cpu_s=0.0000008,
    connect_cpu_s=0.0006,
    member_cpu_s=0.0000022,
    placement_cpu_s=0.000088,
)
MEASURED_START = StartCosts(daemon_s=0.15, host_s=0.0028, store_s=0.0018, member_s=0.0000034)
"""Both by `python -m bench costs start_costs`, on the machine of docs/performance.md."""


def lease_for(job_s: float, demands: Iterable[Demand] = (), capacity: Amount = Amount()) -> float:  # noqa: B008
    """At their usual pace, pings would be most of a long job's events.

    They change no schedule, unless a full node has cores to spare. Nothing then tells its thief
    that the queue has run dry, and it finds work by the probes that it makes at the pings' pace.
    """
    needs = ((one, one.need_alone(capacity)) for one in demands)
    has_spare_cores = any(
        one.is_memory_auto or (need and capacity // need * need[CORES] < capacity[CORES])
        for one, need in needs
    )
    return max(ClusterSettings().lease_s, job_s / (10 if has_spare_cores else 2))


class FaultFreeRun:
    """`seconds` gives each task's run time, by index. `on_ended` hears of each success."""

    def __init__(
        self,
        nodes: int,
        cores: int | Amount,
        seconds: Callable[[int], float],
        on_ended: Callable[[Process, float], None] = lambda process, ended: None,
        *,
        costs: Costs = MEASURED,
        lease_s: float = ClusterSettings().lease_s,
        copies: int = 2,
        start: StartCosts | None = None,
    ) -> None:
        """`cores` is each node's cores, or all that it has."""
        self._seconds = seconds
        self._on_ended = on_ended
        self.succeeded = self.total = 0
        self.world = World(0, costs)
        capacity = Amount({CORES: cores}) if isinstance(cores, int) else cores
        node = NodeSettings(capacity=capacity, gpu_ids=tuple(map(str, range(capacity[GPUS]))))
        settings = ClusterSettings(lease_s=lease_s)
        self.fabric = SimulatedCluster(
            self.world,
            self,
            [node] * nodes,
            settings,
            partitions=PARTITIONS,
            copies=copies,
            start=start,
        )
        self._client = SimulatedClient(self.fabric, "user")

    def on_start(self, process: Process) -> Behaviour:
        return Behaviour(self._seconds(process.attempt.index))

    def on_end(self, process: Process, *, succeeded: bool) -> None:
        rank_map = process.attempt.rank_map
        if succeeded and (rank_map is None or rank_map.here == 0):
            self.succeeded += 1
            self._on_ended(process, self.world.now)

    def submit(self, specs: Sequence[JobSpec], chunks: list[Chunk]) -> None:
        """Returns as the job is about to be committed, which is when its time begins."""
        client = self._client
        self.total = sum(map(len, chunks))
        has_parents = any(chunk.parents for chunk in chunks)
        job = Job(id=1, spec=specs[0], chunks=len(chunks), submitted=0, has_parents=has_parents)
        client.run(client.upload(job, chunks, dict(enumerate(specs[1:], 1))))
        self.world.run_while(lambda: client.scripts)
        self.began = self.world.now
        client.run(client.commit(job, chunks))

    def run_until(self, successes: int) -> None:
        self.world.run_while(lambda: self.succeeded < successes)

    def finish(self, on_progress: Callable[[], None] = lambda: None) -> float:
        """The time from the commit until the job's home has every result."""
        client = self._client
        # The client asks only at the end: it would repeat its question every second of the job.
        while self.succeeded < self.total:
            self.run_until(min(self.total, self.succeeded + 256))
            on_progress()
        client.run(client.await_end(1))
        self.world.run_while(lambda: client.scripts)
        return self.world.now - self.began
