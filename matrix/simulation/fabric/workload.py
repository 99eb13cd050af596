"""Random users: they submit, cancel and retry jobs, use the table, and check what they are told."""

import contextlib
import itertools
from collections import Counter
from dataclasses import dataclass

from msgspec import msgpack

from matrix.home import keys
from matrix.model import records
from matrix.model import requests as r
from matrix.model.command import Command
from matrix.model.job import CHUNK_TASKS, JobSpec
from matrix.model.records import ChunkState, Result, Summary
from matrix.model.resources import Demand
from matrix.simulation.fabric.client import Call, Client, Script
from matrix.simulation.fabric.fabric import Fabric
from matrix.simulation.fabric.launcher import Behaviour, Process
from matrix.simulation.fabric.linearizability import Event, is_linearizable
from matrix.simulation.fabric.witness import Witness
from matrix.simulation.fabric.world import Violation, World
from zht import table
from zht.errors import Refused, Unreachable
from zht.view import partition_of

KEYS = (b"a", b"b")


@dataclass
class _Job:
    id: int
    spec: JobSpec
    sizes: list[int]
    seconds: float
    is_acknowledged: bool = False
    is_steered: bool = False


class Workload:
    def __init__(self, world: World) -> None:
        self._world = world
        self._random = world.random
        self.witness = Witness(world, self._behave)
        self._jobs: dict[int, _Job] = {}
        self._histories: dict[bytes, list[Event]] = {key: [] for key in KEYS}
        self._values = itertools.count()
        self._is_winding_down = False

    def start(self, fabric: Fabric, cores: int) -> None:
        """`cores` is what every node has at least."""
        self._fabric = fabric
        self._cores = cores
        self._client = Client(fabric, "user")
        for _ in range(2):
            self._client.run(self._submit_jobs())
            self._client.run(self._use_table())

    def finish(self, within_s: float, *, was_faultless: bool) -> None:
        self._is_winding_down = True
        world, client = self._world, self._client
        world.run_until("the work finishes", lambda: not client.scripts, within_s)
        for job in self._jobs.values():
            client.run(self._audit(job, was_faultless=was_faultless))
        for key in KEYS:
            client.run(self._operate(table.Lookup(key)))
        world.run_until("the audit ends", lambda: not client.scripts, within_s)
        for key, history in self._histories.items():
            if not is_linearizable(history):
                raise Violation(f"the history of {key!r} is not linearizable: {history}")

    def _behave(self, process: Process) -> Behaviour:
        """Every seventh task always fails, and every fifth does so the first time."""
        index, random = process.attempt.index, self._random
        fails = index % 7 == 0 or (index % 5 == 0 and process.attempt.number == 1)
        seconds = self._jobs[process.job].seconds * random.uniform(0.2, 1.8)
        return Behaviour(seconds, int(fails), lingers_s=random.choice((0.0, 0.0, 3.0)))

    def _random_spec(self) -> JobSpec:
        random, cores = self._random, self._cores
        nodes = len(self._fabric.view.members)
        demand = random.choice(
            [
                Demand(),
                Demand(),
                Demand(cpus=random.randint(1, cores)),
                Demand(ranks=random.randint(1, 2 * cores)),
                Demand(ranks=random.randint(cores, cores * nodes)),
                Demand(ranks=2, whole_nodes=2),
            ]
        )
        return JobSpec(
            command=Command((b"task",)),
            directory=b"/",
            demand=demand,
            retries=random.choice((0, 1)),
            priority=random.choice((0, 0, 1)),
            timeout_s=random.choice((None, 30.0)),
            max_running=random.choice((None, None, None, 2, 3)),
            max_fails=random.choice((None, None, None, None, 2)),
            entry=random.choice((None, "n0")),
        )

    def _submit_jobs(self) -> Script[None]:
        random, client = self._random, self._client
        while not self._is_winding_down:
            spec = self._random_spec()
            seconds = random.choice((0.005, 0.005, 0.5, 0.5, 1.5, 1.5, 4.0, 9.0))
            most = 2 if spec.demand.ranks or seconds > 2 else 8
            sizes = [
                random.randint(1, most) for _ in range(random.randint(1, 2 if seconds > 2 else 3))
            ]
            number = yield from client.new_job()
            if number in self._jobs:
                raise Violation(f"the job id {number} was given out twice")
            job = self._jobs[number] = _Job(number, spec, sizes, seconds)
            self._world.note(f"job {number}: {sizes} of {seconds} s, {spec}")
            job.is_acknowledged = yield from client.submit(number, spec, sizes)
            if job.is_acknowledged:
                yield from self._follow(job)
            yield random.uniform(0, 3)

    def _follow(self, job: _Job) -> Script[None]:
        random, client = self._random, self._client
        home = client.home_of(job.id)
        for _ in range(random.choice((0, 0, 1, 3))):
            yield random.choice((0.0, random.uniform(0, 0.01), random.uniform(0, 2 * job.seconds)))
            chunk = random.randrange(len(job.sizes))
            one = r.Cancel(job.id, chunk * CHUNK_TASKS + random.randrange(job.sizes[chunk]))
            request = random.choice((r.Cancel(job.id), one, r.Retry(job.id), r.Retry(job.id)))
            job.is_steered = True
            self._world.note(repr(request))
            try:
                yield from client.insist(home, request)
            except Refused as error:
                raise Violation(f"job {job.id} was acknowledged, and then lost") from error
        summary = Summary(-1, version=-1)
        while not summary.is_finished:
            found = yield from client.insist(home, r.Await(job.id, summary.version))
            if found is None:
                raise Violation(f"job {job.id} was acknowledged, and then lost")
            if found.succeeded > summary.succeeded:
                yield from self._read_codes(job)
            summary = found

    def _read_codes(self, job: _Job) -> Script[list[int]]:
        """Successes that are read here must never be undone, nor run again."""
        codes: list[int] = []
        known = {index for number, index in self.witness.recorded if number == job.id}
        for chunk in range(len(job.sizes)):
            get = r.Get(keys.state(job.id, chunk))
            stored = yield from self._client.insist(self._client.home_of(job.id, chunk), get)
            if stored is None:
                raise Violation(f"chunk {chunk} of job {job.id} is lost")
            for code in msgpack.decode(stored, type=ChunkState).codes:
                codes.append(code)
                if code == records.SUCCEEDED:
                    self.witness.recorded.add((job.id, len(codes)))
                elif len(codes) in known:
                    raise Violation(f"the success of task {job.id, len(codes)} was undone")
        return codes

    def _audit(self, job: _Job, *, was_faultless: bool) -> Script[None]:
        client = self._client
        summary = yield from client.await_end(job.id)
        if summary is None:
            ran = any(number == job.id for number, _ in self.witness.starts)
            if job.is_acknowledged or ran:
                raise Violation(f"job {job.id} is lost")
            return
        codes = yield from self._read_codes(job)
        counted = (codes.count(records.SUCCEEDED), codes.count(records.CANCELLED))
        if records.PENDING in codes or counted != (summary.succeeded, summary.cancelled):
            raise Violation(f"job {job.id} has the codes {codes}, and says {summary}")
        for chunk in range(len(job.sizes)):
            scan = r.Scan(keys.results(job.id, chunk))
            page = yield from client.insist(client.home_of(job.id, chunk), scan)
            results = (
                x for _, batch in page.items for x in msgpack.decode(batch, type=list[Result])
            )
            if max(Counter((x.offset, x.generation) for x in results).values(), default=1) > 1:
                raise Violation(f"a task of job {job.id} has two final results")
        for index, code in enumerate(codes, 1):
            self._audit_task(job, index, code, was_faultless=was_faultless)

    def _audit_task(self, job: _Job, index: int, code: int, *, was_faultless: bool) -> None:
        task = (job.id, index)
        is_stoppable = job.is_steered or job.spec.max_fails
        if code == records.SUCCEEDED and task not in self.witness.succeeded:
            raise Violation(f"task {task} is recorded as a success that it never had")
        if code == records.CANCELLED and not is_stoppable:
            raise Violation(f"task {task} is cancelled, and nobody cancelled it")
        if code == records.FAILED and index % 7 and index % 5:
            raise Violation(f"task {task} is blamed for a fault")
        if was_faultless and not is_stoppable:
            expected = 1 + job.spec.retries * (index % 7 == 0 or index % 5 == 0)
            if self.witness.starts[task] != expected:
                raise Violation(f"task {task} ran {self.witness.starts[task]} times with no fault")

    def _use_table(self) -> Script[None]:
        random = self._random
        seen: dict[bytes, bytes | None] = dict.fromkeys(KEYS)
        while not self._is_winding_down:
            key, value = random.choice(KEYS), b"%d." % next(self._values)
            operations: list[table.Operation | table.Watch] = [
                table.Lookup(key),
                table.Lookup(key),
                table.Insert(key, value),
                table.Append(key, value),
                table.Append(key, value),
                table.Remove(key),
                table.CompareSwap(key, seen[key], value),
                table.Watch(key, seen[key]),
            ]
            yield from self._operate(random.choice(operations), seen)
            yield random.choice((0.0, 0.5, 1.5))

    def _operate(
        self,
        operation: table.Operation | table.Watch,
        seen: dict[bytes, bytes | None] | None = None,
    ) -> Script[None]:
        is_read = isinstance(operation, table.Lookup | table.Watch)
        partition = partition_of(operation.key, self._fabric.view.partitions)
        timeout_s = 3.0 if isinstance(operation, table.Watch) else 15.0
        event = Event(operation, self._world.now)
        with contextlib.suppress(Unreachable):
            body = yield Call(
                partition, table.TABLE, msgpack.encode([operation]), not is_read, timeout_s
            )
            event.answered, [event.result] = self._world.now, table.results.decode(body)
            if is_read and seen is not None and isinstance(event.result, bytes | None):
                seen[operation.key] = event.result
        self._histories[operation.key].append(event)
