"""Starting, finding and stopping the one cluster of a directory."""

import os
import re
import threading

import pytest

from matrix.client import access
from matrix.client.startup import Startup
from matrix.cluster.bootstrap.new_epoch import begin_epoch
from matrix.cluster.bootstrap.shape import Shape
from matrix.cluster.bootstrap.start import choose_hosts, start_daemons
from matrix.cluster.directory import Directory
from matrix.cluster.liveness import living
from matrix.daemon.clock import ClusterClock
from matrix.model.requests import CATALOGUE, Get
from matrix.model.settings import ClusterSettings
from tests.conftest import PATIENCE_S, until
from tests.faults.support import Gate, await_death, daemons, epoch, family, is_dead, lines
from zht.net import shell

BLOCKED = "echo {} >> starts; flock -s gate true"


@pytest.fixture
def gate(matrix):
    gate = Gate(matrix.cwd / "gate")
    yield gate
    gate.open()


def succeed(processes):
    ends = [process.communicate(timeout=PATIENCE_S) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), ends
    return ends


def test_racing_ups_start_one_cluster(matrix):
    ends = succeed([matrix.start("up", "--json") for _ in range(4)])
    assert len({printed for printed, _ in ends}) == 1
    assert sum("already up" in stderr for _, stderr in ends) == 3
    assert os.listdir(matrix.dir / "epochs") == ["1"]


@pytest.mark.slow
def test_racing_runs_share_one_cluster(matrix, gate):
    runs = [matrix.start("run", "--cores", 4, BLOCKED, ":::", number) for number in range(4)]
    until(lambda: len(lines(matrix.cwd / "starts")) == 4, "every run's task")
    assert os.listdir(matrix.dir / "epochs") == ["1"]
    processes = family(daemons(matrix).values())
    gate.open()
    succeed(runs)
    await_death(processes)


@pytest.mark.slow
def test_runs_that_meet_starting_and_stopping_clusters_lose_no_job(matrix):
    succeed([matrix.start("run", "true") for _ in range(5)])
    assert [job["succeeded"] for job in matrix.json("status")] == [1] * 5


def test_a_cluster_that_is_bootstrapped_while_a_client_looks_is_joined(matrix, monkeypatch):
    directory = Directory(matrix.dir)
    starter = begin_epoch(directory, None, {}, 1, ClusterSettings())
    new_epoch = starter.__enter__()

    def finish_starting(epoch, seen):
        monkeypatch.undo()
        start_daemons(new_epoch, Shape(), choose_hosts(Shape(), None), ClusterClock.of_wall_clock())
        starter.__exit__(None, None, None)
        return access.stays_silent(epoch, seen)

    monkeypatch.setattr(access, "stays_silent", finish_starting)
    with access.require(directory, Startup()) as session:
        assert session.epoch == new_epoch.epoch


@pytest.mark.slow
def test_a_starter_whose_cluster_another_client_has_used_up_starts_the_next(matrix):
    def use_up(_):
        if epoch(matrix).number == 1:
            matrix("run", "true")
            until(lambda: not living(epoch(matrix)), "the first cluster to stop")

    with access.require(Directory(matrix.dir), Startup(on_started=use_up)) as session:
        assert session.epoch.number > 1


@pytest.mark.slow
def test_down_stops_a_cluster_that_is_still_starting(matrix):
    with begin_epoch(Directory(matrix.dir), None, {}, 1, ClusterSettings()) as new_epoch:
        down = matrix.start("down")
        until(new_epoch.epoch.is_ordered_to_stop)
        start_daemons(new_epoch, Shape(), choose_hosts(Shape(), None), ClusterClock.of_wall_clock())
    succeed([down])
    assert living(new_epoch.epoch) == {}


@pytest.mark.slow
def test_a_temporary_cluster_pauses_old_jobs_takes_new_ones_and_then_stops(matrix, gate):
    matrix("up", "--cores", 1)
    matrix("submit", BLOCKED, ":::", "old")
    matrix("down")
    (matrix.cwd / "starts").unlink(missing_ok=True)

    first = matrix.start("run", "--cores", 3, BLOCKED, ":::", "first")
    until(lambda: lines(matrix.cwd / "starts"))
    processes = family(daemons(matrix).values())
    later = Gate(matrix.cwd / "later")
    matrix("submit", "echo later >> starts; flock -s later true")
    gate.open()
    [(_, stderr)] = succeed([first])
    assert "paused" in stderr
    assert not is_dead(processes[0])  # It has no client, but a job.
    later.open()
    await_death(processes)
    assert lines(matrix.cwd / "starts") == ["first", "later"]
    assert [job["succeeded"] for job in matrix.json("status")] == [0, 1, 1]

    matrix("up")
    matrix("wait", 1)


def test_a_temporary_cluster_stays_for_its_last_client_and_is_gone_when_that_leaves(matrix):
    with access.require(Directory(matrix.dir), Startup()) as session:
        matrix("run", "true")
        assert session.call(CATALOGUE, Get(b"")) is None
        processes = family(daemons(matrix).values())
    await_death(processes)


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.slow
def test_a_daemon_that_cannot_start_shows_its_stderr_and_loses_nothing(matrix, earlier):
    if earlier:
        matrix("run", "echo", "kept")
    (matrix.cwd / "broken").mkdir()
    (matrix.cwd / "broken" / "uvloop.py").write_text("raise SystemExit('libuv is missing')")
    broken = matrix.env | {"PYTHONPATH": str(matrix.cwd / "broken")}
    stderr = matrix("up", "--local-nodes", 2, env=broken, status=3).stderr
    assert re.search("node n[01] did not start", stderr)
    assert "libuv is missing" in stderr
    matrix("up")
    assert len(matrix.json("status")) == earlier


def test_the_cluster_is_not_blamed_for_a_clients_own_suspension(matrix, monkeypatch):
    matrix("up")
    [daemon] = daemons(matrix).values()
    with access.require(Directory(matrix.dir)) as session:
        daemon.suspend()
        pending = session.send(CATALOGUE, Get(b""))
        next_turn(session)
        real, connection = shell.now, session._connection
        monkeypatch.setattr(shell, "now", lambda: real() + 3600 * connection.is_own_thread)
        next_turn(session)
        daemon.resume()
        assert pending.result() is None


def next_turn(session):
    for _ in range(2):
        done = threading.Event()
        session._connection.post(done.set)
        assert done.wait(PATIENCE_S)
