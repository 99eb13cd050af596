"""Nodes join and leave on purpose, in mid-job."""

import pytest

from matrix.cluster.directory import Directory
from tests.conftest import PATIENCE_S, until
from tests.faults.support import (
    SHORT_LEASE,
    await_death,
    await_members,
    daemons,
    epoch,
    family,
    on_host,
    view,
)


@pytest.mark.slow
def test_no_task_runs_twice_when_a_node_joins_and_another_drains(matrix, drill):
    drill.begin(nodes=3)
    joiner = matrix.start("node", "--cores", 2)
    until(lambda: any("n3" in nodes for nodes in drill.starts().values()), "a task on the joiner")
    leaver = view(matrix).copies[1][0]
    drill.await_gate(cores=8)
    processes = family([daemons(matrix)[leaver]])
    drain = matrix.start("drain", leaver)
    until(lambda: view(matrix).by_name[leaver].draining, "the drain to begin")
    drill.finish()
    assert drain.wait(PATIENCE_S) == 0
    await_death(processes)
    assert {row["name"]: row["state"] for row in matrix.json("nodes")}[leaver] == "left"
    matrix("down")
    _, said = joiner.communicate(timeout=PATIENCE_S)
    assert joiner.returncode == 0, said


@pytest.mark.slow
def test_a_node_on_another_host_must_say_where_it_listens(matrix):
    elsewhere = on_host(matrix, "elsewhere")
    matrix("up")
    assert "--listen" in matrix("node", status=3, **elsewhere).stderr
    assert epoch(matrix).view().number == 1


@pytest.mark.slow
def test_a_foreground_node_says_each_thing_once_on_its_terminal_and_once_in_its_log(matrix):
    matrix("up", "--cores", 1, *SHORT_LEASE)
    joiner = matrix.start("node", "--cores", 1)
    await_members(matrix, ["n0", "n1"])
    old = epoch(matrix)
    daemon = daemons(matrix)["n1"]
    daemon.suspend()
    await_members(matrix, ["n0"])
    daemon.resume()
    until(lambda: "was evicted" in old.log("n1").read_text(), "its warning")
    Directory(matrix.dir).create_epoch(old)
    _, said = joiner.communicate(timeout=PATIENCE_S)
    assert joiner.returncode == 3
    for text in (said, old.log("n1").read_text()):
        assert text.count("has a newer cluster") == 1
        assert text.count("was evicted") == 1
