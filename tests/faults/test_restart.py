"""Every process is killed, and `matrix up` continues. FULL_FAULTS=1 runs these at full size."""

import shutil

import pytest

from tests.conftest import PATIENCE_S
from tests.faults.support import SHORT_LEASE, epoch, kill_everything, lines, on_host, view

pytestmark = pytest.mark.slow

NODES = ["n0", "n1", "n2", "n3", "n4"]


@pytest.mark.parametrize("nodes", [6, 1])
def test_work_continues_on_another_number_of_nodes(matrix, drill, nodes):
    drill.begin()
    drill.note_recorded()
    kill_everything(matrix)
    _, said = drill.client.communicate(timeout=PATIENCE_S)
    assert drill.client.returncode == 3
    assert "`matrix up` continues" in said
    assert "continuing 1 job" in matrix("up", "--local-nodes", nodes, "--cores", 2).stderr
    assert len(view(matrix).members) == nodes
    drill.finish(reruns_from=NODES, has_client=False)


def test_work_continues_under_another_host_name_and_without_one_store(matrix, drill):
    elsewhere = on_host(matrix, "elsewhere")
    drill.begin()
    drill.note_recorded()
    kill_everything(matrix)
    shutil.rmtree(epoch(matrix).store("n3"))
    nodes = matrix.json("up", "--local-nodes", 2, "--cores", 2, **elsewhere)
    assert [node["host"] for node in nodes] == ["elsewhere"] * 2
    drill.finish(reruns_from=NODES, has_client=False)


@pytest.mark.parametrize("lost_partition", [1, 2], ids=["the job's record", "a chunk"])
def test_up_refuses_when_every_copy_is_gone_and_offers_a_way_on(matrix, lost_partition):
    (matrix.cwd / "values").write_text("".join(f"{n:016000}\n" for n in range(100)))
    command = ("--each", "values", "echo {#} >> starts; : {}")
    matrix("up", "--local-nodes", 5, "--cores", 1, *SHORT_LEASE)
    matrix("run", *command)
    matrix("down")
    copies = view(matrix).copies
    gone = [epoch(matrix).store(node) for node in copies[lost_partition]]
    assert lost_partition == 1 or set(copies[1]) != set(copies[lost_partition])
    for store in gone:
        shutil.rmtree(store)

    for refused in (("up",), ("run", "true")):
        said = matrix(*refused, status=3).stderr
        assert all(str(store) in said for store in gone)
        assert ("lost whole: 1." if lost_partition == 1 else "some of their tasks: 1.") in said
        assert "matrix up --accept-loss" in said

    matrix("up", "--accept-loss", "--cores", 2)
    kept = set()
    if lost_partition == 2:
        tasks = matrix.json("tasks", 1)
        kept = {task["index"] for task in tasks if task["state"] == "succeeded"}
        assert 0 < len(kept) < 100
        assert {task["reason"] for task in tasks} == {None, "node-lost"}
        [status] = matrix.json("wait", 1, status=1)
        assert (status["succeeded"], status["failed"]) == (len(kept), 100 - len(kept))
    (matrix.cwd / "starts").unlink()
    matrix("run", "--resume", *command)
    assert sorted(map(int, lines(matrix.cwd / "starts"))) == sorted(set(range(1, 101)) - kept)


def test_up_goes_on_when_the_missing_partitions_held_nothing(matrix):
    matrix("run", "--local-nodes", 5, "--cores", 1, "echo", "kept")
    copies = [set(names) for names in view(matrix).copies]
    for node in next(names for names in copies if names not in copies[:2]):
        shutil.rmtree(epoch(matrix).store(node))
    matrix("up")
    assert matrix("logs", 1).stdout == "kept\n"
