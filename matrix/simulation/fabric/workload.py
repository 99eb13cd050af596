"""Random users: they submit, cancel and retry jobs, and check what they are told."""

from collections import Counter
from random import Random
from typing import NamedTuple

from msgspec import msgpack

from matrix.home import keys
from matrix.model import requests as r
from matrix.model.compression import inflated
from matrix.model.job import CHUNK_TASKS
from matrix.model.records import ChunkState, Result, Summary
from matrix.model.states import UNFINISHED, StateCode
from matrix.simulation.fabric.checker import ProcessChecker
from matrix.simulation.fabric.client import Script, SimulatedClient
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.durable import DurableUser
from matrix.simulation.fabric.executor import SimulatedExecutor, draw_long_polls
from matrix.simulation.fabric.fill import FillUser
from matrix.simulation.fabric.gpus import RandomGpus
from matrix.simulation.fabric.jobs import RandomJob, draw_job
from matrix.simulation.fabric.launcher import Behaviour, Process
from matrix.simulation.fabric.memory import RandomMemory, check_reruns
from matrix.simulation.fabric.nested import NestedUser
from matrix.simulation.fabric.steering import Steering
from matrix.simulation.fabric.table_user import TableUser
from matrix.simulation.fabric.values.users import GraphUser
from matrix.simulation.fabric.world import Violation, World
from zht.errors import Refused


class OtherUsers(NamedTuple):
    """Beside those of every seed. Some have a random stream of their own."""

    steers: bool
    has_graphs: bool
    nests: bool
    reruns: Random | None
    fills: Random | None


