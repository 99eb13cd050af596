"""An executor's large values, on three hosts that share no file system."""

import subprocess
from ast import literal_eval
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from tests.conftest import until
from tests.deploy.beds import require
from tests.faults.support import kill, view

pytestmark = pytest.mark.slow

LISTENER = """
import glob, socket, sys, time
import numpy as np, matrix

def make(seed, megabytes=2):
    return np.full(megabytes << 17, float(seed))

def add(*arrays):
    return sum(arrays)

def once_all_run(hosts, function, *arguments):
    open(f"running-on-{socket.gethostname()}", "w").close()
    while len(glob.glob("running-on-*")) < hosts:
        time.sleep(0.02)
    return function(*arguments)

def on_every_host(seeds):
    made = [pool.submit(once_all_run, 3, make, seed) for seed in seeds]
    assert not any(future.exception() for future in made)
    return made

def large_on(host):
    return make(1, 32) if socket.gethostname() == host else None

def only_value(array):
    [value] = np.unique(array)
    return float(value)

pool = matrix.Executor()
for line in sys.stdin:
    *statements, answer = line.split(";;")
    exec("\\n".join(map(str.strip, statements)))
    print(repr(eval(answer)), flush=True)
"""

SNIFFER = """
import socket
wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
wire.setsockopt(socket.SOL_SOCKET, 33, 256 << 20)  # SO_RCVBUFFORCE
print(flush=True)
seen = plain = 0
while b"the last words" not in (packet := wire.recv(1 << 17)):
    seen, plain = seen + len(packet), plain + packet.count(b"top secret")
print(seen, plain)
"""


def python_on(matrix, box, program):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([box.options["executable"], "-c", program], env=matrix.env, **pipes)


@pytest.fixture
def start(matrix, hosts):
    """Returns a function that has the client run statements, and gives the last one's value."""
    pytest.importorskip("numpy")
    clients = []

    def start(*options, names="host[1-3]", private=None):
        hosts.make_private(private)
        hosts("up", "--hosts", names, "--cores", 1, *options)
        clients.append(client := python_on(matrix, hosts.head, LISTENER))

        def run(*statements):
            print(";;".join(statements), file=client.stdin, flush=True)
            return literal_eval(client.stdout.readline())

        return run

    yield start
    for client in clients:
        with client:
            client.kill()


def files_on(host):
    return host.run("find .matrix -path '*/values/*' -type f -printf '%f\\n'").split()


def copies(hosts):
    return Counter(name for host in hosts for name in files_on(host))


def lose(host):
    kill(*host.processes())
    host.run("rm -r .matrix/*")


def test_arrays_pass_between_hosts_and_their_space_is_given_back(matrix, hosts, start):
    run = start()
    assert run("made = on_every_host(range(12))", "len(made)") == 12
    kept = until(lambda: set((found := copies(hosts.hosts)).values()) == {2} and found)
    assert len(kept) == 12
    assert len({name.partition("-")[0] for name in kept}) == 3
    assert not list(matrix.dir.glob("values/*/*"))

    assert run("total = pool.submit(add, make(100), *made)", "only_value(total.result())") == 166
    assert {host.run("find .matrix/part-*/values -perm /077") for host in hosts.hosts} == {""}
    until(lambda: hosts.json("report", 1)[0]["moved_bytes"] > 4 << 20)
    assert "Data moved" in hosts("report", 1).stdout
    assert "MOVED/S" in hosts("top", "--interval", "0.1s").stdout

    run("del made", "0")
    until(lambda: not copies(hosts.hosts).keys() & kept.keys(), "dropped futures' files to go")
    assert run("last = pool.submit(make, 7)", "pool.shutdown()", "only_value(last.result())") == 7
    until(lambda: not copies(hosts.hosts), "the closed executor's files to go")
    hosts("down")
    assert not list(matrix.dir.glob("values/*/*"))


