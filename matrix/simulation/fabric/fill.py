"""A user who fills windows, and then releases the jobs that are left over."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from matrix.formats.chunking import chunk_indexes
from matrix.home import keys
from matrix.model import requests as r
from matrix.model.command import Command
from matrix.model.estimate import Estimate
from matrix.model.job import JobSpec
from matrix.model.overrides import Change
from matrix.model.records import ChunkState, Job
from matrix.model.resources import Demand
from matrix.model.states import StateCode
from matrix.simulation.fabric.checker import TaskId
from matrix.simulation.fabric.client import Script, SimulatedClient
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.launcher import Behaviour, Process
from matrix.simulation.fabric.world import Violation

SERIAL = 0.1
POLL_S = 0.5


class _Work(NamedTuple):
    seconds: list[float]
    """Of each task on one core, as predicted."""
    slower: float
    """How much longer they really take."""


class FillUser:
    def __init__(self, cluster: SimulatedCluster, client: SimulatedClient, random: Random) -> None:
        self._cluster, self._world = cluster, cluster.world
        self._client = client
        self._started_late: list[TaskId] = []
        self._random = random
        self.jobs: dict[int, _Work] = {}

    def use(self, is_done: Callable[[], bool]) -> Script[None]:
        client, random = self._client, self._random
        while not is_done():
            number = yield from client.new_job()
            seconds = [random.lognormvariate(0, 0.8) for _ in range(random.randint(3, 20))]
            self.jobs[number] = _Work(seconds, random.choice((1, 1, 0.5, 2)))
            spec = JobSpec(
                command=Command((b"task",)),
                directory=b"/",
                demand=Demand(max_cpus=random.choice((None, 3))),
                fill_until=self._world.now + random.uniform(1, 6),
            )
            self._world.note(f"job {number} fills the time until {spec.fill_until}")
            [chunk] = chunk_indexes([range(1, len(seconds) + 1)])
            estimates = [Estimate(1, s, 1.1 * s, serial=SERIAL, is_measured=True) for s in seconds]
            job = Job(id=number, spec=spec, chunks=1, submitted=0)
            if (yield from client.submit(job, [replace(chunk, estimates=estimates)])):
                yield from self._see_through(number)

    def behave(self, process: Process) -> Behaviour:
        work, share = self.jobs[process.job], SERIAL + (1 - SERIAL) / process.slot.cores
        seconds = work.slower * work.seconds[process.attempt.index - 1] * share
        fill = self._cluster.hosts[process.node].node.queues.filled.get(process.job)
        if fill and work.slower == 1 and seconds > fill.left_s:
            self._started_late.append((process.job, process.attempt.index))
        return Behaviour(seconds)

    def check_none_started_late(self) -> None:
        """By its node's own clock. That holds where no fault can delay a launcher."""
        if self._started_late:
            raise Violation(f"task {self._started_late[0]} started without the time that it needs")

    def _see_through(self, job: int) -> Script[None]:
        """The job must end or be held, and once it is released, all of it must be done."""
        client, home = self._client, self._client.home_of(job)
        while True:
            summary = yield from client.insist(home, r.PollSummary(job, -1))
            if summary and summary.is_finished:
                break
            stored = yield from client.insist(home, r.Get(keys.record(job)))
            if stored is None:
                raise Violation(f"job {job} was acknowledged, and then lost")
            if msgpack.decode(stored, type=Job).overrides.is_left_over:
                yield self._random.uniform(0, 1)
                yield from client.insist(home, r.Override(job, Change(is_held=False)))
            yield POLL_S
        stored = yield from client.insist(client.home_of(job, 0), r.Get(keys.state(job, 0)))
        codes = set(msgpack.decode(stored or b"", type=ChunkState).codes)
        if not codes <= {StateCode.SUCCEEDED, StateCode.NODE_LOST}:
            raise Violation(f"the tasks of job {job}, which has filled a window, end as {codes}")
