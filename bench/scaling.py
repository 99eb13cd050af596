"""The production node on hundreds of simulated machines: `python -m bench.scaling [NODES...]`."""

import sys
import time
from collections import defaultdict

from matrix.formats.chunking import chunk_indexes
from matrix.model.command import Command
from matrix.model.job import JobSpec
from matrix.simulation.fabric.fault_free import FaultFreeRun
from zht.messages import Message, Origin

SIZES = (64, 256, 1024)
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


def work(nodes: int) -> None:
    run = FaultFreeRun(nodes, CORES, lambda _: TASK_S)
    hosts = list(run.fabric.hosts.values())
    late = hosts.copy()

    def is_starting() -> bool:
        while late and late[-1].node.has_lease:
            late.pop()
        return bool(late)

    run.world.run_while(is_starting)
    show("from the first view until every node has its lease", f"{run.world.now:.3f} s")
    run.world.run(3)
    traffic = Traffic(run)
    run.world.run(2)
    show("idle, messages per node and second", f"{traffic.messages / nodes / 2:.0f}")
    tasks = nodes * CORES * TASKS_PER_CORE
    run.submit([SPEC], list(chunk_indexes([range(1, tasks + 1)])))
    traffic, before = Traffic(run), [host.shell.cpu_s for host in hosts]
    seconds = run.finish()
    show("efficiency", f"{TASKS_PER_CORE * TASK_S / seconds:.3f}")
    show("messages per task", f"{traffic.messages / tasks:.2f}")
    peers = sorted(len(traffic.peers[host.name]) for host in hosts)
    show("peers that a node sent to", f"median {peers[nodes // 2]}, most {peers[-1]}")
    load = sorted(host.shell.cpu_s - then for host, then in zip(hosts, before, strict=True))
    show(
        "a daemon's core", f"median {load[nodes // 2] / seconds:.0%}, most {load[-1] / seconds:.0%}"
    )


def loss(nodes: int) -> None:
    """All cores but four get a long task. A voter dies: one with partitions, if any has."""
    run = FaultFreeRun(nodes, CORES, lambda _: 1000.0)
    world, fabric, tasks = run.world, run.fabric, (nodes - 1) * CORES
    run.submit([SPEC], list(chunk_indexes([range(tasks)])))

    def are_all_running() -> bool:
        return tasks == sum(CORES - host.node.slots.free["cores"] for host in fabric.up)

    world.run_until("every task runs", are_all_running, 60)
    show("a long task on nearly every core, from one node", f"{world.now - run.began:.1f} s")
    world.run(3)
    usual = Traffic(run)
    world.run(2)
    per_second, traffic, died = usual.messages / 2, Traffic(run), world.now
    view = fabric.view
    name = max(view.voters, key=lambda name: name in view.primaries)
    fabric.hosts[name].crash()
    for what, condition in (
        ("evicted", lambda: name not in fabric.view.by_name),
        ("every partition has its copies", lambda: fabric.is_calm),
        ("its tasks run again", are_all_running),
    ):
        world.run_until(what, condition, 60)
        show(f"after a loss, {what}", f"{world.now - died:.1f} s")
    world.run(2)
    extra = traffic.messages - per_second * (world.now - died)
    show("messages beyond the usual, per node", f"{extra / nodes:.0f}")


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or SIZES):
        print(f"{size} nodes of {CORES} cores, simulated")
        began = time.process_time()
        loss(size)
        work(size)
        show("the simulation took", f"{time.process_time() - began:.0f} s of CPU")
