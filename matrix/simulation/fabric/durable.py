"""A random user of a durable job, whose script dies at any moment and is run again."""

from collections.abc import Callable
from contextlib import suppress
from random import Random

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys
from matrix.model import requests as r
from matrix.model.job import Chunk, Parent
from matrix.model.records import ChunkState, Job, ScriptRun, Summary
from matrix.model.states import StateCode
from matrix.simulation.fabric.checker import ProcessChecker
from matrix.simulation.fabric.client import Script, SimulatedClient
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.launcher import Behaviour, Process
from matrix.simulation.fabric.values.executor import FUNCTION
from matrix.simulation.fabric.world import Violation
from zht.errors import Refused, Unreachable

POLL_S = 0.1
_RUN_INDEXES = 1 << 16
"""Each run has so many to itself, so that a task's index tells which run has made it."""
_MOST_CALLS = 4


class DurableUser:
    def __init__(
        self,
        cluster: SimulatedCluster,
        client: SimulatedClient,
        checker: ProcessChecker,
        random: Random,
    ) -> None:
        self._cluster, self._client, self._checker, self._random = cluster, client, checker, random
        self.job = self._run = 0
        self._found: dict[int, ChunkState] = {}
        """The chunks as they were last read."""
        self._stored: set[int] = set()
        """The first indexes of the chunks whose Appends were answered."""
        self._programs: list[SimulatedClient] = []
        cluster.on_restart.append(self._kill_programs)

    def use(self, is_done: Callable[[], bool]) -> Script[None]:
        random = self._random
        self.job = yield from self._client.new_job()
        while not is_done():
            yield from self._attach()
            yield from self._mark_outdated()
            program = SimulatedClient(self._cluster, f"run{self._run}", follows_restarts=False)
            self._programs.append(program)
            first = max(self._found, default=-1) + 1
            for number in range(first, first + random.randint(0, 3)):
                program.run(self._append(program, number, self._run, self._draw(number)))
            yield random.choice((0.0, 0.002, 0.02, 1.0)) * random.random()
            if random.random() < 0.7:  # Otherwise it only seems dead to the next run.
                program.kill()
            yield from self._control()
        yield from self._attach()
        self._kill_programs()
        yield from self._audit()

    def behave(self, process: Process) -> Behaviour:
        seconds = self._random.choice((0.005, 0.1, 1.0)) * self._random.uniform(0.2, 1.8)
        return Behaviour(seconds, int(self._random.random() < 0.2))

    def _kill_programs(self) -> None:
        while self._programs:
            self._programs.pop().kill()

    def _attach(self) -> Script[None]:
        client, home = self._client, self._client.home_of(self.job)
        self._run += 1
        self._cluster.world.note(f"run {self._run} opens job {self.job}")
        run, known = ScriptRun(self._run, "sweep.py", "login", (1, 1)), None
        while not (known and known.run == run):
            epoch = self._cluster.epoch
            job = Job(
                id=self.job,
                spec=FUNCTION,
                chunks=0,
                submitted=0,
                has_parents=True,
                open_in_epoch=epoch,
                run=run,
            )
            with suppress(Unreachable, Refused):
                yield from client.ask(home, r.Attach(job))
            stored = yield from client.insist(home, r.Get(keys.record(self.job)))
            known = msgpack.decode(stored, type=Job) if stored else None
        for partition in range(self._cluster.view.partitions) if self._run > 1 else ():
            while (yield from self._fence_at(partition)) < self._run:
                yield POLL_S
        yield from self._read_chunks(since=self._run - 1)

    def _fence_at(self, partition: int) -> Script[int]:
        stored = yield from self._client.insist(partition, r.Get(keys.release(self.job)))
        return msgpack.decode(stored, type=r.Release).run if stored else 0

    def _read_chunks(self, since: int) -> Script[None]:
        """Only the runs from `since` on may have added any since they were last read."""
        found, acknowledged = dict[int, ChunkState](), set(self._stored)
        for partition in range(self._cluster.view.partitions):
            page = yield from self._client.insist(partition, r.Scan(keys.state(self.job)))
            assert page.next is None
            found |= {keys.chunk_in(k): msgpack.decode(v, type=ChunkState) for k, v in page.items}
        if lost := acknowledged - {state.first for state in found.values()}:
            raise Violation(f"job {self.job} has lost the chunks that begin at {lost}")
        for number, state in found.items():
            if number not in self._found and state.first // _RUN_INDEXES < since:
                raise Violation(f"chunk {number} of job {self.job} was appended behind the fence")
            for index, code in enumerate(state.codes, state.first):
                self._check_task((self.job, index), code)
        self._found = found

    def _check_task(self, task: tuple[int, int], code: int) -> None:
        if code == StateCode.SUCCEEDED:
            if task not in self._checker.succeeded:
                raise Violation(f"task {task} is recorded as a success that it never had")
            self._checker.on_recorded(task)
        elif task in self._checker.recorded:
            raise Violation(f"the success of task {task} was undone")

    def _draw(self, number: int) -> Chunk:
        """A parent is an earlier call of the chunk, or one of a chunk that is stored."""
        random, size = self._random, self._random.choice((1, 1, 2, _MOST_CALLS))
        first = self._run * _RUN_INDEXES + number * _MOST_CALLS
        chunk = Chunk([(first, first + size, 1)])
        for offset in range(size):
            if offset and random.random() < 0.5:
                chunk.pipelined[offset] = [parent := random.randrange(offset)]
                chunk.parents[offset] = [Parent(number, parent)]
            elif self._found and random.random() < 0.2:
                chunk.parents[offset] = [Parent(random.choice(sorted(self._found)), 0)]
        return chunk

    def _append(
        self, program: SimulatedClient, number: int, run: int, chunk: Chunk
    ) -> Script[None]:
        yield self._random.choice((0.0, 0.0, 0.01, 0.5)) * self._random.random()
        with suppress(Unreachable, Refused):
            yield from program.ask(
                program.home_of(self.job, number), r.Append(self.job, number, chunk, run)
            )
            self._stored.add(chunk.indexes[0][0])

    def _mark_outdated(self) -> Script[None]:
        for number, state in self._found.items():
            if self._random.random() < 0.1:
                offsets = [self._random.randrange(len(state.codes))]
                add, remove = self._random.choice(((offsets, []), (offsets, []), ([], offsets)))
                request = r.MarkOutdated(self.job, number, add, remove)
                yield from self._client.insist(self._client.home_of(self.job, number), request)

    def _control(self) -> Script[None]:
        """The watchdog and the command line, in any order."""
        job, random = self.job, self._random
        close = r.Close(job, 0, self._run)
        for request in random.sample(
            [close, close, r.Retry(job), r.Cancel(job)], random.randint(0, 4)
        ):
            self._cluster.world.note(repr(request))
            with suppress(Refused):
                yield from self._client.insist(self._client.home_of(job), request)
            yield random.choice((0.0, 0.01, 1.5)) * random.random()
        yield random.choice((0.0, 2.0)) * random.random()

    def _audit(self) -> Script[None]:
        """It goes on until the job has finished, and its summary is a recount of its chunks."""
        client, home = self._client, self._client.home_of(self.job)
        calls = sum(len(state.codes) for state in self._found.values())
        yield from client.insist(home, r.Close(self.job, calls, self._run))
        while True:
            summary = yield from client.await_end(self.job)
            yield from self._read_chunks(since=self._run)
            if summary and replace(summary, version=0) == self._recount(calls):
                return
            self._cluster.world.note(f"job {self.job} says {summary}, not {self._recount(calls)}")
            yield 10 * POLL_S

    def _recount(self, calls: int) -> Summary:
        counts = [state.chunk_counts(number) for number, state in self._found.items()]
        names = "succeeded", "failed", "cancelled", "skipped", "withdrawn"
        sums = {name: sum(getattr(one, name) for one in counts) for name in names}
        return replace(Summary(calls - sums["withdrawn"], counted=calls), **sums)
