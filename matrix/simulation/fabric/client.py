"""A simulated client. Its script is a generator that yields calls and pauses."""

from collections.abc import Generator
from functools import partial
from random import Random
from typing import Any, NamedTuple, TypeVar

from msgspec import msgpack

from matrix.home import keys
from matrix.model import requests as r
from matrix.model.job import Chunk, JobSpec
from matrix.model.records import Job, Layout, Summary
from matrix.peers import decode_answer
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.shell import HostClock, SimulatedShell
from zht.client.machine import ClientMachine
from zht.errors import Refused, Unreachable
from zht.messages import Message
from zht.net.calls import Answer

A = TypeVar("A")


class Call(NamedTuple):
    partition: int | str
    """Or the name of a node."""
    service: int
    body: bytes
    once: bool = False
    timeout_s: float = 30.0


Script = Generator[Call | float, Any, A]
"""Is sent the answer to each call. A refusal or a missed deadline is raised in it."""


class SimulatedClient:
    def __init__(
        self, cluster: SimulatedCluster, name: str, *, follows_restarts: bool = True
    ) -> None:
        self._cluster = cluster
        self._name = name
        self._connections = 0
        self.scripts = 0
        """How many are still running."""
        self.is_killed = False
        self._connect()
        if follows_restarts:
            cluster.on_restart.append(self.reconnect)

    def run(self, script: Script[object]) -> None:
        self.scripts += 1
        self._step(script, None)

    def kill(self) -> None:
        self.is_killed, self._shell.is_alive = True, False

    def home_of(self, job: int, chunk: int = 0) -> int:
        return r.home_of(job, chunk, self._cluster.view.partitions)

    def ask(self, partition: int, request: r.Request[A]) -> Script[A]:
        body = yield Call(partition, r.SERVICE, msgpack.encode(request), request.once)
        return decode_answer(request, body)

    def ask_node(self, node: str, request: r.Request[A], timeout_s: float) -> Script[A | None]:
        """None if it gives no answer in time."""
        try:
            body = yield Call(node, r.SERVICE, msgpack.encode(request), timeout_s=timeout_s)
        except (Unreachable, Refused):
            return None
        return decode_answer(request, body)

    def insist(self, partition: int, request: r.Request[A]) -> Script[A]:
        """As a user would, try again after a missed deadline."""
        while True:
            try:
                return (yield from self.ask(partition, request))
            except Unreachable:
                continue

    def new_job(self) -> Script[int]:
        return (yield from self.insist(r.CATALOGUE, r.NewJob(None)))

    def submit(
        self, job: Job, chunks: list[Chunk], specs: dict[int, JobSpec] | None = None
    ) -> Script[bool]:
        """False if it did not go through. Of an open job, chunks are appended later."""
        yield from self.upload(job, chunks, specs or {})
        return (yield from self.commit(job, chunks))

    def upload(self, job: Job, chunks: list[Chunk], specs: dict[int, JobSpec]) -> Script[None]:
        if specs:
            yield from self.insist(self.home_of(job.id), r.PutSpecs(job.id, specs))
        for number, chunk in enumerate(chunks):
            yield from self.insist(
                self.home_of(job.id, number), r.PutChunks(job.id, {number: chunk})
            )

    def commit(self, job: Job, chunks: list[Chunk]) -> Script[bool]:
        home = self.home_of(job.id)
        layout = Layout([chunk.indexes[0][0] for chunk in chunks], list(map(len, chunks)))
        try:
            yield from self.ask(home, r.Commit(job, layout))
        except Unreachable:
            return (yield from self.insist(home, r.Get(keys.record(job.id)))) is not None
        return True

    def await_end(self, job: int) -> Script[Summary | None]:
        version = -1
        while True:
            summary = yield from self.insist(self.home_of(job), r.PollSummary(job, version))
            if summary is None or summary.is_finished:
                return summary
            version = summary.version

    def _connect(self) -> None:
        world, cluster = self._cluster.world, self._cluster
        self._connections += 1
        name = f"{self._name}.{self._connections}"
        cluster.clients.append(name)
        clock = HostClock(world, drift=0.0)
        random = Random(world.random.getrandbits(32))
        machine = self._machine = ClientMachine(
            name, clock.now(), random, cluster.view, address=name
        )
        shell: SimulatedShell[list[tuple[str, Message]]]
        shell = self._shell = SimulatedShell(
            world, cluster.network, clock, machine, lambda m: shell.send(m)
        )

    def reconnect(self) -> None:
        old = self._machine
        self._shell.is_alive = False
        self._connect()
        old.caller.abandon("the cluster was restarted")

    def _step(self, script: Script[object], answer: Answer | None) -> None:
        if self.is_killed:
            return
        try:
            step = script.throw(answer) if isinstance(answer, Exception) else script.send(answer)
        except StopIteration:
            self.scripts -= 1
            return
        if not isinstance(step, Call):
            self._cluster.world.after(step, partial(self._step, script, None))
            return
        caller = self._machine.caller
        if isinstance(answer, Unreachable):
            caller.on_view(self._cluster.view)  # A real client reads it from the cluster directory.
        call = partial(caller.call, timeout_s=step.timeout_s, once=step.once)
        self._shell.event(
            partial(call, step.partition, step.service, step.body, partial(self._step, script))
        )
