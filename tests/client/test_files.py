"""Who looks at a job's files, and what happens when a node will not."""

import os

import pytest

from matrix.client import access, files
from matrix.client.files import StampCollector
from matrix.cluster.directory import Directory
from matrix.formats.stamps import Stamper
from matrix.model.launcher_messages import Report, Stamp
from matrix.model.node_requests import StampFiles
from matrix.model.paths import FileQuery
from matrix.node import questions
from matrix.node.local.launchers import Launchers
from tests.cli.support import daemons
from zht.clock import Clock


@pytest.fixture
def expected(tmp_path):
    for number in range(700):
        (tmp_path / str(number)).write_text(str(number))
    queries = [FileQuery(bytes(tmp_path / str(number))) for number in range(701)]
    return dict(zip(queries, map(Stamper(b"").stamp, queries), strict=True))


def stamps(directory, session, queries):
    rounds = [(None, dict.fromkeys(queries, "a host that has gone"))]
    [(_, found)] = StampCollector(directory, session).stamp_each(rounds)
    return found


@pytest.mark.slow
def test_the_nodes_look_and_stand_in_for_one_that_is_dead(matrix, expected, monkeypatch):
    matrix("up", "--local-nodes", 3, "--cores", 1)
    monkeypatch.setattr(Stamper, "stamp", None)
    with access.require(directory := Directory(matrix.dir)) as session:
        assert stamps(directory, session, expected) == expected
        daemons(matrix)[2].kill()
        assert stamps(directory, session, expected) == expected


@pytest.mark.parametrize("latency_s", [-1, 60])
def test_without_nodes_the_client_looks(tmp_path, expected, monkeypatch, latency_s):
    monkeypatch.setattr(files, "LATENCY_S", latency_s)
    assert stamps(Directory(tmp_path / ".matrix"), None, expected) == expected


def test_a_node_passes_a_batch_on_once_and_takes_only_so_many(monkeypatch):
    monkeypatch.setattr(questions, "MOST_STAMP_BATCHES", 1)
    launchers, queries = Launchers(Clock(0.0), 1), [FileQuery(os.fsencode(__file__))]
    checks = questions.Questions(launchers)
    asked = [StampFiles(7, 0, queries), StampFiles(7, 0, queries), StampFiles(7, 1, queries)]
    assert list(map(checks.stamp_files, asked)) == ["busy", "busy", "unknown"]
    assert launchers.take_orders() == {0: [Stamp(7, 0, queries)]}
    checks.on_report(Report(stamped=[(7, 0, [5])]))
    assert checks.stamp_files(StampFiles(7, 0)) == [5]
    assert checks.stamp_files(StampFiles(7, 1, queries)) == "busy"
    checks.forget_all()
    assert checks.stamp_files(StampFiles(7, 1)) == "unknown"
