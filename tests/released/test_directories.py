"""What a release stored opens, whole, in every later one. freeze.sh says what the archives hold."""

import socket
import subprocess
from pathlib import Path

import pytest

from matrix.daemon.epoch import FORMAT
from tests.engines import needs_plyvel, without


def unpack(matrix, number):
    archive = Path(__file__).with_name(f"format-{number}.tar.gz")
    subprocess.run(["tar", "--no-same-owner", "-xzf", archive], cwd=matrix.cwd, check=True)
    (matrix.cwd / "cluster").rename(matrix.dir)


def format_of(matrix):
    return int((matrix.dir / "format").read_text())


@pytest.mark.parametrize("number", [pytest.param(1, marks=needs_plyvel), *range(2, FORMAT + 1)])
@pytest.mark.slow
def test_a_stored_directory_is_read_and_continued(matrix, number):
    unpack(matrix, number)
    counts = {job["name"]: (job["succeeded"], job["failed"]) for job in matrix.json("status")}
    assert counts == {
        "finished": (2, 0),
        "failed": (0, 1),
        "many": (100, 0),
        "halfway": (3, 0),
        "waiting": (0, 0),
    }
    assert matrix("logs", "finished").stdout == "\0" * 20_003
    assert matrix("logs", "many").stdout.split() == [str(number) for number in range(1, 101)]
    earlier = [None if number == 1 else ["example"]] * 3
    assert [task["hosts"] for task in matrix.json("tasks", "halfway")] == earlier + [None] * 9
    assert "attempt 1 succeeded" in matrix("story", "many", 7).stdout

    (matrix.dir / "go").touch()
    matrix("up", "--local-nodes", 2, "--cores", 2)
    matrix("retry", "failed")
    matrix("wait", "waiting")
    matrix("wait", "failed")
    assert matrix("logs", "failed").stdout == "mended a\n"
    # Each task says in which directory it ran, so a success that ran again would show.
    assert matrix("logs", "halfway").stdout.splitlines() == [
        f"{value} {'cluster' if value <= 'c' else '.matrix'}" for value in "abcdefghijkl"
    ]
    hosts = [task["hosts"] for task in matrix.json("tasks", "halfway")]
    assert hosts == earlier + [[socket.gethostname()]] * 9
    reported = set(matrix.json("report", "halfway")[0]["hosts"])
    assert reported == {socket.gethostname(), *(earlier[0] or ())}
    assert sorted(matrix("logs", "waiting", 12).stdout.splitlines()) == ["12 0", "12 1", "12 2"]
    assert "from 1 run" in matrix("explain", "finished", 1).stdout
    assert format_of(matrix) == FORMAT


@pytest.mark.parametrize("number", [pytest.param(1, marks=needs_plyvel), *range(2, FORMAT + 1)])
@pytest.mark.slow
def test_its_successes_count_under_resume(matrix, number):
    unpack(matrix, number)
    run = ("run", "--dir", matrix.dir, "--resume", "--inputs", __file__, "echo {}", ":::")
    done = matrix(*run, *range(1, 102), cwd="/")
    assert (done.stdout, "100 already done" in done.stderr) == ("101\n", True)


@pytest.mark.slow
def test_leveldb_stores_without_plyvel_say_what_to_install_and_are_never_given_up(matrix):
    unpack(matrix, 1)
    matrix.env |= without("plyvel", matrix.cwd)
    epoch = matrix.dir / "epochs/1"
    before = {file: file.read_bytes() for file in epoch.glob("n?/*")}
    for command in ("status", "logs many", "run true", "up", "up --accept-loss"):
        said = matrix(*command.split(), status=3).stderr
        assert "pip install plyvel" in said
        assert "--accept-loss" not in said
    assert before
    assert {file: file.read_bytes() for file in epoch.glob("n?/*")} == before
    assert format_of(matrix) == 1


@pytest.mark.slow
def test_a_node_refuses_to_join_a_cluster_of_the_first_release(matrix):
    matrix("up", "--cores", 1)
    file = matrix.dir / "epochs/1/settings.json"
    file.write_text(file.read_text().replace(f',"format":{FORMAT}', ""))
    assert "started by another release" in matrix("node", "--cores", 1, status=3).stderr
    (matrix.cwd / "job.sh").write_text("#!/bin/sh\n")
    assert "cannot run a --script" in matrix("submit", "--script", "job.sh", status=3).stderr
    assert "only whole GPUs" in matrix("submit", "--gpus", 0.5, "true", status=3).stderr
    assert "no --mem auto" in matrix("submit", "--mem", "auto", "true", status=3).stderr
    assert "forget the kind" in matrix("submit", "--kind", "a", "true", status=3).stderr
    assert len(matrix.json("nodes")) == 1
