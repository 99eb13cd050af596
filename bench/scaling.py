"""The production node on hundreds of simulated machines: `python -m bench.scaling [NODES...]`."""

import sys
import time
from collections import Counter, defaultdict

from matrix.formats.chunking import chunk_indexes
from matrix.model.command import Command
from matrix.model.job import JobSpec
from matrix.simulation.fabric.rehearsal import Rehearsal
from zht.messages import Message, Origin, Ping, Pong

SIZES = (64, 256, 1024)
CORES, TASKS_PER_CORE, TASK_S = 4, 500, 0.064
SPEC = JobSpec(command=Command((b"task",)), directory=b"/", entry="n0")


class Traffic:
    """Counts from now on."""

    def __init__(self, run: Rehearsal) -> None:
        self.kinds: Counter[type] = Counter()
        self.peers: defaultdict[str, set[str]] = defaultdict(set)
        run.fabric.network.tap = self._on_send

    def _on_send(self, sender: Origin, sent: list[tuple[str, Message]]) -> None:
        for address, message in sent:
            self.kinds[type(message)] += 1
            self.peers[sender.name].add(address)

    @property
    def besides_pings(self) -> int:
        return self.kinds.total() - self.kinds[Ping] - self.kinds[Pong]


def show(what: str, figure: str) -> None:
    print(f"  {what}: {figure}", flush=True)


def work(nodes: int) -> None:
    run = Rehearsal(nodes, CORES, lambda _: TASK_S)
    hosts, traffic = list(run.fabric.hosts.values()), Traffic(run)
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
    show("idle, messages per node and second", f"{traffic.kinds.total() / nodes / 2:.0f}")
    tasks = nodes * CORES * TASKS_PER_CORE
    run.submit([SPEC], list(chunk_indexes([range(1, tasks + 1)])))
    traffic, before = Traffic(run), [host.shell.cpu_s for host in hosts]
    seconds = run.finish()
    show("efficiency", f"{TASKS_PER_CORE * TASK_S / seconds:.3f}")
    show("messages per task", f"{traffic.kinds.total() / tasks:.2f}")
    peers = sorted(len(traffic.peers[host.name]) for host in hosts)
    show("peers that a node sent to", f"median {peers[nodes // 2]}, most {peers[-1]}")
    load = sorted(host.shell.cpu_s - then for host, then in zip(hosts, before, strict=True))
    show(
        "a daemon's core", f"median {load[nodes // 2] / seconds:.0%}, most {load[-1] / seconds:.0%}"
    )


def loss(nodes: int) -> None:
    """Every core has one long task. The node that dies votes and holds partitions: the worst."""
    run = Rehearsal(nodes, CORES, lambda _: 1000.0)
    fabric, tasks = run.fabric, (nodes - 1) * CORES
    run.submit([JobSpec(command=SPEC.command, directory=b"/")], list(chunk_indexes([range(tasks)])))

    def running() -> int:
        return sum(CORES - host.node.context.ledger.free["cores"] for host in fabric.up)

    run.world.run(4)
    view = fabric.view
    name = next((name for name in view.voters if name in view.primaries), next(iter(view.voters)))
    traffic = Traffic(run)
    run.world.run(2)
    usual, held = traffic.besides_pings / 2, running()
    traffic, died = Traffic(run), run.world.now
    fabric.hosts[name].crash()
    run.world.run_until("it is evicted", lambda: name not in fabric.view.by_name, 60)
    evicted = run.world.now - died
    run.world.run_until("it is absorbed", lambda: fabric.is_calm, 60)
    absorbed = run.world.now - died
    run.world.run_until("its tasks run", lambda: running() >= held, 600)
    show("a loss: evicted after", f"{evicted:.1f} s")
    show("every partition has its copies after", f"{absorbed:.1f} s")
    show("its tasks run again after", f"{run.world.now - died:.1f} s")
    extra = traffic.besides_pings - usual * (run.world.now - died)
    show("messages beyond the usual, per node", f"{extra / nodes:.0f}")


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or SIZES):
        print(f"{size} nodes of {CORES} cores, simulated")
        began = time.process_time()
        loss(size)
        work(size)
        show("the simulation took", f"{time.process_time() - began:.0f} s of CPU")
