"""Nodes, launchers and clients die or pause in mid-job. FULL_FAULTS=1 runs these at full size."""

import shutil

import pytest

from tests.conftest import until
from tests.faults.support import (
    SHORT_LEASE,
    await_death,
    await_eviction,
    daemons,
    epoch,
    kill,
    lines,
    tasks_of,
    view,
)

NODES = ["n0", "n1", "n2", "n3", "n4"]


def destroy(matrix, node):
    kill(daemons(matrix)[node])
    shutil.rmtree(epoch(matrix).store(node))


@pytest.mark.parametrize(
    "node", [NODES[0], *(pytest.param(node, marks=pytest.mark.slow) for node in NODES[1:])]
)
@pytest.mark.slow
def test_a_live_run_survives_the_loss_of_any_node_and_its_store(matrix, drill, node):
    drill.begin()
    drill.note_recorded()
    destroy(matrix, node)
    drill.finish(reruns_from=[node])
    await_eviction(matrix, node)
    states = {row["name"]: row["state"] for row in matrix.json("nodes")}
    assert states == dict.fromkeys(NODES, "up") | {node: "lost"}


@pytest.mark.slow
def test_a_second_node_may_die_once_the_copies_are_restored(matrix, drill):
    drill.begin()
    first, second = view(matrix).copies[1]  # Both copies of the job's record.
    for node in (first, second):
        drill.note_recorded()
        destroy(matrix, node)
        await_eviction(matrix, node)
    drill.finish(reruns_from=[first, second])


@pytest.mark.slow
def test_a_paused_node_loses_its_tasks_is_evicted_and_rejoins(matrix, drill):
    drill.begin()
    drill.await_gate(cores=10)
    drill.note_recorded()
    daemon = daemons(matrix)["n0"]
    daemon.suspend()
    tasks = tasks_of(daemon)
    await_eviction(matrix, "n0")
    await_death(tasks)
    daemon.resume()
    until(lambda: view(matrix).has("n0", 2), "n0 to rejoin")
    until(lambda: tasks_of(daemon), "n0 to run tasks again")
    assert len(drill.finish(reruns_from=["n0"])) >= 2


@pytest.mark.slow
def test_a_pause_of_the_whole_cluster_heals_by_itself(matrix, drill):
    drill.begin()
    drill.await_gate(cores=10)
    drill.note_recorded()
    paused = daemons(matrix).values()
    for daemon in paused:
        daemon.suspend()
    await_death([task for daemon in paused for task in tasks_of(daemon)])  # The leases ran out.
    for daemon in paused:
        daemon.resume()
    assert len(drill.finish(reruns_from=NODES)) == 10
    until(lambda: sorted(view(matrix).by_name) == NODES, "every node to be a member")


@pytest.mark.slow
def test_a_killed_launcher_is_replaced_and_its_node_stays(matrix, drill):
    drill.begin()
    drill.note_recorded()
    daemon = daemons(matrix)["n2"]
    kill(*daemon.children())
    until(lambda: tasks_of(daemon), "a new launcher to run tasks")
    drill.finish(reruns_from=["n2"])
    assert view(matrix).number == 1


@pytest.mark.slow
def test_a_job_outlives_its_killed_client(drill):
    drill.begin()
    drill.client.kill()
    drill.finish(has_client=False)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill daemon", "pause daemon", "kill launcher"])
def test_a_task_never_runs_beside_its_rerun(matrix, gate, fault):
    """Every process of an attempt holds its lock, also the grandchild in a session of its own."""
    matrix("up", "--local-nodes", 3, "--cores", 1, *SHORT_LEASE)
    script = """
        trap '' TERM HUP; exec 3> lock; flock -n 3 || echo beside >> overlaps
        setsid -fw sh -c 'echo $MATRIX_NODE >> starts; flock -s gate true'
    """
    matrix("submit", script)
    node = until(lambda: lines(matrix.cwd / "starts"))[-1]
    daemon = daemons(matrix)[node]
    if fault == "pause daemon":
        daemon.suspend()
    else:
        kill(*([daemon] if fault == "kill daemon" else daemon.children()))
    until(lambda: len(lines(matrix.cwd / "starts")) > 1, "the rerun")
    gate.open()
    matrix("wait", 1)
    assert lines(matrix.cwd / "overlaps") == []


@pytest.mark.slow
def test_a_task_that_kills_its_node_every_time_fails_and_the_rest_finish(matrix):
    matrix("up", "--local-nodes", 5, "--cores", 2)
    # A task's parent is a launcher, and the launcher's parent is the daemon.
    script = """
        if (({} == 7)); then read -r _ _ _ daemon _ < /proc/$PPID/stat; kill -9 $daemon; sleep 60
        fi
    """
    matrix("run", "--array", "1-40", script, status=1)
    ends = {task["index"]: (task["state"], task["reason"]) for task in matrix.json("tasks", 1)}
    assert ends == dict.fromkeys(range(1, 41), ("succeeded", None)) | {7: ("failed", "node-lost")}
    assert sum(node["state"] == "up" for node in matrix.json("nodes")) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("node", NODES[:2])
def test_of_two_nodes_either_goes_on_without_the_other_and_its_store(matrix, drill, node):
    drill.begin(nodes=2)
    drill.note_recorded()
    destroy(matrix, node)
    drill.finish(reruns_from=[node])
