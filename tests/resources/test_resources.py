"""Memory, GPUs, named resources and pinning, through the real command."""

import os
import sys

import pytest

MEET = "touch here.$MATRIX_TASK; until [ -e here.1 -a -e here.2 ]; do sleep 0.01; done; "
"""Makes two tasks overlap."""


@pytest.mark.slow
def test_a_task_over_its_memory_fails_alone(matrix):
    hog = "import sys, time; n = int(sys.argv[1]); b = b'x' * (n << 20); time.sleep(n // 99 * 99)"
    matrix(
        "run",
        "--cores",
        2,
        "--mem",
        "100M",
        sys.executable,
        "-c",
        hog,
        ":::",
        50,
        300,
        50,
        status=1,
    )
    tasks = matrix.json("tasks", "last")
    assert [task["reason"] for task in tasks] == [None, "memory", None]
    assert 50 << 20 < tasks[0]["max_rss_bytes"] < 100 << 20


@pytest.mark.parametrize("visible", ["4,5,6,7", "GPU-a1,GPU-b2,GPU-c3,GPU-d4"])
@pytest.mark.slow
def test_tasks_get_different_gpus_by_the_names_that_the_node_was_given(matrix, visible):
    matrix.env["CUDA_VISIBLE_DEVICES"] = visible
    done = matrix(
        "run", "--cores", 4, "--gpus", 2, "--array", "1-2", MEET + "echo $CUDA_VISIBLE_DEVICES"
    )
    assert ",".join(sorted(done.stdout.split())) == visible


def test_a_node_whose_gpus_are_hidden_has_none(matrix):
    matrix.env["CUDA_VISIBLE_DEVICES"] = "NoDevFiles"
    assert "the largest has 0 GPUs" in matrix("run", "--gpus", 1, "true", status=2).stderr


@pytest.mark.parametrize(
    ("has", "asks"),
    [(("--resource", "licence=1"),) * 2, (("--mem", "1G"), ("--mem", "600M"))],
    ids=["named", "memory"],
)
@pytest.mark.slow
def test_a_scarce_resource_is_never_shared(matrix, has, asks):
    matrix("up", "--cores", 4, *has)
    matrix("run", *asks, "--array", "1-6", "mkdir lock && sleep 0.05 && rmdir lock")
    assert matrix.json("status", "last")[0]["succeeded"] == 6


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two real cores")
@pytest.mark.parametrize("is_pinned", [True, False])
def test_ranks_that_share_a_node_have_their_own_cores_unless_it_is_oversubscribed(
    matrix, is_pinned
):
    real = len(os.sched_getaffinity(0))
    script = MEET + f"{sys.executable} -c 'import os; print(*os.sched_getaffinity(0))'"
    done = matrix(
        "run", "--cores", 2 if is_pinned else real + 1, "--ranks", 1, "--array", "1-2", script
    )
    first, second = (set(line.split()) for line in done.stdout.splitlines())
    assert (len(first), len(second), first.isdisjoint(second)) == (
        (1, 1, True) if is_pinned else (real, real, False)
    )
