"""`submit --queue` and `matrix work`, on this host."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import PATIENCE_S, until
from tests.faults.support import await_death, daemons, lines

WORK = ("work", "--idle", "1s", "--cores", 1, "--no-pin", "--listen", "127.0.0.1")
GATED = "echo {} $MATRIX_NODE >> starts; flock -s gate true"


def finish(process):
    said = process.communicate(timeout=PATIENCE_S)[1]
    return process.returncode, said


@pytest.mark.slow
def test_a_job_is_queued_with_nothing_up_and_runs_only_when_work_comes(matrix):
    assert "--queue" in matrix("submit", "touch ran", status=3).stderr
    queued = matrix("submit", "--queue", "--array", "1-3", "touch ran{}")
    assert (queued.stdout, "matrix work" in queued.stderr) == ("1\n", True)
    assert "matrix work" in matrix("wait", 1, status=3).stderr
    assert not list(matrix.cwd.glob("ran*"))
    assert [node["state"] for node in matrix.json("nodes")] == ["left"]

    [node] = matrix.json(*WORK)
    assert (node["cores"], node["state"]) == (1, "left")
    assert len(list(matrix.cwd.glob("ran*"))) == matrix.json("status", 1)[0]["succeeded"] == 3


@pytest.mark.slow
def test_a_queued_task_waits_for_a_node_that_is_large_enough(matrix):
    matrix("up", "--cores", 1, "--lease", "500ms")
    matrix("submit", "--cpus", 3, "true", status=2)
    matrix("submit", "--queue", "--cpus", 3, "echo $MATRIX_CPUS")
    assert "an allocation that can run it" in matrix("explain", 1).stdout
    matrix("down")
    matrix(*WORK)
    assert matrix.json("status", 1)[0]["ready"] == 1
    matrix(*WORK, "--cores", 3)
    assert matrix("logs", 1).stdout == "3\n"


@pytest.mark.slow
def test_retry_queues_a_job_that_failed_on_a_temporary_cluster(matrix):
    matrix("run", "test -e mended", status=1)
    assert "--queue" in matrix("retry", 1, status=3).stderr
    assert "no job" in matrix("retry", "--queue", 7, status=2).stderr
    matrix("retry", "--queue", 1)
    (matrix.cwd / "mended").touch()
    matrix(*WORK)
    matrix("wait", 1)


@pytest.mark.slow
def test_a_temporary_cluster_runs_no_queued_job_and_does_not_stay_for_one(matrix, gate):
    run = matrix.start("run", "--cores", 2, GATED, ":::", "a")
    until(lambda: lines(matrix.cwd / "starts"))
    matrix("submit", "--queue", "touch ran")
    started = daemons(matrix).values()
    gate.open()
    assert finish(run)[0] == 0
    await_death(started)
    assert {node["state"] for node in matrix.json("nodes")} == {"left"}
    assert not (matrix.cwd / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("leaver", [0, 1])
def test_work_that_gets_sigterm_hands_over_and_restarts_no_task_of_another(matrix, gate, leaver):
    matrix("submit", "--queue", "--array", "1-4", GATED)
    workers = []
    for count in (1, 2):
        workers.append(matrix.start(*WORK, "--lease", "10s", "--idle", "5s"))
        until(lambda: len(lines(matrix.cwd / "starts")) == count)  # noqa: B023 - it is used at once
    before = dict(line.split()[::-1] for line in lines(matrix.cwd / "starts"))
    gone = workers.pop(leaver)
    gone.send_signal(signal.SIGTERM)
    status, said = finish(gone)
    assert (status, "tasks remain" in said) == (4, True)
    states = [node["state"] for node in matrix.json("nodes")]
    assert (states.pop(leaver), states) == ("left", ["up"])

    gate.open()
    assert finish(workers[0])[0] == 0
    started = sorted(line.split()[0] for line in lines(matrix.cwd / "starts"))
    assert started == sorted([*"1234", before[f"n{leaver}"]])


@pytest.mark.slow
def test_submits_and_workers_that_start_at_the_same_moment_lose_nothing(matrix):
    def submit(number):
        return matrix("submit", "--queue", f"echo {number} >> done").stdout

    workers = [matrix.start(*WORK) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        ids = list(threads.map(submit, range(6)))
    assert [finish(one)[0] for one in workers] == [0] * 3
    matrix(*WORK)
    assert len(set(ids)) == 6
    assert sorted(lines(matrix.cwd / "done")) == list("012345")


@pytest.mark.slow
def test_work_goes_on_if_the_last_other_leaves_while_its_daemon_is_starting(matrix, gate):
    matrix("submit", "--queue", GATED, ":::", "a")
    first = matrix.start(*WORK)
    until(lambda: lines(matrix.cwd / "starts"))
    (matrix.cwd / "site").mkdir()
    (matrix.cwd / "site/sitecustomize.py").write_text(
        "import fcntl, sys\n"
        "if 'matrix.daemon' in sys.orig_argv:\n"
        f"    open({str(matrix.cwd / 'held')!r}, 'w')\n"
        f"    fcntl.flock(open({str(matrix.cwd / 'gate')!r}), fcntl.LOCK_SH)\n"
    )
    second = matrix.start(*WORK, env=matrix.env | {"PYTHONPATH": str(matrix.cwd / "site")})
    until((matrix.cwd / "held").exists)
    daemon = daemons(matrix)["n0"]
    daemon.terminate()
    await_death([daemon])
    gate.open()
    assert finish(first)[0] == 4
    status, said = finish(second)
    assert status == 0, said
    matrix("wait", 1)


@pytest.mark.slow
def test_down_stops_work_and_it_says_so(matrix, gate):
    matrix("submit", "--queue", GATED, ":::", "a")
    worker = matrix.start(*WORK)
    until(lambda: lines(matrix.cwd / "starts"))
    matrix("down")
    status, said = finish(worker)
    assert (status, "matrix down" in said) == (3, True)


def test_a_distribution_that_needs_fixed_nodes_cannot_be_queued(matrix):
    refused = matrix("submit", "--queue", "--distribution", "block", "true", status=2)
    assert "fixed set of nodes" in refused.stderr
