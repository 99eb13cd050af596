import re
import socket
from pathlib import Path

import pytest

from matrix.daemon.epoch import EVENT_EPOCHS
from tests.cli.support import HELD, started
from tests.conftest import until
from tests.faults.support import await_eviction, daemons, epoch, kill


def story(matrix, job, tasks=1):
    """Each event without its duration."""
    rows = matrix.json("story", job, tasks)
    assert rows == sorted(rows, key=lambda row: (row["index"], row["time"]))
    return [re.sub(r" after [\d.]+m?s", "", row["event"]) for row in rows]


@pytest.mark.slow
def test_it_tells_each_attempt_and_kill_after_the_cluster_has_gone_and_another_has_run(matrix):
    script = '[ "$MATRIX_ATTEMPT" = 1 ] && exit 3; sleep 600'
    matrix("run", "--retries", 1, "--timeout", "2s", script, status=1)
    logged = epoch(matrix).log("n0").read_text()
    assert re.search(r"(?m)^[-\d]+ [\d:,]+ matrix: n0 killed 1 task of job 1 \(1\): past", logged)
    matrix("run", "true")
    assert story(matrix, 1) == [
        "job 1 submitted",
        "granted by n0",
        "attempt 1 started",
        "attempt 1 failed (exit 3), and will be retried",
        "attempt 2 started",
        "attempt 2 killed: past the timeout",
        "attempt 2 failed: timed out",
    ]
    last = matrix.json("story", 1, 1)[-1]
    assert (last["node"], last["host"]) == ("n0", socket.gethostname())
    assert re.match(r"TIME +NODE +EVENT\n[-\d]+ [\d:.]+ +- +job 1", matrix("story", 1, 1).stdout)


@pytest.mark.slow
def test_it_follows_a_task_from_a_dead_node_to_the_next_and_to_a_stop(matrix):
    matrix("up", "--local-nodes", 3, "--cores", 1)
    matrix("submit", HELD)
    first = until(lambda: matrix.json("tasks", 1)[0]["nodes"], "the start")[0]
    until(lambda: b'"started"' in b"".join(map(Path.read_bytes, matrix.dir.glob("events/1/*"))))
    kill(daemons(matrix)[first])
    await_eviction(matrix, first)
    second = until(lambda: matrix.json("tasks", 1)[0]["nodes"], "the second start")[0]
    while_up = story(matrix, 1)
    matrix("down")
    events = story(matrix, 1)
    assert events[: len(while_up)] == while_up
    # More may follow: a node that has yet to hear of the stop can steal the task, and start it.
    assert re.match(
        rf"job 1 submitted\|granted by .*\|attempt 1 started\|view \d+: .*{first} evicted\|"
        rf"granted by n\d\|.*attempt \d started\|"
        rf"{second} is stopping, because it was asked to\|.*killed: the node is stopping",
        "|".join(events),
    )
    assert "task 1 has not ended: see `matrix explain 1 1`" in matrix("story", 1, 1).stderr


@pytest.mark.slow
def test_each_piece_s_node_says_that_it_killed_it(cluster):
    job = cluster("submit", "--nodes", 2, HELD).stdout.strip()
    nodes = until(lambda: cluster.json("tasks", job)[0]["nodes"], "the start")
    until(lambda: started(cluster))
    cluster("cancel", job)
    rows = cluster.json("story", job, 1)
    assert sorted(row["node"] for row in rows if "killed" in row["event"]) == sorted(nodes)
    assert [row["event"] for row in rows if "started" in row["event"]] == [
        f"attempt 1 started on {', '.join(nodes)}"
    ]


@pytest.fixture(scope="module")
def workflow(cluster):
    names = ["call-a", "call-b", "call-?", "merge"]
    tables = (f'[[task]]\nname = "{name}"\ncommand = "true"\n' for name in names)
    (cluster.cwd / "flow.toml").write_text("".join(tables))
    cluster("run", "--name", "flow", "--workflow", "flow.toml")
    return cluster


@pytest.mark.parametrize(
    ("typed", "indexes"),
    [("4,1-2", [1, 2, 4]), ("3-9", [3, 4]), ("call-*", [1, 2, 3]), ("call-?", [3])],
)
def test_tasks_are_indexes_ranges_a_name_or_a_glob(workflow, typed, indexes):
    rows = workflow.json("story", "flow", typed)
    assert [row["index"] for row in rows if "succeeded" in row["event"]] == indexes


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("5", "has no task 5"),
        ("Merge\x1b", r"no task 'Merge\x1b'"),
        ("3-1", "1,5-9"),
        ("1-1001", "1,000"),
    ],
)
def test_tasks_that_cannot_be_told_are_refused(workflow, typed, said):
    assert said in workflow("story", "flow", typed, status=2).stderr


@pytest.mark.slow
def test_it_says_that_a_task_was_skipped(cluster):
    failing = cluster("submit", "false").stdout.strip()
    job = cluster("submit", "--after", failing, "true").stdout.strip()
    cluster("wait", job, status=1)
    assert "task 1 was skipped" in cluster("story", job, 1).stderr


@pytest.mark.slow
def test_it_says_when_events_are_damaged_or_gone(matrix):
    matrix("run", "true")
    log = matrix.dir / "events/1/n0.0"
    log.write_bytes(log.read_bytes() + b'\xff\n["from-a-later-release",1]\n["view",')
    assert "2 events of n0" in matrix("story", 1, 1).stderr
    assert "granted by n0" in story(matrix, 1)

    (matrix.dir / "epochs/1").rename(matrix.dir / f"epochs/{EVENT_EPOCHS}")
    matrix("run", "true")
    assert [folder.name for folder in matrix.dir.glob("events/*")] == [str(EVENT_EPOCHS + 1)]
    assert story(matrix, 1) == ["job 1 submitted", "attempt 1 started", "attempt 1 succeeded"]
    assert "only the results of 1 task are left" in matrix("story", 1, 1).stderr
