"""Multi-node tasks through the real command, on four nodes of two cores."""

import psutil
import pytest

from tests.mpis import build

pytestmark = pytest.mark.slow

AS_ROOT = ("--env", "OMPI_ALLOW_RUN_AS_ROOT=1", "--env", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1")


def test_each_rank_knows_its_place(cluster):
    script = (
        "echo $MATRIX_RANK $MATRIX_SIZE $MATRIX_LOCAL_RANK $MATRIX_NODE $MASTER_ADDR:$MASTER_PORT"
    )
    rows = sorted(line.split() for line in cluster("run", "--ranks", 5, script).stdout.splitlines())
    assert [row[:3] for row in rows] == [[str(rank), "5", str(rank % 2)] for rank in range(5)]
    assert len({row[4] for row in rows}) == 1
    [task] = cluster.json("tasks", "last")
    assert (task["cpus"], task["nodes"]) == (5, [row[3] for row in rows[::2]])


@pytest.mark.parametrize(
    ("options", "processes", "nodes", "cpus"),
    [
        (("--ranks", 5, "--launch", "node"), 3, 3, 5),
        (("--ranks", 5, "--launch", "once"), 1, 3, 5),
        (("--ranks", 3, "--ranks-per-node", 1), 3, 3, 3),
        (("--nodes", 2), 2, 2, 4),
        (("--nodes", 2, "--ranks-per-node", 2), 4, 2, 4),
        (("--ranks", 2), 2, 1, 2),
    ],
)
def test_options_say_what_starts_where(cluster, options, processes, nodes, cpus):
    assert cluster("run", *options, "echo x").stdout == "x\n" * processes
    [task] = cluster.json("tasks", "last")
    assert (len(task["nodes"]), task["cpus"]) == (nodes, cpus)


def test_one_rank_failing_ends_the_rest_and_a_retry_starts_them_all(cluster):
    script = "[ $MATRIX_ATTEMPT = 2 ] && exec echo ok; [ $MATRIX_RANK = 4 ] && exit 7; sleep 600"
    assert "exit status 7" in cluster("run", "--ranks", 6, script, status=1).stderr
    assert cluster("run", "--ranks", 6, "--retries", 1, script).stdout == "ok\n" * 6


def test_a_timeout_ends_every_piece(cluster):
    cluster("run", "--ranks", 6, "--timeout", "200ms", "sleep", 600, status=1)
    assert cluster.json("tasks", "last")[0]["reason"] == "timeout"


def test_explain_says_what_a_task_waits_for_and_cancel_ends_every_piece(cluster):
    pids = cluster.cwd / "pids"
    holder = cluster("submit", "--ranks", 7, "echo $$ >> pids; exec sleep 600").stdout.strip()
    cluster.until(lambda: pids.exists() and len(pids.read_text().split()) == 7)
    waiter = cluster("submit", "--ranks", 4, "true").stdout.strip()
    cluster.until(lambda: "4 cores on several nodes" in cluster("explain", waiter, 1).stdout)
    assert cluster.json("status", holder)[0]["running"] == 1
    cluster("cancel", holder)
    assert not any(psutil.pid_exists(int(pid)) for pid in pids.read_text().split())
    cluster("wait", waiter)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (("--cpus", 3), "needs 3 cores on one node, and the largest has 2"),
        (("--ranks", 9), "9 ranks, and there is room for 8"),
        (("--nodes", 5), "needs 5 nodes, and 4 fit"),
        (("--ranks", 6, "--ranks-per-node", 3), "needs 3 cores on one node"),
        (("--gpus", 99), "needs 99 GPUs"),
        (("--mem", "900T"), "of memory on one node"),
        (("--resource", "licence=1"), "needs 1 of licence"),
        (("--nodes", 3, "--ranks", 2), "2 ranks do not make 3 nodes"),
        (("--ranks-per-node", 2), "needs --ranks or --nodes"),
    ],
)
def test_a_request_that_can_never_fit_is_refused_with_the_reason(cluster, options, reason):
    assert reason in cluster("submit", *options, "true", status=2).stderr


def test_mpich_needs_no_launcher(matrix):
    program = build("mpich", matrix.cwd)
    done = matrix("run", "--local-nodes", 3, "--cores", 4, "--ranks", 10, program)
    assert done.stdout == "size=10 sum=55\n"
    assert len(matrix.json("tasks", "last")[0]["nodes"]) == 3


def test_open_mpi_runs_through_mpirun_and_is_refused_without_it(matrix):
    program = build("openmpi4", matrix.cwd)
    matrix("up", "--local-nodes", 3, "--cores", 4)
    done = matrix("run", *AS_ROOT, "--ranks", 10, "mpirun.openmpi", program)
    assert done.stdout == "size=10 sum=55\n"
    assert len(matrix.json("tasks", "last")[0]["nodes"]) == 3
    refused = matrix("run", *AS_ROOT, "--ranks", 10, program, status=1)
    assert refused.stdout == ""
    assert "mpirun" in refused.stderr
