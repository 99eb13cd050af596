import shutil

import psutil
import pytest

from matrix.client.session import Session
from matrix.cluster.directory import Directory
from matrix.model.node_requests import GetStatus
from matrix.testing import Cluster
from tests.conftest import until
from tests.faults.support import await_death, daemons, epoch, family, lines, view
from zht.keys import Key


@pytest.mark.parametrize("change", ["a newer epoch", "no directory"])
@pytest.mark.slow
def test_a_daemon_whose_directory_is_no_longer_its_own_exits_with_its_tasks(matrix, change):
    matrix("up", "--cores", 1)
    matrix("submit", "echo >> starts; sleep 600")
    until(lambda: lines(matrix.cwd / "starts"))
    processes = family(daemons(matrix).values())
    old = epoch(matrix)
    if change == "a newer epoch":
        Directory(matrix.dir).create_epoch(old)
    else:
        shutil.rmtree(matrix.dir.rename(matrix.cwd / "deleted"), ignore_errors=True)
    await_death(processes)
    if change == "a newer epoch":
        assert old.logged_errors() == [f"{matrix.dir} was moved or deleted, or has a newer cluster"]
    else:
        assert not matrix.dir.exists()


@pytest.mark.slow
def test_a_local_cluster_listens_on_loopback_only(matrix):
    matrix("up", "--local-nodes", 2, "--cores", 1)
    sockets = [
        connection
        for process in family(daemons(matrix).values())
        for connection in process.net_connections("inet")
    ]
    assert sum(connection.status == psutil.CONN_LISTEN for connection in sockets) == 2
    assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}


@pytest.mark.slow
def test_a_client_with_another_key_gets_no_answer(matrix):
    matrix("up")
    stranger = Directory(matrix.cwd / "stranger")
    stranger.create()
    assert stranger.key() != Key.load(matrix.dir / "key")
    with (
        Session(stranger, epoch(matrix), view(matrix)) as wrong,
        Session(Directory(matrix.dir), epoch(matrix), view(matrix)) as right,
    ):
        assert wrong.ask_nodes(GetStatus()) == {}
        assert right.send("n0", GetStatus()).result().has_lease


async def test_a_report_that_cannot_be_decoded_stops_the_daemon(tmp_path, monkeypatch):
    with pytest.raises(ZeroDivisionError):
        async with Cluster.start(tmp_path / "c", nodes=1) as cluster:
            monkeypatch.setattr("matrix.daemon.launchers.Frames.feed", lambda *_: 1 / 0)
            await cluster.results(await cluster.submit(["true"]))
