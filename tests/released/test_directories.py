"""What a release stored opens, whole, in every later one. freeze.sh says what the archives hold."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

from matrix.cluster.directory import FORMAT
from tests.engines import HAS_PLYVEL, needs_plyvel, without


def unpack(matrix, number):
    archive = Path(__file__).with_name(f"format-{number}.tar.gz")
    subprocess.run(["tar", "--no-same-owner", "-xzf", archive], cwd=matrix.cwd, check=True)
    (matrix.cwd / "cluster").rename(matrix.dir)


def format_of(matrix):
    return int((matrix.dir / "format").read_text())


@pytest.mark.parametrize("number", [pytest.param(1, marks=needs_plyvel), *range(2, FORMAT + 1)])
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
    assert {task["hosts"] for task in matrix.json("tasks", "halfway")} == {None}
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
    assert hosts == [None] * 3 + [[socket.gethostname()]] * 9
    assert matrix.json("report", "halfway")[0]["hosts"] == [socket.gethostname()]
    assert sorted(matrix("logs", "waiting", 12).stdout.splitlines()) == ["12 0", "12 1", "12 2"]
    assert "from 1 run" in matrix("explain", "finished", 1).stdout
    assert format_of(matrix) == number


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


def test_a_directory_has_format_1_until_it_gets_an_sqlite_store(matrix):
    """The first release refuses format 2. In format 1, it would take such a store for lost."""
    matrix("up", "--cores", 1)
    assert format_of(matrix) == (1 if HAS_PLYVEL else 2)
    matrix.start("node", "--cores", 1, env=matrix.env | without("plyvel", matrix.cwd))
    matrix.until(lambda: len(matrix.json("nodes")) == 2)
    assert "novht.sqlite" in os.listdir(matrix.dir / "epochs/1/n1")
    assert format_of(matrix) == 2