class Workload:
    def __init__(
        self, world: World, gpus: RandomGpus, memory: RandomMemory, users: OtherUsers
    ) -> None:
        self._gpus = gpus
        self._memory = memory
        self._users = users
        self._fill_user: FillUser | None = None
        self._durable_user: DurableUser | None = None
        self._world = world
        self._random = world.random
        self.checker = ProcessChecker(world, self._behave)
        self._jobs: dict[int, RandomJob] = {}
        self._executors: dict[int, SimulatedExecutor] = {}
        self._is_winding_down = False

    def start(self, cluster: SimulatedCluster, cores: int) -> None:
        """`cores` is what every node has at least."""
        self._cluster = cluster
        self._cores = cores
        self._client = SimulatedClient(cluster, "user")
        self._steering = Steering(self._world, self._client, self.checker)
        self._table_user = TableUser(cluster)
        self._graph_user = GraphUser(
            cluster, self._client, self.checker, lambda: self._is_winding_down
        )
        for _ in range(1 if self._users.has_graphs else 2):
            self._client.run(self._submit_jobs())
            self._client.run(self._table_user.use(lambda: self._is_winding_down))
        for _ in range(2 if self._users.has_graphs else 0):
            self._client.run(self._graph_user.use())
        self._nested_user = NestedUser(cluster, self._client, self.checker)
        if self._users.nests:
            self._client.run(
                self._nested_user.use(cores, self._gpus, lambda: self._is_winding_down)
            )
        if self._users.reruns:
            self._durable_user = DurableUser(
                cluster, self._client, self.checker, self._users.reruns
            )
            self._client.run(self._durable_user.use(lambda: self._is_winding_down))
        if self._users.fills:
            self._fill_user = FillUser(cluster, self._client, self._users.fills)
            self._client.run(self._fill_user.use(lambda: self._is_winding_down))

    def finish(self, within_s: float, *, was_faultless: bool) -> None:
        self._is_winding_down = True
        world, client = self._world, self._client
        world.run_until("the work finishes", lambda: not client.scripts, within_s)
        if was_faultless:
            self._graph_user.check_nothing_ran_twice()
            if self._fill_user:
                self._fill_user.check_none_started_late()
        for job in self._jobs.values():
            client.run(self._audit(job, was_faultless=was_faultless))
        client.run(self._table_user.audit())
        world.run_until("the audit ends", lambda: not client.scripts, within_s)

    def read_from(self, partition: int) -> None:
        self._client.run(self._client.insist(partition, r.Get(b"")))

    def _behave(self, process: Process) -> Behaviour:
        """Every seventh task always fails, and every fifth does so the first time."""
        if process.job in self._nested_user.trees:
            return self._nested_user.behave(process)
        if self._durable_user and process.job == self._durable_user.job:
            return self._durable_user.behave(process)
        if self._fill_user and process.job in self._fill_user.jobs:
            return self._fill_user.behave(process)
        if process.spec.python:
            return self._graph_user.workers.behave(process)
        index, random = process.attempt.index, self._random
        self._steering.check_start(process)
        for parent in self._jobs[process.job].parents.get(index, ()):
            if parent not in self.checker.succeeded:
                raise Violation(f"task {process.job, index} started before its parent {parent}")
        if process.node == self._jobs[process.job].broken:
            return Behaviour(0.001, 127)
        fails = index % 7 == 0 or (index % 5 == 0 and process.attempt.number == 1)
        seconds = self._jobs[process.job].seconds * random.uniform(0.2, 1.8)
        lingers_s, peak = random.choice((0.0, 0.0, 3.0)), self._memory.peak_of(process)
        return Behaviour(seconds, int(fails), lingers_s, memory_bytes=peak)

    def _submit_jobs(self) -> Script[None]:
        client = self._client
        while not self._is_winding_down:
            number = yield from client.new_job()
            if number in self._jobs:
                raise Violation(f"the job id {number} was given out twice")
            earlier = [job for job in self._jobs.values() if job.is_acknowledged]
            job = self._jobs[number] = draw_job(
                self._cluster, self._cores, self._gpus, number, earlier[-2:]
            )
            self._memory.add_to(job)
            self._world.note(f"job {number}: {job}")
            is_open = job.record.open_in_epoch is not None
            if is_open:
                self._executors[number] = SimulatedExecutor(
                    self._cluster, client, self.checker, number, draw_long_polls(self._random)
                )
            job.is_acknowledged = yield from client.submit(
                job.record, [] if is_open else job.chunks, job.specs
            )
            if job.is_acknowledged:
                if is_open:
                    yield from self._append(job)
                if self._users.steers:
                    yield from self._steering.steer(job)
                yield from self._follow(job)
            yield self._random.uniform(0, 3)

    def _append(self, job: RandomJob) -> Script[None]:
        client = self._client
        executor = self._executors[job.id]
        for number, chunk in enumerate(job.chunks):
            yield self._random.choice((0.0, 1.0))
            executor.expect(number, chunk)
            yield from client.insist(
                client.home_of(job.id, number), r.Append(job.id, number, chunk)
            )
        client.run(executor.await_futures())
        yield from client.insist(client.home_of(job.id), r.Close(job.id, sum(job.sizes)))
        # A restart may have closed the job early, so its last chunks may be yet to be counted.
        summary = None
        while summary is None or summary.counted < sum(job.sizes):
            version = summary.version if summary else -1
            summary = yield from client.insist(
                client.home_of(job.id), r.PollSummary(job.id, version)
            )

    def _follow(self, job: RandomJob) -> Script[None]:
        random, client = self._random, self._client
        home = client.home_of(job.id)
        for _ in range(random.choice((0, 0, 1, 3))):
            yield random.choice((0.0, random.uniform(0, 0.01), random.uniform(0, 2 * job.seconds)))
            chunk = random.randrange(len(job.sizes))
            one = r.Cancel(job.id, chunk * CHUNK_TASKS + random.randrange(job.sizes[chunk]))
            again = (
                r.Retry(job.id)
                if job.record.open_in_epoch is None
                else r.Cancel(job.id, only_queued=True)
            )
            request = random.choice((r.Cancel(job.id), one, again, again))
            job.is_controlled = True
            self._world.note(repr(request))
            try:
                yield from client.insist(home, request)
            except Refused as error:
                if not (self._users.steers and "is under way" in str(error)):
                    raise Violation(f"job {job.id} was acknowledged, and then lost") from error
        summary = Summary(-1, version=-1)
        while not summary.is_finished:
            found = yield from client.insist(home, r.PollSummary(job.id, summary.version))
            if found is None:
                raise Violation(f"job {job.id} was acknowledged, and then lost")
            if found.succeeded > summary.succeeded:
                yield from self._read_codes(job)
            summary = found

    def _read_codes(self, job: RandomJob) -> Script[list[int]]:
        """Successes that are read here must never be undone, nor run again."""
        codes: list[int] = []
        known = {index for number, index in self.checker.recorded if number == job.id}
        for chunk in range(len(job.sizes)):
            get = r.Get(keys.state(job.id, chunk))
            stored = yield from self._client.insist(self._client.home_of(job.id, chunk), get)
            if stored is None:
                raise Violation(f"chunk {chunk} of job {job.id} is lost")
            for code in msgpack.decode(stored, type=ChunkState).codes:
                codes.append(code)
                if code == StateCode.SUCCEEDED:
                    self.checker.on_recorded((job.id, len(codes)))
                elif len(codes) in known:
                    raise Violation(f"the success of task {job.id, len(codes)} was undone")
        return codes

    def _audit(self, job: RandomJob, *, was_faultless: bool) -> Script[None]:
        client = self._client
        summary = yield from client.await_end(job.id)
        if summary is None:
            ran = any(number == job.id for number, _ in self.checker.starts)
            if job.is_acknowledged or ran:
                raise Violation(f"job {job.id} is lost")
            return
        codes = yield from self._read_codes(job)
        if executor := self._executors.get(job.id):
            executor.check_against(codes)
        counted = (codes.count(StateCode.SUCCEEDED), codes.count(StateCode.CANCELLED))
        if set(codes) & set(UNFINISHED) or counted != (
            summary.succeeded,
            summary.cancelled,
        ):
            raise Violation(f"job {job.id} has the codes {codes}, and says {summary}")
        for chunk in range(len(job.sizes)):
            scan = r.Scan(keys.results(job.id, chunk))
            page = yield from client.insist(client.home_of(job.id, chunk), scan)
            batches = (inflated(stored) for _, stored in page.items)
            results = (x for batch in batches for x in msgpack.decode(batch, type=list[Result]))
            if max(Counter((x.offset, x.generation) for x in results).values(), default=1) > 1:
                raise Violation(f"a task of job {job.id} has two final results")
        for index, code in enumerate(codes, 1):
            self._audit_task(job, index, code, was_faultless=was_faultless)
            own = [codes[at - 1] for number, at in job.parents.get(index, ()) if number == job.id]
            has_others = job.spec.after or len(own) < len(job.parents.get(index, ()))
            if code == StateCode.SKIPPED and not has_others and set(own) <= {StateCode.SUCCEEDED}:
                raise Violation(f"task {job.id, index} is skipped, and no parent of it failed")

    def _audit_task(self, job: RandomJob, index: int, code: int, *, was_faultless: bool) -> None:
        task = (job.id, index)
        was_cut_off = job.record.open_in_epoch not in (None, self._cluster.epoch)
        is_stoppable = job.is_controlled or job.spec.max_fails or was_cut_off
        if code == StateCode.SUCCEEDED and task not in self.checker.succeeded:
            raise Violation(f"task {task} is recorded as a success that it never had")
        if code == StateCode.CANCELLED and not is_stoppable:
            raise Violation(f"task {task} is cancelled, and nobody cancelled it")
        if job.broken:
            return
        if code == StateCode.FAILED and index % 7 and index % 5:
            raise Violation(f"task {task} is blamed for a fault")
        if was_faultless and not is_stoppable:
            tries = 1 + job.spec.retries * (index % 7 == 0 or index % 5 == 0)
            expected = 0 if code == StateCode.SKIPPED else tries
            processes = [p for p, _ in self.checker.history[job.id] if p.attempt.index == index]
            if index % 5 == 0 and index % 7 and processes and processes[0].is_shed:
                expected = 1  # The attempt that would have failed was shed.
            if (
                starts := self.checker.starts[task] - sum(p.is_shed for p in processes)
            ) != expected:
                raise Violation(f"task {task} ran {starts} times with no fault")
            check_reruns(processes)
