"""Durable jobs, on hosts that share no file system and in one allocation after another."""

import shlex
import sys

import pytest

from tests.conftest import until
from tests.deploy.campaign import Campaign
from tests.deploy.test_private_values import copies, lose
from tests.faults.support import kill, lines

pytestmark = pytest.mark.slow

SWEEP = """
import fcntl, os, sys
import matrix

def note(word):
    with open("starts", "a") as file:
        print(word, file=file)

def make(seed, size):
    note(f"make{seed}")
    return bytes([seed]) * size

def add(*parts):
    note("add")
    with open("gate") as gate:
        fcntl.flock(gate, fcntl.LOCK_SH)
    assert not os.path.exists("broken")
    return sum(map(sum, parts)) // 100_000

def gather(*parts):
    return matrix.current_executor().submit(add, *parts).result()

if __name__ == "__main__":
    with matrix.Executor(name="sweep", resume=True) as pool:
        made = [pool.submit(make, n, size) for n, size in enumerate([100_000, *[500_000] * 5], 1)]
        print(pool.submit(gather, bytes([int(sys.argv[1])]) * 300_000, *made).result())
"""
LOAD = "import matrix; print([len(r) if len(a) == 2 else r for a, _, r in matrix.load('sweep')])"
MADE = [100_000, *[500_000] * 5]
PYTHON = shlex.quote(sys.executable)


@pytest.fixture
def starts(matrix):
    (matrix.cwd / "sweep.py").write_text(SWEEP)
    return lambda: sorted(lines(matrix.cwd / "starts"))


def once_each_but(adds):
    return ["add"] * adds + [f"make{seed}" for seed in range(1, 7)]


def loaded(box):
    return box.run(f"{PYTHON} -c {shlex.quote(LOAD)}")


def await_recorded(client, starts):
    """Until `add` waits at the gate, and no other result could be lost."""
    until(lambda: "add" in starts() and client.json("status", 1)[0]["succeeded"] == 6)


@pytest.mark.parametrize("end", ["down", "kill"])
def test_values_come_home_and_serve_other_hosts_with_no_client(matrix, hosts, gate, starts, end):
    hosts.make_private()
    hosts("up", "--hosts", "host[1-2]", "--cores", 1)
    hosts.head.run(f"{PYTHON} sweep.py 1 &> /dev/null &")
    await_recorded(hosts, starts)
    kill(*hosts.head.processes("sweep.py"))
    if end == "down":
        hosts("down")
    else:
        kill(*(one for host in hosts.hosts for one in host.processes(other_than="sshd")))
    assert loaded(hosts.head) == str(MADE)
    assert not copies(hosts.hosts)
    twice = copies([hosts.head] * 2)

    hosts("up", "--hosts", "host3,host2", "--cores", 1, "--lease", "2s")
    hosts("hold", 1)
    until(lambda: copies(hosts.hosts) >= twice, "two copies of each file")
    lose(hosts.hosts[1])
    hosts("release", 1)
    gate.open()
    hosts("wait", 1)
    assert loaded(hosts.head) == str([*MADE, 104])
    assert [word for word in starts() if word != "add"] == once_each_but(0)


def test_a_finished_jobs_values_go_out_only_for_more_work(matrix, hosts, gate, starts):
    def restart():
        hosts("down")
        hosts("up", "--hosts", "host[2-3]", "--cores", 1)

    hosts.make_private()
    hosts("up", "--hosts", "host[1-3]", "--cores", 1)
    gate.open()
    (matrix.cwd / "broken").touch()
    assert "AssertionError" in hosts.head.run(f"! {PYTHON} sweep.py 1 2>&1")
    hosts("wait", 1, status=1)
    (matrix.cwd / "broken").unlink()
    restart()
    hosts("retry", 1)
    hosts("wait", 1)
    restart()
    assert hosts.head.run(f"{PYTHON} sweep.py 1") == "104"
    assert len(copies(hosts.hosts)) == 0
    assert hosts.head.run(f"{PYTHON} sweep.py 2") == "107"
    assert [word for word in starts() if word != "add"] == once_each_but(0)

    hosts("forget", 1)
    assert not copies([hosts.head, *hosts.hosts])


def test_a_job_goes_on_in_other_allocations(matrix, slurm, gate, starts):
    client = Campaign(matrix, slurm)
    for adds, command in enumerate([f"{PYTHON} sweep.py 1"] * 2 + ["matrix up; matrix wait 1"], 1):
        job = slurm.submit(command, "-w", "a,b" if adds == 1 else "c")
        until(lambda: starts() == once_each_but(adds))  # noqa: B023 - it is called at once
        slurm.run(f"scancel {job}")
        slurm.finish(job)
        until(lambda: not slurm.processes("matrix."), "the allocation's processes to end")
        assert matrix.json("status", 1, **slurm.options)[0]["failed"] == 0

    gate.open()
    client("alloc", "add", "slurm", "--time", "10m", "--max-nodes", 1, "--idle", "2s")
    client("wait", 1)
    assert loaded(slurm) == str([*MADE, 104])
    assert starts() == once_each_but(4)


def test_a_policy_finishes_a_job_whose_script_has_gone(matrix, slurm, gate, starts):
    client = Campaign(matrix, slurm)
    client("alloc", "add", "slurm", "--time", "10m", "--max-nodes", 1, "--idle", "2s")
    slurm.run(f"{PYTHON} sweep.py 1 &> /dev/null &")
    until(lambda: client.jobs(), "a request")
    until(lambda: matrix.json("status", 1, **slurm.options)[0]["total"] >= 7)
    kill(*slurm.processes("sweep.py"))
    until(lambda: starts() == once_each_but(1))
    slurm.run(f"scancel {client.jobs('RUNNING')[0]}")
    until(lambda: starts() == once_each_but(2))
    gate.open()
    until(lambda: not client.jobs(), "an empty queue")
    assert loaded(slurm) == str([*MADE, 104])
