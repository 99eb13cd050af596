"""The production node on thousands of simulated machines: `python -m bench.scaling [NODES...]`."""

import gc
import sys
import time
from collections import defaultdict
from collections.abc import Callable

from matrix.formats.chunking import chunk_indexes
from matrix.model.command import Command
from matrix.model.job import JobSpec
from matrix.model.overrides import Change
from matrix.model.requests import Override, PollOverrides
from matrix.simulation.fabric.client import Script, SimulatedClient
from matrix.simulation.fabric.fault_free import MEASURED_START, FaultFreeRun
from zht.messages import Message, Origin

SIZES = (64, 256, 1024, 4096)
CORES, TASKS_PER_CORE, TASK_S = 4, 500, 0.064
SPEC = JobSpec(command=Command((b"task",)), directory=b"/", entry="n0")


class Traffic:
    """Counts from now on."""

    def __init__(self, run: FaultFreeRun) -> None:
        self.messages = 0
        self.peers: defaultdict[str, set[str]] = defaultdict(set)
        run.fabric.network.tap = self._on_send

    def _on_send(self, sender: Origin, sent: list[tuple[str, Message]]) -> None:
        for address, _ in sent:
            self.messages += 1
            self.peers[sender.name].add(address)


def show(what: str, figure: str) -> None:
    print(f"  {what}: {figure}", flush=True)


def started(nodes: int, seconds: Callable[[int], float]) -> FaultFreeRun:
    """Returns once every node has its lease."""
    run = FaultFreeRun(nodes, CORES, seconds, start=MEASURED_START)
    late = list(run.fabric.hosts.values())

    def is_starting() -> bool:
        while late and late[-1].has_lease:
            late.pop()
        return bool(late)

    run.world.run_while(is_starting)
    return run


def check_evictions(run: FaultFreeRun, expected: list[str]) -> None:
    if (evicted := [gone.member.name for gone in run.fabric.view.departed]) != expected:
        raise RuntimeError(f"{evicted} were evicted, and {expected} had died")


def work(nodes: int) -> None:
    run = started(nodes, lambda _: TASK_S)
    hosts, view = list(run.fabric.hosts.values()), run.fabric.view
    show("from spawning the daemons until every node has its lease", f"{run.world.now:.1f} s")
    run.world.run(3)
    traffic = Traffic(run)
    run.world.run(2)
    show("idle, messages per node and second", f"{traffic.messages / nodes / 2:.0f}")
    tasks = nodes * CORES * TASKS_PER_CORE
    run.submit([SPEC], list(chunk_indexes([range(1, tasks + 1)])))
    traffic, before = Traffic(run), {host.name: host.shell.cpu_s for host in hosts}
    seconds = run.finish()
    check_evictions(run, [])
    show("efficiency", f"{TASKS_PER_CORE * TASK_S / seconds:.3f}")
    show("messages per task", f"{traffic.messages / tasks:.2f}")
    peers = sorted(len(traffic.peers[host.name]) for host in hosts)
    show("peers that a node sent to", f"median {peers[nodes // 2]}, most {peers[-1]}")
    load = {host.name: (host.shell.cpu_s - before[host.name]) / seconds for host in hosts}
    show("a daemon's core, median", f"{sorted(load.values())[nodes // 2]:.0%}")
    for what, names in (
        ("the job's home's", view.copies[hosts[0].node.peers.home_of(1)][:1]),
        ("the busiest voter's", view.voters),
        ("the busiest relay's", view.relays.names),
        ("the busiest daemon's", load),
    ):
        if names:
            show(what, f"{max(load[name] for name in names):.0%}")


def loss(nodes: int) -> None:
    """Long tasks take all cores but those of two nodes. The first voter dies, and then a relay."""
    run = started(nodes, lambda _: 1000.0)
    world, fabric, tasks = run.world, run.fabric, (nodes - 2) * CORES
    run.submit([SPEC], list(chunk_indexes([range(tasks)])))

    def are_all_running() -> bool:
        return tasks == sum(CORES - host.node.slots.free["cores"] for host in fabric.up)

    def lose(role: str, name: str) -> None:
        usual = Traffic(run)
        world.run(2)
        per_second, traffic, died = usual.messages / 2, Traffic(run), world.now
        fabric.hosts[name].crash()
        survivors = fabric.up

        def await_that(what: str, condition: Callable[[], bool]) -> None:
            def holds() -> bool:
                if lapsed := [host.name for host in survivors if not host.has_lease]:
                    raise RuntimeError(f"{lapsed} lost their leases with {role}")
                return condition()

            world.run_until(what, holds, 60)
            show(f"after the loss of {role}, {what}", f"{world.now - died:.1f} s")

        await_that("evicted", lambda: name not in fabric.view.by_name)
        await_that("every partition has its copies", lambda: fabric.is_calm)
        await_that("its tasks run again", are_all_running)
        world.run(2)
        extra = traffic.messages - per_second * (world.now - died)
        show("messages beyond the usual, per node", f"{extra / nodes:.0f}")

    world.run_until("every task runs", are_all_running, 60)
    show("a long task on nearly every core, from one node", f"{world.now - run.began:.1f} s")
    world.run(3)
    dead = [next(iter(fabric.view.voters))]
    lose("a voter", dead[0])
    if relays := fabric.view.relays.names:
        dead.append(max(relays, key=lambda name: name in fabric.view.primaries))
        lose("a relay", dead[1])
    check_evictions(run, dead)


def hold(nodes: int) -> None:
    """Every node must hear of it, and answer the job's home, to which few have a connection."""
    run = started(nodes, lambda _: 1000.0)
    run.submit([SPEC], list(chunk_indexes([range(1)])))
    run.world.run(3)
    client, began = SimulatedClient(run.fabric, "holder"), run.world.now
    home = run.fabric.hosts[run.fabric.view.copies[client.home_of(1)][0]]

    def script() -> Script[None]:
        yield from client.ask(client.home_of(1), Override(1, Change(is_held=True)))
        while not (yield from client.ask(client.home_of(1), PollOverrides(1))):
            pass

    client.run(script())
    run.world.run_while(lambda: client.scripts and home.has_lease)
    if not home.has_lease:
        raise RuntimeError("the job's home lost its lease")
    check_evictions(run, [])
    show("until every node has confirmed a hold", f"{run.world.now - began:.1f} s")


if __name__ == "__main__":
    gc.disable()  # Going through the objects of thousands of nodes would take most of the time.
    for size in map(int, sys.argv[1:] or SIZES):
        print(f"{size} nodes of {CORES} cores, simulated")
        began = time.process_time()
        for part in (work, loss, hold):
            part(size)
            gc.collect()
        show("the simulation took", f"{time.process_time() - began:.0f} s of CPU")
