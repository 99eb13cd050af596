"""What the fabric simulation charges for each step, measured, and how well it then predicts."""

import statistics
import sys
import time
from pathlib import Path

from msgspec.structs import replace

import novht
from bench.harness import RUNS, Cluster, cpu_s, report, scratch, up
from bench.peers import timed
from matrix.client import access
from matrix.cluster.directory import Directory
from matrix.formats.chunking import chunk_indexes
from matrix.formats.wfformat import read_wfformat
from matrix.model.node_requests import GetStatus
from matrix.planning.timed import SLEEP, TimedJob
from matrix.simulation.fabric.fault_free import FaultFreeRun
from zht.keys import Key
from zht.messages import CLIENT_INCARNATION, Envelope, Origin, Ping, Relayed
from zht.net import wire
from zht.net.curve import CurveSockets

NODES, CORES = 4, 4
REPLAY_S = 10.0


def costs() -> None:
    """The figures of matrix.simulation.fabric.fault_free.MEASURED, in microseconds."""
    with up(1, 1) as cluster:
        trip_s, frame_s = _ask(cluster)
        report("message_s: half a round trip to a daemon", [1e6 * trip_s / 2], 0)
        report("frame_cpu_s: half its CPU for that", [1e6 * frame_s], 0)
        envelope_s, connect_s = _relay(cluster)
        report("envelope_cpu_s: half its CPU for a relayed ping", [1e6 * envelope_s], 1)
        report("connect_cpu_s: its CPU to accept a connection", [1e6 * connect_s], 0)
        before = cpu_s(cluster.daemons())
        seconds = cluster.seconds("run", "--array", "1-5000", "sleep", "0")
        report(
            "task_cpu_s: its CPU for a task", [1e6 * (cpu_s(cluster.daemons()) - before) / 5000], 0
        )
        report("spawn_s: a core's time for `sleep 0`", [1e6 * seconds / 5000], 0)
    with scratch() as cluster, novht.Store(cluster.cwd / "store") as store:
        writes = [timed(lambda: store.put(b"key", bytes(1000))) for _ in range(500)]
    report("sync_s: a synced write", [1e6 * statistics.median(writes)], 0)


def _ask(cluster: Cluster) -> tuple[float, float]:
    daemons, trips = cluster.daemons(), []
    with access.require(Directory(cluster.cwd / ".matrix")) as session:
        before = cpu_s(daemons)
        for _ in range(2000):
            time.sleep(0.001)
            trips.append(timed(lambda: session.ask_nodes(GetStatus())))
    return statistics.median(trips), (cpu_s(daemons) - before) / (2 * len(trips))


def _relay(cluster: Cluster) -> tuple[float, float]:
    """This process plays a relay, all of whose pings are in the name of the only member."""
    directory, daemons = Directory(cluster.cwd / ".matrix"), cluster.daemons()
    epoch = directory.bootstrapped()
    assert epoch is not None
    view = epoch.views.first()
    [voter], me = view.members, Origin("bench", CLIENT_INCARNATION, "")
    ping = Ping(view.number, 0.0, hears=True, echo=0.0)
    envelope = Envelope(Origin(voter.name, voter.incarnation, voter.address), voter.address, ping)
    sockets = CurveSockets(Key.load(directory.path / "key"), wire.MAX_FRAME_BYTES, 10)

    def cpu_for(connections: int, frames: int, envelopes: int) -> float:
        [frame] = wire.pack(epoch.number, me, [Relayed(view.number, [envelope] * envelopes)])
        before = cpu_s(daemons)
        for _ in range(connections):
            with sockets.dealer() as dealer:
                dealer.rcvtimeo = 30_000
                dealer.connect(voter.address)
                for _ in range(frames):
                    time.sleep(0.001)
                    dealer.send(frame)
                    dealer.recv()
        return (cpu_s(daemons) - before) / (connections * frames)

    with sockets.context:
        alone_s = cpu_for(1, 2000, 1)
        return (cpu_for(1, 1000, 201) - alone_s) / (2 * 200), cpu_for(1000, 1, 1) - alone_s


def predicted() -> None:
    """`bench sleep` on 16 nodes of 2 cores, 3,200 tasks of 0.1 s: simulated against live."""
    run = FaultFreeRun(16, 2, lambda _: 0.1)
    run.submit([replace(SLEEP, entry="n0")], list(chunk_indexes([range(1, 3201)])))
    simulated = run.finish()
    with up(16, 2) as cluster:
        bench = ("bench", "sleep", "--tasks", 3200, "--seconds", 0.1)
        live = [cluster.json(*bench)[0]["seconds"] for _ in range(RUNS)]
    report("simulated, s", [simulated])
    report("live, s", live)
    report("simulated over live", [simulated / each for each in live], 3)


def workflow(path: Path) -> None:
    recorded = read_wfformat(str(path))
    scale = REPLAY_S / TimedJob.of_workflow(recorded).lower_bound_s(NODES * CORES)
    with up(NODES, CORES) as cluster:
        shape = ("--cluster-nodes", NODES, "--cores", CORES)
        simulated = cluster.json("simulate", path, "--scale", scale, *shape)[0]["makespan_s"]
        live = cluster.json("replay", path, "--scale", scale)[0]["makespan_s"]
    print(
        f"| {path.stem} | {len(recorded):,} | {scale:.2g} | {simulated:.2f} | {live:.2f} | "
        f"{simulated / live:.3f} | {live / REPLAY_S:.3f} |",
        flush=True,
    )


if __name__ == "__main__":
    print(f"WfFormat files on {NODES} nodes of {CORES} cores, scaled to a bound of {REPLAY_S} s")
    print("| workflow | tasks | scale | simulated, s | live, s | ratio | live over the bound |")
    for argument in sys.argv[1:]:
        workflow(Path(argument).absolute())
