"""What a release stored opens, whole, in every later one. freeze.sh says what the archives hold."""

import socket
import subprocess
from pathlib import Path

import pytest

from matrix.cluster.directory import FORMAT


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stored_directory_is_read_and_continued(matrix, number):
    archive = Path(__file__).with_name(f"format-{number}.tar.gz")
    subprocess.run(["tar", "--no-same-owner", "-xzf", archive], cwd=matrix.cwd, check=True)
    (matrix.cwd / "cluster").rename(matrix.dir)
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