def test_every_future_is_right_after_two_hosts_are_lost_with_their_disks(matrix, hosts, start):
    run = start("--lease", "2s", names="host3,host2,host1")  # Of two nodes, the first is a quorum.
    run("made = on_every_host(range(20))", "0")
    made = until(lambda: set((found := copies(hosts.hosts)).values()) == {2} and found)

    lose(hosts.hosts[0])
    repaired = dict.fromkeys(made, 2)
    until(lambda: copies(hosts.hosts) == repaired, "the repair")
    until(lambda: hosts("nodes") and len((last := view(matrix)).members) == 2 and last.is_protected)
    lose(hosts.hosts[1])
    assert run("[only_value(future.result()) for future in made]") == list(range(20))
    assert run("only_value(pool.submit(add, *made).result())") == 190


def test_a_graph_is_right_though_a_host_is_lost_in_the_middle_of_it(hosts, start):
    run = start("--lease", "2s")
    run(
        "level = [pool.submit(make, n, 8) for n in range(32)]",
        "first = level[0]",
        "while level[1:]: level = [pool.submit(add, *two) for two in zip(*[iter(level)] * 2)]",
        "0",
    )
    until(lambda: files_on(hosts.hosts[2]))
    lose(hosts.hosts[2])
    assert run("only_value(level[0].result()), only_value(first.result())") == (496, 0)


def test_nodes_that_drain_hand_their_values_over(hosts, start):
    run = start()
    run("made = on_every_host(range(12))", "0")
    for number in 0, 1:
        hosts("drain", f"n{number}")
        assert len(files_on(hosts.hosts[2])) == 12
        lose(hosts.hosts[number])
    assert run("[only_value(future.result()) for future in made]") == list(range(12))
    assert run("only_value(pool.submit(add, make(100), *made).result())") == 166


def test_a_node_that_was_evicted_gives_up_what_was_dropped_meanwhile(hosts, start):
    run = start("--lease", "2s")
    run("made = on_every_host(range(12))", "0")
    assert files_on(hosts.hosts[2])
    for process in (paused := hosts.hosts[2].processes(other_than="sshd")):
        process.suspend()
    until(lambda: hosts.json("nodes")[2]["state"] == "lost")
    run("del made", "0")
    until(lambda: not copies(hosts.hosts[:2]))
    for process in paused:
        with suppress(psutil.NoSuchProcess):  # Its launcher has woken with no lease, and killed it.
            process.resume()
    until(lambda: not copies(hosts.hosts), "the node that rejoins to hear of the removals")


def test_hosts_that_see_the_directory_keep_their_second_copies_on_one_that_does_not(hosts, start):
    run = start(private=hosts.hosts[2:])
    run("made = on_every_host(range(12))", "0")
    assert len(files_on(hosts.head)) == len(files_on(hosts.hosts[2])) == 12
    assert run("only_value(pool.submit(add, make(100), *made).result())") == 166
    run("pool.shutdown()")


def test_values_are_encrypted_on_the_wire(matrix, hosts, start):
    run = start()
    with python_on(matrix, hosts.head, SNIFFER) as sniffer:
        sniffer.stdout.readline()
        echo = "pool.submit(bytes.title, b'top secret ' * 200_000)"
        assert run(f"len(pool.submit(bytes.lower, {echo}).result())") == 2_200_000
        hosts.hosts[0].run("echo the last words > /dev/udp/192.0.2.1/9")
        seen, plain = map(int, sniffer.stdout.readline().split())
    assert seen > 4 * 2_200_000
    assert plain == 0


