"""A cluster directory that is copied or moved while its cluster is up."""

import subprocess

import pytest

from tests.faults.support import await_death, daemons, on_host


@pytest.mark.slow
@pytest.mark.parametrize("host", [None, "elsewhere"])
def test_commands_on_a_copy_of_a_live_directory_are_refused(matrix, host):
    matrix("up", "--cores", 1)
    matrix("run", "echo kept")
    subprocess.run(["cp", "-a", matrix.dir, copy := matrix.cwd / "copy"], check=True)
    options = on_host(matrix, host) if host else {}
    for command in ("forget 1", "down", "run true", "up", "status", "nodes"):
        said = matrix("--dir", copy, *command.split(), status=3, **options).stderr
        assert f"is a copy of {matrix.dir}" in said
    (link := matrix.cwd / "link").symlink_to(matrix.dir)
    assert matrix("--dir", link, "logs", 1, **options).stdout == "kept\n"
    assert [node["state"] for node in matrix.json("nodes")] == ["up"]
    matrix("down")
    assert matrix("--dir", copy, "logs", 1).stdout == "kept\n"


@pytest.mark.slow
def test_moving_a_live_directory_stops_its_cluster_and_loses_no_output(matrix):
    matrix("up", "--cores", 2)
    running = list(daemons(matrix).values())
    matrix("submit", "--array", "1-100", "sleep .05; head -c 20000 /dev/zero")
    matrix.until(lambda: any(matrix.dir.glob("output/1/*")))
    moved = matrix.dir.rename(matrix.cwd / "moved")
    await_death(running)
    assert not matrix.dir.exists()
    assert "was moved" in (moved / "epochs/1/n0.log").read_text()
    matrix("--dir", moved, "up", "--cores", 8)
    matrix("--dir", moved, "wait", 1)
    assert matrix("--dir", moved, "logs", 1).stdout == "\0" * 2_000_000
