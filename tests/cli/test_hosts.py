"""Node names come with their hosts, which SLURMD_NODENAME makes differ on one machine."""

import csv
import io
import os
import re
import socket

import pytest

import matrix as package
from matrix.client import access
from matrix.client.history.samples import History
from matrix.cluster.diagnosis import with_logged_errors
from matrix.cluster.directory import Directory
from tests.cli.support import HELD, counts, release, started
from tests.conftest import Matrix

pytestmark = pytest.mark.slow

ODD = "=<b>\x1b[2J"


def on(host, matrix):
    return {"env": {**matrix.env, "SLURMD_NODENAME": host}}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Our n0 is Slurm's n1, and our n1 is Slurm's n3."""
    matrix = Matrix(tmp_path_factory.mktemp("pair"))
    matrix("up", "--local-nodes", 1, "--cores", 1, **on("n1", matrix))
    joined = matrix.start("node", "--cores", 1, **on("n3", matrix))
    matrix.until(lambda: len(matrix.json("nodes")) == 2)
    yield matrix
    matrix("down")
    joined.communicate()
    matrix.close()


def test_nodes_shows_slurms_names_beside_the_host_name(pair):
    name = socket.gethostname()
    found = [(node["host"], node["slurm_node"]) for node in pair.json("nodes")]
    assert found == [(name, "n1"), (name, "n3")]
    assert pair("nodes").stdout.splitlines()[2].split()[:3] == ["n1", name, "n3"]
    assert "The nodes are n0 (n1), n1 (n3)." in pair("drain", "n3", status=2).stderr


def test_running_and_waiting_tasks_have_their_hosts(pair):
    pair("submit", "--array", "1-3", HELD)
    pair.until(lambda: started(pair) == 2)
    pair.until(lambda: len(pair.json("tasks", "last", "--state", "running")) == 2)
    running = pair.json("tasks", "last", "--state", "running")
    assert sorted(task["nodes"] + task["hosts"] for task in running) == [["n0", "n1"], ["n1", "n3"]]
    [waiting] = pair.until(lambda: [row for row in pair.json("explain", "last") if row["nodes"]])
    [node], [host] = waiting["nodes"], waiting["hosts"]
    assert waiting["why"] == f"waiting on {node} for free cores"
    assert f"waiting on {node} ({host}) for free cores" in pair("explain", "last").stdout
    release(pair)
    pair("wait", "last")


def test_a_multi_node_failure_has_each_of_its_hosts(pair):
    said = pair("run", "--ranks", 2, "false", status=1).stderr
    assert "1 on n0 (n1)" in said
    assert "1 on n1 (n3)" in said
    [task] = pair.json("tasks", "last")
    assert dict(zip(task["nodes"], task["hosts"], strict=True)) == {"n0": "n1", "n1": "n3"}
    first = f"{task['nodes'][0]} ({task['hosts'][0]}) +1"
    pair.until(lambda: first in pair("top", "--interval", "1ms").stdout)
    assert [node["host"] for node in pair.json("top", "--interval", "1ms")] == ["n1", "n3"]


def test_an_executors_error_names_the_host(pair):
    with package.Executor(pair.dir) as pool:
        error = pool.submit(os._exit, 3).exception()
    assert re.search(r"on (n0 \(n1\)|n1 \(n3\)), in attempt 1", str(error))


def test_history_knows_the_hosts_that_will_run_the_next_tasks(pair):
    with access.require(Directory(pair.dir)) as session:
        assert History(session).recall(b"any").hosts == {"n1", "n3"}


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """A stopped cluster. Its n0 ran tasks 1 to 10 of job 1 on one host, and the rest on another."""
    matrix = Matrix(tmp_path_factory.mktemp("moved"))
    script = f"[ {{}} -le 10 ] || {{ {HELD}; }}; [ {{}} != 1 -a {{}} -le 20 ]"
    matrix("up", "--local-nodes", 1, "--cores", 1, **on("c3", matrix))
    matrix("submit", script, ":::", *range(1, 23))
    matrix.until(lambda: counts(matrix).get("succeeded") == 9)
    matrix("down")
    release(matrix)
    matrix("up", "--local-nodes", 1, "--cores", 1, **on(ODD, matrix))
    matrix("wait", 1, status=1)
    matrix("run", "--resume", script, ":::", *range(1, 12), status=1)
    matrix("down")
    yield matrix
    matrix.close()


def test_a_task_keeps_its_host_when_its_job_moves_or_is_resumed(moved):
    tasks = moved.json("tasks", 1)
    assert [task["nodes"] for task in tasks] == [["n0"]] * 22
    assert [task["hosts"] for task in tasks] == [["c3"]] * 10 + [[ODD]] * 12
    # Only task 1 ran again.
    assert [task["hosts"] for task in moved.json("tasks", 2)] == [[ODD], *[["c3"]] * 9, [ODD]]


def test_a_terminal_is_shown_both_hosts_as_text(moved):
    odd = r"=<b>\x1b[2J"
    lines = moved("tasks", 1).stdout.splitlines()
    assert [lines[index].split()[5:7] for index in (1, 22)] == [["n0", "c3"], ["n0", odd]]
    assert f"Failures by host: 2 on n0 ({odd}); 1 on n0 (c3)." in moved("wait", 1, status=1).stderr
    assert f"exit status 1  n0 ({odd}) +1" in moved("report", 1).stdout
    assert f"(attempt 1 on n0 ({odd}))" in moved("explain", 1, 22).stdout


def test_a_report_keeps_the_hosts_apart(moved):
    [report] = moved.json("report", 1, "--html", "page.html")
    assert (report["nodes"], report["cores"], report["hosts"]) == (1, 1, [ODD, "c3"])
    for task in report["slowest"]:
        assert task["hosts"] == ["c3" if task["index"] <= 10 else ODD]
    bands = re.findall(r">(n0[^<]*)</text>", (moved.cwd / "page.html").read_text())
    assert bands == ["n0 (c3)", r"n0 (=&lt;b&gt;\x1b[2J)"]
    heading, first, *_, last = csv.reader(io.StringIO(moved("report", 1, "--csv").stdout))
    assert (heading[13:15], first[14]) == (["max_rss_bytes", "hosts"], "c3")
    assert last[14] == r"'=<b>\x1b[2J"


def test_speed_is_learnt_by_host(moved):
    [row] = moved.json("explain", 1, 22)
    assert row["why"].startswith("exit status 1 (attempt 1 on n0)\n")
    assert row["estimate"]["host_speeds"].keys() == {"c3", ODD}
    assert row["estimate"]["node_speeds"] == {}


def test_a_daemons_complaint_names_its_host(moved):
    epoch = Directory(moved.dir).newest()
    with epoch.log("n0").open("a") as log:
        print(f"matrix: node n0 stopped: {epoch.store('n0')} is full", file=log)
    assert f"node n0 ({ODD}) stopped: {epoch.store('n0')} is full" in with_logged_errors(
        "down", epoch
    )
