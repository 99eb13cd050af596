"""Over real sshds, on three hosts in network namespaces."""

import re
import sys
from pathlib import Path

import pytest

from tests.conftest import PATIENCE_S, until
from tests.faults.support import kill, lines

pytestmark = pytest.mark.slow

DEPLOY = Path(__file__).parents[2] / "deploy"
UP = ("up", "--hosts", "host[1-3]", "--cores", 1)
BLOCKED = "echo {} >> starts; flock -s gate true; echo {}"
LARGE = "".join(f"{n}\n" for n in range(1, 20001))


def test_hosts_with_private_parts_run_a_job_and_everything_is_fetched_back(matrix, hosts, gate):
    hosts.make_private()
    (matrix.cwd / "hostfile").write_text("host1\nhost[2-3]\n")
    hosts.head.run(f"{DEPLOY}/start.sh hostfile --cores 1")
    assert [node["host"] for node in hosts.json("nodes")] == ["host1", "host2", "host3"]
    assert not list(matrix.dir.glob("epochs/1/n?"))
    assert sorted(hosts("run", "--nodes", 3, "hostname").stdout.split()) == [
        host.name for host in hosts.hosts
    ]
    assert hosts("run", "--nodes", 3, "seq 20000").stdout == LARGE * 3
    hosts("run", "--quiet", "seq 20000; : {}", ":::", "kept")
    hosts("run", "--quiet", "seq 20000; : {}", ":::", "forgotten")
    hosts("forget", 4)
    program = (
        "import matrix\n"
        "with matrix.Executor() as pool:\n"
        "    print(pool.submit(len, pool.submit(bytes, 99999)).result())"
    )
    assert hosts.head.run(f"{sys.executable} -c '{program}'") == "99999"
    hosts("submit", "--array", "1-6", BLOCKED)
    until(lambda: len(lines(matrix.cwd / "starts")) == 3, "a task on each host")
    assert "granted by" in hosts("story", "last", 1).stdout

    hosts.head.run(f"{DEPLOY}/stop.sh")
    assert hosts("story", "last", "1-6").stdout.count("killed: the node is stopping") == 3
    assert not hosts.left_running()
    assert [host.run("ls -A .matrix") for host in hosts.hosts] == ["", "", ""]
    assert (matrix.dir / "key").read_text().strip() not in hosts.ssh_log.read_text()
    assert {node["state"] for node in hosts.json("nodes")} == {"left"}
    assert hosts("logs", 3).stdout == LARGE
    assert not (matrix.dir / "output/4").exists()

    gate.open()
    assert "continuing 1 job" in hosts("up", "--hosts", "host3,host2").stderr
    hosts("wait", 6)
    assert hosts("logs", 6).stdout.split() == list("123456")
    hosts("down")


def test_private_hosts_are_not_taken_for_dead_until_they_are_seen_to_be(matrix, hosts, gate):
    hosts.make_private()
    hosts(*UP)
    hosts("run", "true")
    hosts("submit", "--array", "1-3", BLOCKED)
    until(lambda: len(lines(matrix.cwd / "starts")) == 3, "a task on each host")
    kill(*hosts.left_running())
    hosts.hosts[1].run("mv .matrix/part-* .matrix/mislaid")
    [sshd] = hosts.hosts[2].processes("sshd_config")
    kill(sshd)

    said = hosts("up", status=3).stderr
    assert "host3: ssh: connect to host 192.0.2.13" in said
    assert "--accept-loss" in said
    hosts.hosts[1].run(f"mv .matrix/mislaid {re.search('host2: (.*) is gone', said)[1]}")
    gate.open()
    hosts("up", "--accept-loss")
    hosts("wait", 2)
    assert [job["total"] for job in hosts.json("status")] == [1, 3]
    hosts("down")


def test_a_job_and_its_cluster_outlive_a_private_host(matrix, hosts, gate):
    hosts.make_private()
    hosts(*UP, "--lease", "2s")
    client = matrix.start("run", "--array", "1-6", BLOCKED, **hosts.head.options)
    until(lambda: len(lines(matrix.cwd / "starts")) == 3, "a task on each host")
    kill(*hosts.hosts[0].processes())
    gate.open()
    assert sorted(client.communicate(timeout=PATIENCE_S)[0].split()) == list("123456")
    assert [node["state"] for node in hosts.json("nodes")] == ["lost", "up", "up"]
    assert "n0's files are left in host1:" in hosts("down").stderr
    assert hosts("logs", 1).stdout.split() == list("123456")


def test_hosts_that_share_the_directory_need_no_ssh_once_they_are_up(matrix, hosts):
    hosts(*UP, "--stores", matrix.cwd / "disk")
    assert len(lines(hosts.ssh_log)) == 3
    assert hosts("run", "--nodes", 3, "seq 20000").stdout == LARGE * 3
    hosts("down")
    until(lambda: not hosts.left_running(), "the daemons to exit")
    assert hosts("logs", 1).stdout == LARGE * 3
    assert len(lines(hosts.ssh_log)) == 3


def test_a_start_that_fails_says_why_and_leaves_nothing(matrix, hosts):
    said = hosts(*UP, "--listen", "docker0", status=3).stderr
    assert "node n0 on host1 has no address" in said
    assert "203.0.113.1: from here: network is unreachable; from host2:" in said

    hosts.hosts[1].run(f"mount -t tmpfs none {Path(sys.executable).parent}")
    said = hosts(*UP, status=3).stderr
    assert "node n1 on host2 did not start" in said
    assert "No such file or directory" in said
    until(lambda: not hosts.left_running(), "the daemons to exit")


def test_work_on_several_hosts_shares_a_queue_with_no_options(matrix, hosts, gate):
    hosts("submit", "--queue", "--array", "1-2", "hostname >> starts; flock -s gate true")
    workers = []
    for count, host in enumerate(hosts.hosts[:2], 1):
        work = ("work", "--idle", "5s", "--cores", 1)
        workers.append(matrix.start(*work, **host.options))
        until(lambda: len(lines(matrix.cwd / "starts")) == count)  # noqa: B023 - used at once
    gate.open()
    assert [worker.wait(PATIENCE_S) for worker in workers] == [0, 0]
    assert lines(matrix.cwd / "starts") == ["host1", "host2"]


def test_tail_reads_hosts_that_share_no_file_system(matrix, hosts, gate):
    hosts.make_private()
    hosts(*UP)
    script = "seq 300000; hostname; hostname >&2; echo {} >> starts; flock -s gate true"
    hosts("submit", "--array", "1-3", "--stderr", ".matrix/err.{}", script)
    until(lambda: len(lines(matrix.cwd / "starts")) == 3, "a task on each host")
    assert not list(matrix.dir.glob("err.*"))
    names = [host.name for host in hosts.hosts]
    kept = hosts.json("tail", 1, "--lines", 150_001)
    assert sorted(row["stdout"].split()[-1] for row in kept) == names
    assert {row["stdout"].split()[0] for row in kept} == {"150001"}
    assert sorted(row["stderr"].strip() for row in hosts.json("tail", 1, "--stderr")) == names
    hosts("down")