def test_a_peers_full_disk_fails_the_task_and_no_node(hosts, start):
    run = start(names="host[1-2]")
    hosts.hosts[1].run("mount -o remount,size=40m .matrix")
    run("calls = [pool.submit(once_all_run, 2, large_on, 'host1') for _ in range(4)]", "0")
    errors = run("[str(call.exception()) for call in calls if call.exception()]")
    assert errors
    assert all("n1 on host2 could not take a copy: No space left on device" in e for e in errors)
    until(lambda: not copies(hosts.hosts))
    assert run("only_value(pool.submit(make, 3).result())") == 3
    assert [node["state"] for node in hosts.json("nodes")] == ["up", "up"]


@pytest.mark.skipif(psutil.virtual_memory().available < 8 << 30, reason="it needs 8G of memory")
def test_no_lease_is_lost_while_gigabytes_move(matrix, hosts, start):
    run = start("--lease", "2s")
    assert run("big = pool.submit(make, 5, 1024)", "float(big.result()[-1])") == 5
    assert list(copies(hosts.hosts).values()) == [2]
    run("del big", "pool.shutdown()")
    assert [node["state"] for node in hosts.json("nodes")] == ["up"] * 3
    assert hosts.json("tasks", 1)[0]["attempts"] == 1
    hosts("down")
    logs = "".join(log.read_text() for log in matrix.dir.glob("epochs/1/n*.log"))
    assert "evicted" not in logs
    assert "majority" not in logs


def test_a_result_is_recorded_though_the_node_that_was_taking_its_copy_is_lost(hosts, start):
    require("tc")
    run = start("--lease", "2s")
    for number in 1, 2, 3:
        hosts.head.run(f"tc qdisc add dev port{number} root tbf rate 10mbit burst 64k latency 20ms")
    run("big = pool.submit(make, 5, 16)", "0")
    [taker] = until(lambda: [h for h in hosts.hosts if any("." in name for name in files_on(h))])
    lose(taker)
    hosts.head.run("for n in 1 2 3; do tc qdisc del dev port$n root; done")
    assert run("big.exception()") is None
    assert list(copies(hosts.hosts).values()) == [2]
    assert run("only_value(big.result())") == 5


def test_after_down_a_value_that_was_never_fetched_can_still_be_read(hosts, start):
    run = start()
    run("read, unread = pool.submit(make, 1), pool.submit(make, 2)", "unread.exception()")
    assert run("only_value(read.result())") == 1
    hosts("down")
    assert run("only_value(unread.result())") == 2
    assert run("only_value(read.result())") == 1


def test_a_killed_clients_values_are_deleted(hosts, start):
    run = start()
    run("made = on_every_host(range(6))", "0")
    assert copies(hosts.hosts)
    hosts.head.run(f"kill -KILL {run('import os', 'os.getpid()')}")
    until(lambda: not copies(hosts.hosts))


def test_values_that_were_left_go_with_forget_or_at_the_next_start(matrix, hosts):
    hosts.make_private()
    hosts("up", "--hosts", "host[1-3]")
    hosts("run", "true")
    for job in 1, 2:
        for host in hosts.hosts:
            host.run(f"cd .matrix/part-*; mkdir -p values/{job}; touch values/{job}/n0-{job}")
    hosts("forget", 1)
    assert copies(hosts.hosts) == {"n0-2": 3}
    hosts("down")
    assert not copies(hosts.hosts)
    assert [path.name for path in matrix.dir.glob("values/*/*")] == ["n0-2"]
    hosts("up", "--hosts", "host[1-3]")
    assert not list(matrix.dir.glob("values/*"))


def test_the_large_result_of_ranks_has_two_copies_and_its_parts_have_none(hosts, start):
    run = start()
    run("ranks = pool.options(ranks=2, launch='rank')", "0")
    run("made = [ranks.submit(make, seed) for seed in range(6)]", "0")
    assert run("[repr(one.exception()) for one in made]") == ["None"] * 6
    until(lambda: list(copies(hosts.hosts).values()) == [2] * 6)
    lose(hosts.hosts[2])
    values = run("[list(map(only_value, one.result())) for one in made]")
    assert values == [[seed, seed] for seed in range(6)]
