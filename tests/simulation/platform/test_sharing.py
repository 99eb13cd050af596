"""Contention against SimGrid itself, which ElastiSim is built on."""

import json
import random
import subprocess
from pathlib import Path

import pytest

from tests.simulation.platform.support import cpu, io, job, platform, sending

SYSTEM_PYTHON = "/usr/bin/python3"
TOLERANCE = 1e-6

TRAFFIC = {
    "all_to_all": lambda i, j, n: True,
    "gather": lambda i, j, n: j == 0,
    "scatter": lambda i, j, n: i == 0,
    "master_worker": lambda i, j, n: 0 in (i, j),
    "ring": lambda i, j, n: (j - i) % n in (1, n - 1),
    "ring_clockwise": lambda i, j, n: (j - i) % n == 1,
    "ring_counter_clockwise": lambda i, j, n: (i - j) % n == 1,
    "matrix": lambda i, j, n: i * i + j,
}
WORKS = {
    "all_ranks": lambda i: True,
    "root_only": lambda i: i == 0,
    "even_ranks": lambda i: i % 2 == 0,
    "odd_ranks": lambda i: i % 2,
    "uniform": lambda i: True,
    "vector": lambda i: i + 1,
}


@pytest.fixture(scope="module", autouse=True)
def has_simgrid():
    command = [SYSTEM_PYTHON, "-I", "-c", "import simgrid"]
    if not Path(SYSTEM_PYTHON).exists() or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs Debian's python3-simgrid")


def spread(total, weights):
    return [total * weight / sum(weights) for weight in weights]


def parts(total, pattern, n):
    return spread(total * (n if pattern == "uniform" else 1), list(map(WORKS[pattern], range(n))))


def exchange(n, at, size, pattern, flops, work):
    """A job, and a function from its nodes to the same load as SimGrid's parallel tasks."""
    sizes = spread(size, [i != j and TRAFFIC[pattern](i, j, n) for i in range(n) for j in range(n)])
    amounts = parts(flops, work, n)
    traffic = sending(sizes if pattern == "matrix" else size, pattern)
    task = cpu(amounts if work == "vector" else flops, work, coupled=True, **traffic)
    return job(n, task, at=at), lambda nodes: [(at, nodes, amounts, sizes)]


def transfer(n, at, type, size, work):
    sizes = parts(size, work, n)
    way = [0, 0, 1, 0] if type == "pfs_read" else [0, 1, 0, 0]
    return job(n, io(type, sizes if work == "vector" else size, work), at=at), lambda nodes: [
        (at, [node, "pfs"], [0, 0], [each * part for each in way])
        for node, part in zip(nodes, sizes, strict=True)
        if part
    ]


@pytest.fixture
def compare(results, tmp_path):
    def both(on, *loads):
        run = results(*(job for job, _ in loads), on=on, allow_oversubscription=True)
        nodes = [
            [run.nodes[node] for node in change.taken] for change in run.changes if change.taken
        ]
        tasks = [tasks_on(each) for (_, tasks_on), each in zip(loads, nodes, strict=True)]
        script = Path(__file__).with_name("simgrid_ends.py")
        printed = subprocess.check_output(
            [SYSTEM_PYTHON, "-I", script, tmp_path / "platform.xml"],
            input=json.dumps([task for some in tasks for task in some]).encode(),
        )
        times = iter(json.loads(printed))
        theirs = [max(next(times) for _ in some) for some in tasks]
        assert [one.ended for one in run.outcomes] == pytest.approx(theirs, rel=TOLERANCE)

    return both


@pytest.mark.parametrize("pattern", TRAFFIC)
def test_each_matrix_pattern_shares_links_as_in_simgrid(compare, pattern):
    compare(
        platform(5, attributes='bb_bw="2GBps" bb_lat="20us"'),
        exchange(4, 0, 9e9, pattern, 0, "uniform"),
        exchange(3, 0.5, 5e9, pattern, 0, "uniform"),
        transfer(3, 1, "pfs_write", 4e9, "all_ranks"),
    )


@pytest.mark.parametrize("work", WORKS)
def test_each_vector_pattern_shares_processors_and_the_file_system_as_in_simgrid(compare, work):
    compare(
        platform(5),
        exchange(5, 0, 2e9, "ring", 6e9, work),
        transfer(4, 0, "pfs_read", 9e9, work),
        exchange(3, 0.5, 3e9, "gather", 4e9, work),
        transfer(5, 1, "pfs_read", 7e9, work),
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_random_mix_ends_as_in_simgrid(compare, seed):
    draw = random.Random(seed)

    def load(at):
        n, size, work = draw.randint(2, 5), draw.uniform(1e9, 2e10), draw.choice(list(WORKS))
        if draw.random() < 0.5:
            return transfer(n, at, draw.choice(["pfs_read", "pfs_write"]), size, work)
        return exchange(n, at, size, draw.choice(list(TRAFFIC)), draw.uniform(0, 5e9), work)

    # On the fastest links the TCP window binds.
    on = platform(6, draw.choice([1e9, 2.5e9, 12.5e9])).replace("3000000000.0Bps", "9GBps")
    compare(on, *map(load, sorted(draw.uniform(0, 2) for _ in range(5))))
