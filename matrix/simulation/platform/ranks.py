"""The ranks of a job on one set of nodes, and what each type of task does there."""

from collections.abc import Sequence

from matrix.formats.elastisim.topology import BurstBuffer, PlatformHost, Resource
from matrix.model.errors import InputError
from matrix.simulation.platform.clock import Event, Process, Scope
from matrix.simulation.platform.machine import SimulatedMachine
from matrix.simulation.platform.sharing import ResourceUsage
from matrix.simulation.platform.steps import Barrier, Join, TaskStep, walk
from matrix.simulation.platform.usage import Traffic, parallel_task, single_resource

_NOTHING = ResourceUsage({})


class JobRanks:
    def __init__(self, machine: SimulatedMachine, scope: Scope, hosts: list[PlatformHost]) -> None:
        self._machine = machine
        self._perform = machine.sharing.perform
        self._start = scope.start
        self._hosts = hosts
        speeds = {host.cpu.per_second for host in hosts}
        self._are_alike = len(speeds) == 1 and not machine.has_shared_nodes
        self._exchanges: dict[TaskStep, ResourceUsage] = {}
        """The usage of each step's traffic between ranks, kept for the step's next repeat."""
        self._pfs_usage: dict[tuple[TaskStep, int], ResourceUsage] = {}
        """The usage of each step's file I/O, by rank, also kept for the next repeat."""
        self._running = self._arrived = 0
        self._barrier = Event()

    def start(
        self, iterations: Sequence[Sequence[TaskStep]], late: Sequence[Event] = ()
    ) -> list[Event]:
        """Start the ranks, and return the event of each one's end, I/O included.

        The last ranks first wait for one event of `late` each.

        Ranks that do the same on equal, private processors end together, so one stands for all.
        """
        is_even = all(step.is_even for steps in iterations for step in steps)
        self._running = 1 if is_even and self._are_alike and not late else len(self._hosts)
        waits = dict(enumerate(late, len(self._hosts) - len(late)))
        return [self._start(self._rank(r, iterations, waits.get(r))) for r in range(self._running)]

    def _rank(
        self, rank: int, iterations: Sequence[Sequence[TaskStep]], wait: Event | None
    ) -> Process:
        if wait:
            yield wait
        begun: list[Event] = []
        for steps in iterations:
            for step in walk(steps):
                if isinstance(step, Barrier):
                    yield from self._at_barrier(_NOTHING)
                elif isinstance(step, Join):
                    yield from [begun.pop() for _ in range(step.steps)]
                elif step.task.is_async:
                    begun.append(self._start(self._do(step, rank)))
                else:
                    yield from self._do(step, rank)
        yield from begun

    def _do(self, step: TaskStep, rank: int) -> Process:
        host, work = self._hosts[rank], step.work[rank] if step.work else 0.0
        match step.task.kind:
            case "idle":
                yield self._machine.clock.sleep(work)
            case "busy_wait":
                yield from self._perform(single_resource(host.cpu, work * host.cpu.per_second))
            case "cpu" if step.task.is_coupled:
                yield from self._at_barrier(self._exchange(step))
            case "cpu":
                yield from self._overlap(step, [self._perform(single_resource(host.cpu, work))])
            case "gpu":
                yield from self._overlap(step, self._on_gpus(step, rank, work))
            case "pfs_read" | "pfs_write":
                yield from self._perform(self._pfs(step, rank))
            case _:
                yield from [self._start(self._perform(each)) for each in self._buffer(step, rank)]

    def _overlap(self, step: TaskStep, own: list[Process]) -> Process:
        ends = [self._start(process) for process in own]
        if step.task.traffic:
            yield from self._at_barrier(self._exchange(step))
        yield from ends

    def _at_barrier(self, usage: ResourceUsage) -> Process:
        """Wait for every rank. The last to arrive performs `usage` for all.

        Ranks reach their barriers in the same order, so no two barriers are open at once.
        """
        barrier = self._barrier
        self._arrived += 1
        if self._arrived == self._running:
            self._arrived, self._barrier = 0, Event()
            yield from self._perform(usage)
            self._machine.clock.fire(barrier)
        yield barrier

    def _exchange(self, step: TaskStep) -> ResourceUsage:
        if step not in self._exchanges:
            hosts = self._hosts
            traffic = (
                (hosts[sources.start : sources.stop], hosts[targets.start : targets.stop], size)
                for sources, targets, size in step.flows
            )
            flops = zip(hosts, step.work, strict=True) if step.task.is_coupled else ()
            self._exchanges[step] = parallel_task(self._machine.platform, traffic, flops)
        return self._exchanges[step]

    def _on_gpus(self, step: TaskStep, rank: int, flops: float) -> list[Process]:
        host = self._hosts[rank]
        gpus, link = self._machine.gpus(host)
        uses = [gpus.use(flops / host.gpus.flops_per_second) for _ in range(step.gpus) if flops]
        if step.inside and step.inside[rank]:
            uses.append(link.use(step.inside[rank] / host.gpus.bytes_per_second))
        return uses

    def _pfs(self, step: TaskStep, rank: int) -> ResourceUsage:
        if (step, rank) not in self._pfs_usage:
            host, platform = self._hosts[rank], self._machine.platform
            if not (servers := [platform.pfs[name] for name in host.pfs_targets or platform.pfs]):
                raise InputError(f"{step.task.where}: {platform.origin} has no pfs_host.")
            traffic = _directed(step, host, servers, step.work[rank] / len(servers))
            self._pfs_usage[step, rank] = parallel_task(platform, [traffic])
        return self._pfs_usage[step, rank]

    def _buffer(self, step: TaskStep, rank: int) -> list[ResourceUsage]:
        host, hosts, size = self._hosts[rank], self._hosts, step.work[rank]
        buffer = _buffer_of(host, step)
        if not buffer.is_striped or not size:
            return [single_resource(_disk(host, step), size)]
        stripe = size / len(hosts)
        flops = [(each, buffer.flops_per_byte * stripe) for each in hosts]
        moving = parallel_task(
            self._machine.platform, [_directed(step, host, hosts, stripe)], flops
        )
        return [moving, *(single_resource(_disk(each, step), stripe) for each in hosts)]


def _directed(
    step: TaskStep, host: PlatformHost, stores: Sequence[PlatformHost], size: float
) -> Traffic:
    return (stores, [host], size) if step.task.kind.endswith("read") else ([host], stores, size)


def _buffer_of(host: PlatformHost, step: TaskStep) -> BurstBuffer:
    if host.buffer is None:
        raise InputError(f"{step.task.where}: the node {host.name!r} has no node_local_bb.")
    return host.buffer


def _disk(host: PlatformHost, step: TaskStep) -> Resource:
    buffer = _buffer_of(host, step)
    return buffer.read if step.task.kind == "bb_read" else buffer.write
