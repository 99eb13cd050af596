"""Mixed work while a node is killed and replaced every minute: `python -m bench.soak [MINUTES]`.

It exits with an error if a result is lost or wrong, or a process is left. n0 is never killed, so
that a leak would show in it.
"""

import itertools
import operator
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import psutil

import matrix
from bench.harness import Cluster, own_bytes, up, wait_until

NODES, CORES = 5, 2
MB = 1e6


def _commands(cluster: Cluster) -> int:
    printed = cluster.run("run", "--name", "commands", "--array", "1-300", "sleep 0.05; echo {}")
    assert sorted(map(int, printed.split())) == list(range(1, 301))
    cluster.run("forget", "commands")
    return 300


def _ranks(cluster: Cluster) -> int:
    task = ("--ranks", 3, "--array", "1-10", "sleep 0.2; echo {}.$MATRIX_RANK")
    printed = cluster.run("run", "--name", "ranks", *task)
    assert sorted(printed.split()) == sorted(f"{n}.{r}" for n in range(1, 11) for r in range(3))
    cluster.run("forget", "ranks")
    return 10


def _functions(cluster: Cluster) -> int:
    with matrix.Executor(cluster.cwd / ".matrix") as pool:
        squares = [pool.submit(operator.mul, n, n) for n in range(2000)]
        total = pool.options(after=[pool.shell("sleep 3")]).submit(sum, squares)
        size = pool.submit(len, pool.submit(bytes, 1 << 20))
        assert (total.result(), size.result()) == (sum(n * n for n in range(2000)), 1 << 20)
    cluster.run("forget", pool.job)
    return 2004


def _replace_a_node(cluster: Cluster) -> subprocess.Popen[bytes]:
    victim = [node for node in cluster.json("nodes") if node["state"] == "up"][1]
    psutil.Process(victim["pid"]).kill()
    shutil.rmtree(victim["state_dir"], ignore_errors=True)
    command = [sys.executable, "-m", "matrix", "--dir", ".matrix", "node", "--cores", str(CORES)]
    return subprocess.Popen([*command, "--no-pin"], cwd=cluster.cwd, stderr=subprocess.DEVNULL)


def _processes(cluster: Cluster) -> list[psutil.Process]:
    """Daemons and launchers name the directory in their arguments, and tasks in a variable."""
    found = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        words = [
            *(process.info["cmdline"] or ()),
            (process.info["environ"] or {}).get("MATRIX_DIR"),
        ]
        if any(str(cluster.cwd) in (word or "") for word in words):
            found.append(process)
    return found


def soak(minutes: int) -> None:
    done: Counter[str] = Counter()
    over = threading.Event()
    joined = []

    def repeat(work: Callable[[Cluster], int]) -> None:
        while not over.is_set():
            done[work.__name__[1:]] += work(cluster)

    with up(NODES, CORES) as cluster, ThreadPoolExecutor() as users:
        survivor = cluster.daemons()[0]
        running = [users.submit(repeat, work) for work in (_commands, _ranks, _functions)]
        print(
            "| minute | tasks | n0's heap, MB | its descriptors | its launcher's MB | descriptors |"
        )
        try:
            for minute in range(1, minutes + 1):
                time.sleep(30)
                joined.append(_replace_a_node(cluster))
                time.sleep(30)
                pairs = ((own_bytes(p) / MB, p.num_fds()) for p in (survivor, *survivor.children()))
                cells = (minute, done.total(), *itertools.chain(*pairs))
                print("|", " | ".join(f"{cell:,.0f}" for cell in cells), "|", flush=True)
                if any(user.done() for user in running):
                    break
        finally:
            over.set()
        for user in running:
            user.result()
        states = Counter(node["state"] for node in cluster.json("nodes"))
        assert states == {"up": NODES, "lost": minutes}, states
    for process in joined:
        process.wait()
    wait_until(lambda: not _processes(cluster), 10)
    print(f"every result was right, and no process is left: {dict(done)}")


if __name__ == "__main__":
    soak(int(sys.argv[1]) if sys.argv[1:] else 20)
