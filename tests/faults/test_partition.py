"""Hosts in network namespaces of their own, joined by a bridge that reaches nothing else."""

import subprocess

import pytest

from tests.conftest import PATIENCE_S, until
from tests.faults.support import (
    await_death,
    await_eviction,
    daemons,
    epoch,
    lines,
    python_under,
    skip_unless_allowed,
    tasks_of,
    view,
)

CUT = """
table inet cut {
    chain arriving { type filter hook input priority 0; iifname "eth0" drop; }
    chain leaving { type filter hook output priority 0; oifname "eth0" drop; }
}
"""


class Namespace:
    """Lasts as long as a process that waits for its standard input to close."""

    def __init__(self, *create):
        self._holder = subprocess.Popen(
            [*create, "sh", "-c", "echo; read _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline()
        self.pid = self._holder.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--preserve-credentials", "-U", "-n", "-u"]

    def run(self, script, input=""):
        subprocess.run([*self.enter, "sh", "-ec", script], input=input, text=True, check=True)

    def close(self):
        self._holder.communicate()


@pytest.fixture
def hosts(matrix):
    create = ("unshare", "--map-root-user", "--net", "--uts")
    probe = "ip link add bridge0 type bridge; ip link add type veth; nft add table inet cut"
    skip_unless_allowed(*create, "sh", "-ec", f"{probe}; nsenter --version")
    switch = Namespace(*create)
    switch.run("ip link add bridge0 up type bridge")
    hosts = [Namespace(*switch.enter, "unshare", "--net", "--uts") for _ in range(3)]
    for number, host in enumerate(hosts):
        host.address = f"192.0.2.{number + 1}"
        switch.run(
            f"ip link add port{number} up master bridge0 type veth peer name eth0 netns {host.pid}"
        )
        host.run(
            f"hostname host{number}; ip link set lo up; ip link set eth0 up; "
            f"ip address add {host.address}/24 dev eth0"
        )
        host.options = python_under(matrix.cwd / f"on-host{number}", *host.enter)
    yield hosts
    for namespace in (*hosts, switch):
        namespace.close()


@pytest.mark.slow
def test_a_minority_stops_its_tasks_the_majority_finishes_and_they_reunite(matrix, gate, hosts):
    minority, *majority = hosts
    matrix("up", "--cores", 1, "--listen", minority.address, **minority.options)
    for count, host in enumerate(majority, 2):
        matrix.start("node", "--cores", 1, "--listen", host.address, **host.options)
        until(lambda count=count: len(view(matrix).members) == count, "a node to join")
    until(lambda: view(matrix).is_protected and not any(view(matrix).learners), "the copies")
    script = "echo {} $MATRIX_NODE >> starts; flock -s gate true; echo {}"
    client = matrix.start("run", "--array", "1-30", script, **majority[0].options)
    until(lambda: len(lines(matrix.cwd / "starts")) == 3, "a task on each host")
    [cut_off] = [line.split()[0] for line in lines(matrix.cwd / "starts") if line.endswith("n0")]
    tasks = tasks_of(daemons(matrix)["n0"])

    minority.run("nft -f -", CUT)
    await_death(tasks)
    log = epoch(matrix).log("n0")
    until(lambda: "cannot reach a majority" in log.read_text(), "the minority to say why")
    await_eviction(matrix, "n0")
    gate.open()
    printed, said = client.communicate(timeout=PATIENCE_S)
    assert client.returncode == 0, said
    assert sorted(map(int, printed.split())) == list(range(1, 31))
    starts = [line.split() for line in lines(matrix.cwd / "starts")]
    assert sorted(int(index) for index, _ in starts) == sorted([*range(1, 31), int(cut_off)])
    assert [index for index, node in starts if node == "n0"] == [cut_off]

    minority.run("nft delete table inet cut")
    until(lambda: view(matrix).has("n0", 2), "the minority to rejoin")
    everywhere = matrix("run", "--nodes", 3, "printenv", "MATRIX_NODE", **minority.options)
    assert sorted(everywhere.stdout.split()) == ["n0", "n1", "n2"]
    matrix("down", **majority[1].options)
    await_death(list(daemons(matrix).values()))
