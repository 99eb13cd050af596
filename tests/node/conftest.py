"""The production scheduler in virtual time, with no faults unless a test brings them."""

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from matrix.formats.chunking import chunk_indexes
from matrix.home import keys
from matrix.model.command import Command
from matrix.model.job import CHUNK_TASKS, JobSpec, Parent
from matrix.model.node_requests import GetStatus
from matrix.model.policies import Policy
from matrix.model.records import ChunkState, Eligibility, Job
from matrix.model.requests import CATALOGUE, AddPolicy, Get, GetResults
from matrix.model.resources import CORES, GPUS, Amount, Demand
from matrix.model.settings import ClusterSettings, NodeSettings, Pilot, Walltime
from matrix.simulation.fabric.checker import ProcessChecker
from matrix.simulation.fabric.client import SimulatedClient
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.launcher import Behaviour
from matrix.simulation.fabric.world import Costs, World
from zht.view import MEMBERS_PER_RELAY


def node(cores, **more):
    gpu_ids = tuple(map(str, range(more.get(GPUS, 0))))
    return NodeSettings(
        capacity=Amount({CORES: cores, **more}), cpu_ids=tuple(range(cores)), gpu_ids=gpu_ids
    )


class Simulated:
    """Each node is a number of cores, or a dictionary that also has other resources."""

    def __init__(self, *nodes, seed=1, members_per_relay=MEMBERS_PER_RELAY, **settings):
        self.world = World(seed, Costs())
        self.behaviours = {}
        self.checker = ProcessChecker(
            self.world, lambda process: self.behaviours[process.job](process)
        )
        nodes = [node(**n) if isinstance(n, dict) else node(n) for n in nodes]
        self.fabric = SimulatedCluster(
            self.world,
            self.checker,
            nodes,
            ClusterSettings(**settings),
            members_per_relay=members_per_relay,
            check_invariants=len(nodes) < 20,
        )
        self.client = SimulatedClient(self.fabric, "user")
        self.world.run(3)

    def do(self, script, within_s=1000):
        answers = []

        def keep():
            answers.append((yield from script))

        self.client.run(keep())
        self.world.run_until("the script ends", lambda: answers, within_s)
        return answers[0]

    def add_pilot(self, name, *cores, left_s=None, **fields):
        """Returns its hosts, once they have joined."""
        walltime = left_s and Walltime(self.world.now + left_s, left_s)
        pilot = Pilot(name=name, allocation=name, walltime=walltime, **fields)
        hosts = [self.fabric.join(replace(node(each), pilot=pilot)) for each in cores]
        self.world.run_until(f"{name} has joined", lambda: self.fabric.is_calm, 10)
        return hosts

    def add_policy(self, time_s, **declared):
        """No agent asks for its allocations. Returns once every node has been told of it."""
        policy = Policy(
            name=f"p{time_s}",
            token="t",
            system="slurm",
            time_s=time_s,
            max_nodes=1,
            declared=Amount(declared),
        )
        self.do(self.client.ask(CATALOGUE, AddPolicy(policy)))
        self.world.run_until(
            "all know", lambda: all(host.node.peers.prospects for host in self.fabric.up), 70
        )

    def submit(
        self,
        tasks,
        seconds,
        *,
        entry="n0",
        demand=None,
        parents=None,
        start_orders=(),
        estimates=(),
        eligibility=None,
        **spec,
    ):
        """`seconds` may be a function from a process to its behaviour."""
        job = self.do(self.client.new_job())
        self.behaviours[job] = seconds if callable(seconds) else lambda _: Behaviour(seconds)
        spec = JobSpec(
            command=Command((b"task",)),
            directory=b"/",
            entry=entry,
            demand=Demand(**demand or {}),
            **spec,
        )
        chunks = list(chunk_indexes([range(1, tasks + 1)]))
        for number, chunk in enumerate(chunks):
            part = slice(number * CHUNK_TASKS, (number + 1) * CHUNK_TASKS)
            chunks[number] = replace(
                chunk,
                start_orders=list(start_orders[part]) or None,
                estimates=estimates[part] or None,
            )
        for position, each in (parents or {}).items():
            chunk, offset = divmod(position, CHUNK_TASKS)
            chunks[chunk].parents[offset] = [Parent(*divmod(at, CHUNK_TASKS)) for at in each]
        record = Job(id=job, spec=spec, chunks=len(chunks), submitted=0, has_parents=bool(parents))
        record = replace(record, eligibility=Eligibility(**eligibility or {}))
        assert self.do(self.client.submit(record, chunks))
        return job

    def finish(self, job, within_s=1000):
        return self.do(self.client.await_end(job), within_s)

    def codes(self, job):
        stored = self.do(self.client.ask(self.client.home_of(job), Get(keys.state(job, 0))))
        return list(msgpack.decode(stored, type=ChunkState).codes)

    def results(self, job):
        """Of its first chunk, by offset."""
        home, offsets = self.client.home_of(job), list(range(len(self.codes(job))))
        pages = (GetResults(job, 0, offsets[at : at + 256]) for at in offsets[::256])
        return [result for page in pages for result in self.do(self.client.ask(home, page))]

    def record(self, job):
        stored = self.do(self.client.ask(self.client.home_of(job), Get(keys.record(job))))
        return msgpack.decode(stored, type=Job)

    def queued(self, job):
        """What the nodes that hold tasks of the job say of them."""
        statuses = [self.do(self.client.ask(h.name, GetStatus(job))) for h in self.fabric.up]
        return [queued for status in statuses for queued in status.queued]

    def pilots(self, job):
        """The names of those that have started any of its tasks."""
        running = (process for process in self.checker.running if process.job == job)
        hosts = (self.fabric.hosts[one.node] for one in (*self.processes(job), *running))
        return {host.node.peers.pilot.name for host in hosts}

    def starts(self, job):
        """The tasks' indexes, in the order in which they started."""
        return [p.attempt.index for p in sorted(self.processes(job), key=lambda p: p.started)]

    def processes(self, job):
        return [process for process, _ in self.checker.history[job]]

    def span(self, job):
        history = self.checker.history[job]
        return min(process.started for process, _ in history), max(ended for _, ended in history)

    def makespan(self, job):
        first, last = self.span(job)
        return last - first

    def count(self, counter):
        return sum(getattr(host.node.counters, counter) for host in self.fabric.hosts.values())


@pytest.fixture
def simulated():
    return Simulated
