import asyncio
import os

import psutil
import pytest

from matrix.model.errors import ClusterError, InputError
from matrix.node.node import Node
from matrix.testing import Cluster
from tests.conftest import until
from tests.faults.support import Gate, lines

HELD = "echo $MATRIX_NODE >> starts; flock -s gate true"


@pytest.fixture
def gate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


async def starts(tmp_path, count):
    path = tmp_path / "starts"
    await asyncio.to_thread(until, lambda: len(lines(path)) >= count)
    return lines(path)


async def test_results_come_in_order_with_their_output_and_cause(tmp_path):
    async with Cluster.start(tmp_path / "c", nodes=2, cores=2) as cluster:
        job = await cluster.submit(["echo one", "echo no >&2; exit 3", "seq 20000"], retries=1)
        good, bad, long = await cluster.results(job)
    assert (good.index, good.state, good.stdout, good.attempts) == (1, "succeeded", b"one\n", 1)
    assert (bad.state, bad.reason, bad.exit_code, bad.attempts) == ("failed", "exit", 3, 2)
    assert bad.stderr == b"no\n"
    assert long.stdout.split() == [b"%d" % number for number in range(1, 20001)]


async def test_a_task_may_span_nodes(tmp_path):
    async with Cluster.start(tmp_path / "c", nodes=2, cores=1) as cluster:
        [task] = await cluster.results(await cluster.submit(["echo $MATRIX_RANK"], ranks=2))
    assert sorted(task.nodes) == ["n0", "n1"]
    assert sorted(task.stdout.split()) == [b"0", b"1"]


async def test_an_added_node_takes_work(tmp_path, gate):
    async with Cluster.start(tmp_path / "c", nodes=1, cores=1) as cluster:
        job = await cluster.submit([HELD] * 8)
        assert await cluster.add_node(cores=2) == "n1"
        assert sorted(await starts(tmp_path, 3)) == ["n0", "n1", "n1"]
        gate.open()
        assert {task.state for task in await cluster.results(job)} == {"succeeded"}


async def test_a_crashed_nodes_task_runs_elsewhere(tmp_path, gate):
    async with Cluster.start(tmp_path / "c", nodes=3, lease_s=2) as cluster:
        job = await cluster.submit([HELD])
        victim = (await starts(tmp_path, 1))[0]
        await cluster.crash(victim)
        await cluster.recovered()
        assert len(cluster.nodes) == 2
        gate.open()
        [task] = await cluster.results(job)
    assert task.state == "succeeded"
    assert victim not in task.nodes


async def test_the_next_cluster_continues_after_every_node_has_crashed(tmp_path, gate):
    async with Cluster.start(tmp_path / "c", nodes=2) as cluster:
        job = await cluster.submit([HELD] * 4)
        for node in cluster.nodes:
            await cluster.crash(node)
        with pytest.raises(ClusterError, match="no cluster is up"):
            await cluster.results(job)
    gate.open()
    async with Cluster.start(tmp_path / "c", nodes=1) as cluster:
        assert [task.state for task in await cluster.results(job)] == ["succeeded"] * 4


@pytest.mark.slow
async def test_leaving_ends_every_process_and_every_waiting_call(tmp_path, gate):
    before = set(psutil.Process().children(recursive=True))
    async with Cluster.start(tmp_path / "c", nodes=2) as cluster:
        waiting = asyncio.create_task(cluster.results(await cluster.submit([HELD])))
        await starts(tmp_path, 1)
    assert set(psutil.Process().children(recursive=True)) <= before
    with pytest.raises(ClusterError):
        await waiting


async def test_a_daemons_bug_is_raised_instead_of_a_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(Node, "on_report", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        async with Cluster.start(tmp_path / "c", nodes=1) as cluster:
            await cluster.results(await cluster.submit(["true"]))


@pytest.mark.slow
async def test_the_command_can_use_it(matrix):
    async with Cluster.start(matrix.dir, nodes=1) as cluster:
        assert (await asyncio.to_thread(matrix, "run", "echo", "hello")).stdout == "hello\n"
        [node] = await asyncio.to_thread(matrix.json, "nodes")
        assert node["pid"] == os.getpid()
        await asyncio.to_thread(matrix, "down")
        assert cluster.nodes == []


async def test_mistakes_are_refused(tmp_path):
    async with Cluster.start(tmp_path / "c", nodes=1) as cluster:
        with pytest.raises(ClusterError, match="already up"):
            async with Cluster.start(cluster.dir):
                pass
        with pytest.raises(InputError, match="no running node"):
            await cluster.crash("n7")
        with pytest.raises(InputError, match="a list"):
            await cluster.submit("true")
        with pytest.raises(InputError, match="no node can run"):
            await cluster.submit(["true"], cpus=2)
        with pytest.raises(InputError, match="no job 9"):
            await cluster.results(9)


@pytest.mark.slow
async def test_it_recovers_while_a_node_is_left_and_says_when_none_is(tmp_path):
    async with Cluster.start(tmp_path / "c", nodes=3, lease_s=1) as cluster:
        job = await cluster.submit(["echo kept"])
        await cluster.results(job)
        await asyncio.gather(cluster.crash("n0"), cluster.crash("n1"))
        await cluster.recovered()
        assert [task.stdout for task in await cluster.results(job)] == [b"kept\n"]
        await cluster.crash("n2")
        with pytest.raises(ClusterError, match="no cluster is up"):
            await cluster.recovered()
