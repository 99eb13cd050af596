"""The executors that MATRIX is compared with: `python -m bench.peers PEER WORK NODES CORES TASKS`.

Each listens on every interface or looks for its address, so `measure` gives it only loopback.
"""

import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

COMMANDS = {"true": ["/bin/true"], "sleep": ["sleep", "0.1"], "wide": ["sleep", "0"]}
"""Besides these, the work `noop` is a Python function, and `one` is a lone /bin/true."""
TRIPS, IDLE_S = 30, 0.1
"""HyperQueue schedules at most every 20 ms, so a shorter rest would count against it."""


def _on_loopback(module: str, *arguments: object) -> list[str]:
    """The shell stays, as the first process, to collect daemons that have ended."""
    isolated = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--fork", "--mount-proc"]
    script = 'ip link set lo up && hostname localhost && "$@"; exit'
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return [*isolated, "sh", "-c", script, "sh", *command]


def run_isolated(module: str, *arguments: object) -> None:
    subprocess.run(_on_loopback(module, *arguments), check=True, timeout=600)


def measure(peer: str, work: str, nodes: int, cores: int, tasks: int) -> float:
    """Seconds from the submission to the last task's end; for `one`, the median of them."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        _on_loopback(__name__, peer, work, nodes, cores, tasks),
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=600,
    )
    if done.returncode:
        raise RuntimeError(f"{peer} failed: {done.stderr}")
    return float(done.stdout.split()[-1])


def round_trip_s(once: Callable[[], object]) -> float:
    """Each trip finds the executor idle."""
    trips = []
    for _ in range(TRIPS):
        time.sleep(IDLE_S)
        trips.append(timed(once))
    return statistics.median(trips)


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


class Shape(NamedTuple):
    nodes: int
    cores: int
    scratch: str


Runner = Callable[[str, int], object]
"""Runs so many tasks of a work, and returns when they have ended."""


def _task(work: str) -> None:
    if work != "noop":
        subprocess.run(COMMANDS[work], capture_output=True, check=True)


@contextmanager
def _dask(shape: Shape) -> Iterator[Runner]:
    from distributed import Client

    with Client(
        n_workers=shape.nodes,
        threads_per_worker=shape.cores,
        dashboard_address=None,
        local_directory=shape.scratch,
    ) as client:
        yield lambda work, tasks: client.gather(client.map(_task, [work] * tasks, pure=False))


@contextmanager
def _parsl(shape: Shape) -> Iterator[Runner]:
    import parsl
    from parsl.logconfigs.noop import NoopLogging
    from parsl.providers import LocalProvider

    executor = parsl.HighThroughputExecutor(
        address="127.0.0.1",
        max_workers_per_node=shape.cores,
        cores_per_worker=0.01,
        prefetch_capacity=32,
        encrypted=False,
        provider=LocalProvider(init_blocks=shape.nodes, max_blocks=shape.nodes),
    )
    config = parsl.Config(
        [executor], run_dir=shape.scratch, strategy="none", initialize_logging=NoopLogging()
    )
    command, noop = parsl.bash_app(lambda line: line), parsl.python_app(lambda: None)

    def run(work: str, tasks: int) -> None:
        line = " ".join(COMMANDS.get(work, ()))
        for future in [command(line) if line else noop() for _ in range(tasks)]:
            future.result()

    with parsl.load(config):
        while sum(one["worker_count"] for one in executor.connected_managers()) < (
            shape.nodes * shape.cores
        ):
            time.sleep(0.1)
        yield run


@contextmanager
def _parallel(shape: Shape) -> Iterator[Runner]:
    def run(work: str, tasks: int) -> None:
        options = ["--will-cite", "-N0", f"-j{shape.nodes * shape.cores}"]
        subprocess.run(["parallel", *options, *COMMANDS[work]], input=b"x\n" * tasks, check=True)

    yield run


def _hyperqueue_worker(server: Path, own: Path, cores: int) -> None:
    """Its package embeds a worker only beside a server, whose link then names the real one."""
    from hyperqueue import LocalCluster
    from hyperqueue.cluster import WorkerConfig

    cluster = LocalCluster(str(own))
    (own / "hq-current").unlink()
    (own / "hq-current").symlink_to((server / "hq-current").resolve())
    cluster.start_worker(WorkerConfig(cores))
    signal.pause()


@contextmanager
def _hyperqueue_cluster(shape: Shape) -> Iterator[Any]:
    """Each worker has a process, as in real use. In the server's they start half as many tasks."""
    from hyperqueue import LocalCluster

    scratch, context = Path(shape.scratch), multiprocessing.get_context("spawn")
    with LocalCluster(shape.scratch) as cluster, ExitStack() as workers:
        for number in range(shape.nodes):
            (own := scratch / f"worker{number}").mkdir()
            worker = context.Process(target=_hyperqueue_worker, args=(scratch, own, shape.cores))
            worker.start()
            workers.callback(worker.kill)
        yield cluster.client()


def _hyperqueue(shape: Shape, work: str, tasks: int) -> float:
    """Its client polls once a second, so tasks are timed by their output instead.

    That leaves out the way back to the client, in HyperQueue's favour.
    """
    from hyperqueue import Job
    from hyperqueue.ffi.protocol import ResourceRequest

    scratch = Path(shape.scratch)
    with _hyperqueue_cluster(shape) as client:
        warm_up, job = Job(default_workdir=shape.scratch), Job(default_workdir=shape.scratch)
        warm_up.program(["true"], resources=ResourceRequest(n_nodes=shape.nodes))
        client.wait_for_jobs([client.submit(warm_up)])
        if work == "one":
            os.mkfifo(scratch / "fifo")
            job.program(COMMANDS["true"], stdout="fifo", stderr=None)
            return round_trip_s(lambda: (client.submit(job), (scratch / "fifo").read_bytes()))
        resources = ResourceRequest(n_nodes=2) if work == "wide" else None
        for number in range(tasks):
            # Its manual advises against a file for each short task, so only a sample has one.
            is_timed = number % 16 == 0 or number >= tasks - shape.nodes * shape.cores
            stdout = f"{number}.out" if is_timed else None
            job.program(COMMANDS[work], stdout=stdout, stderr=None, resources=resources)
        began = time.time()
        client.wait_for_jobs([client.submit(job)])
        last_start = max(path.stat().st_mtime for path in scratch.glob("*.out"))
        return last_start + 0.1 * (work == "sleep") - began


def _main(peer: str, work: str, nodes: int, cores: int, tasks: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        shape = Shape(nodes, cores, scratch)
        if peer == "HyperQueue":
            return _hyperqueue(shape, work, tasks)
        with {"Dask": _dask, "Parsl": _parsl, "GNU parallel": _parallel}[peer](shape) as run:
            run("true", 4 * nodes * cores)
            if work == "one":
                return round_trip_s(lambda: run("true", 1))
            return timed(lambda: run(work, tasks))


if __name__ == "__main__":
    print(_main(*sys.argv[1:3], *map(int, sys.argv[3:])))
