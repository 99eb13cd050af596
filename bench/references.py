"""What MATRIX is compared with."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def spawn_rate(tasks: int, processes: int) -> float:
    """The limit: so many processes that do nothing but start /bin/true and wait for it."""
    loops = [
        multiprocessing.Process(target=_spawn, args=(tasks // processes,)) for _ in range(processes)
    ]
    began = time.perf_counter()
    for loop in loops:
        loop.start()
    for loop in loops:
        loop.join()
    return tasks / (time.perf_counter() - began)


def _spawn(count: int) -> None:
    environment = dict(os.environb)
    for _ in range(count):
        os.waitpid(os.posix_spawn("/bin/true", ["true"], environment), 0)


def hyperqueue_rate(tasks: int, workers: int, cores: int) -> float:
    """Two-node `sleep 0` tasks a second. It listens everywhere, so it gets only loopback."""
    isolated = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-c"]
    script = 'ip link set lo up && hostname localhost && exec "$@"'
    command = [sys.executable, __file__, str(tasks), str(workers), str(cores)]
    done = subprocess.run(
        [*isolated, script, "sh", *command], capture_output=True, check=True, timeout=600
    )
    return float(done.stdout.split()[-1])


def _hyperqueue(tasks: int, workers: int, cores: int) -> float:
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig
    from hyperqueue.ffi.protocol import ResourceRequest

    with tempfile.TemporaryDirectory() as scratch, LocalCluster(scratch) as cluster:
        for _ in range(workers):
            cluster.start_worker(WorkerConfig(cores))
        client = cluster.client()
        warm_up, job = Job(default_workdir=scratch), Job(default_workdir=scratch)
        warm_up.program(["true"], resources=ResourceRequest(n_nodes=workers))
        client.wait_for_jobs([client.submit(warm_up)])
        for number in range(tasks):
            job.program(
                ["sleep", "0"], stdout=f"{number}.out", resources=ResourceRequest(n_nodes=2)
            )
        began = time.time()
        client.wait_for_jobs([client.submit(job)])
        # Its client polls once a second, so the clock stops when the last task started instead.
        return tasks / (max(path.stat().st_mtime for path in Path(scratch).glob("*.out")) - began)


if __name__ == "__main__":
    print(_hyperqueue(*map(int, sys.argv[1:])))
