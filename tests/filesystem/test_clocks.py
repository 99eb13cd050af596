"""Wall clocks that step, or that differ by hours between hosts, clients and epochs.

A time is checked against the test's own clock, read before and after. No test depends on speed.
"""

import re
import subprocess
import sys
import time

import pytest

from matrix.daemon.clock import ClusterClock
from matrix.peers import settings_of
from tests.conftest import PATIENCE_S, until
from tests.deploy.beds import install_matrix, write_program
from tests.faults.conftest import gate  # noqa: F401 - a fixture
from tests.faults.support import lines, view

HOUR = 3600
SLACK_S = 30
"""Added to an error, so that its hours and minutes are the same however exactly it is measured."""
WAITS = "echo >> starts; flock -s gate true"
# In the stand-ins, a host's name is `h` and the error of its clock.
SSH = 'host=${@: -2:1}; BED_CLOCK_OFFSET=${host#h} sh -c "${@: -1}" <&0 & wait'
PBSDSH = (
    """host=$(sed -n "$(($2 + 1))p" "$PBS_NODEFILE"); BED_CLOCK_OFFSET=${host#h} exec "${@:4}" """
)


def off_by(matrix, hours):
    return matrix.env | {"BED_CLOCK_OFFSET": str(hours * HOUR + SLACK_S)}


def events(matrix, job=1, task=1):
    return [re.sub(r" (by|after) .*", "", one["event"]) for one in matrix.json("story", job, task)]


def assert_true_times(matrix, began, job=1):
    tasks, ended = matrix.json("tasks", job), time.time()
    assert all(began < task["started"] <= task["ended"] < ended for task in tasks), tasks
    assert all(began < one["time"] < ended for one in matrix.json("story", job, 1))
    [report] = matrix.json("report", job)
    assert 0 < report["seconds"] < ended - began
    return tasks


@pytest.mark.parametrize("hours", [-1, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_step_during_a_task_changes_no_time(matrix, fs, gate, hours):  # noqa: F811
    began = time.time()
    client = matrix.start("run", "--cores", 1, ":::", WAITS, "true")
    until(lambda: lines(matrix.cwd / "starts"))
    fs.step_clock(hours * HOUR)
    gate.open()
    assert client.wait(PATIENCE_S) == 0
    assert len(assert_true_times(matrix, began)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ssh", "pbsdsh"])
def test_hosts_that_differ_by_hours_tell_one_time(matrix, fs, method):
    hosts = ["h0", f"h{3 * HOUR + SLACK_S}", f"h{-5 * HOUR - SLACK_S}"]
    install_matrix(matrix)
    if method == "ssh":
        write_program(matrix.cwd / "bin/ssh", SSH)
    else:
        write_program(matrix.cwd / "bin/pbsdsh", PBSDSH)
        write_program(matrix.cwd / "bin/qstat", "echo Resource_List.walltime = 01:00:00")
        (file := matrix.cwd / "nodefile").write_text("\n".join(hosts))
        matrix.env |= {"PBS_JOBID": "1", "PBS_NODEFILE": str(file)}
        fs.delay(0.03)
    where = ("--hosts", ",".join(hosts), "--cores", 1) if method == "ssh" else ()
    began = time.time()
    said = matrix("up", *where, "--listen", "lo").stderr
    assert f"allows for it: {hosts[1]} is 3h00m ahead, {hosts[2]} is 5h00m behind\n" in said
    fs.delay(0)
    agreeing = settings_of(view(matrix).by_name["n0"])
    assert abs(agreeing.boot_time - ClusterClock.of_wall_clock().boot_time) < 0.001
    matrix("run", "--distribution", "cyclic", "--array", "1-3", "true")
    assert len({task["nodes"][0] for task in assert_true_times(matrix, began)}) == 3
    if method == "pbsdsh":
        assert re.search(r", for 5\dm", matrix("up", env=off_by(matrix, -2)).stderr)
    matrix("down")


@pytest.mark.slow
def test_a_node_that_joins_takes_the_clusters_time(matrix, fs):
    began = time.time()
    matrix("up", "--cores", 1)
    node = matrix.start("node", "--cores", 1, env=off_by(matrix, 3))
    until(lambda: len(view(matrix).members) == 2)
    matrix("drain", "n0")
    matrix("run", "true")
    assert assert_true_times(matrix, began)[0]["nodes"] == ["n1"]
    matrix("down")
    assert node.communicate(timeout=PATIENCE_S)[1].count("clock is 3h00m ahead") == 1


@pytest.mark.slow
def test_a_clients_clock_is_in_no_story_and_no_age(matrix, fs):
    began, ahead = time.time(), off_by(matrix, 3)
    matrix("up", "--cores", 1)
    matrix("run", "false", env=ahead, status=1)
    program = "import matrix\nwith matrix.Executor() as pool: pool.submit(int).result()"
    subprocess.run([sys.executable, "-c", program], cwd=matrix.cwd, env=ahead, check=True)
    assert_true_times(matrix, began)
    assert began < matrix.json("story", 2, "0-1")[0]["time"] < time.time()
    assert re.search(r"\ds ago", matrix("top", "--interval", "0.01s", env=ahead).stdout)


@pytest.mark.slow
def test_a_job_continued_under_a_clock_that_is_behind_stays_in_order(matrix, fs, gate):  # noqa: F811
    began = time.time()
    matrix("up", "--cores", 1)
    matrix("submit", ":::", "true", WAITS)
    until(lambda: lines(matrix.cwd / "starts"))
    matrix("down")
    gate.open()
    fs.step_clock(-3 * HOUR)
    assert "behind the time of the last cluster" in matrix("up", "--cores", 1).stderr
    matrix("wait", 1)
    first, second = assert_true_times(matrix, began)
    assert first["ended"] < second["started"]
    told = events(matrix, task=2)
    assert (told[0], told[-1]) == ("job 1 submitted", "attempt 1 succeeded")
