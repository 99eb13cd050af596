"""A stop on purpose: interrupted attempts record nothing, and no process is left."""

from contextlib import suppress

import psutil
import pytest

from tests.conftest import until
from tests.faults.support import await_death, daemons, family, is_dead, lines, tasks_of

# Asked to end, it claims success.
OBLIGING = """
    trap 'exit 0' TERM; setsid flock -s gate true &
    echo {} >> starts; wait; echo done {}
"""


@pytest.mark.parametrize("how", ["down", "SIGTERM to the daemons", "SIGTERM to everything"])
@pytest.mark.slow
def test_a_stop_records_no_interrupted_attempt_and_leaves_no_process(matrix, gate, how):
    matrix("up", "--local-nodes", 3, "--cores", 1)
    matrix("submit", "--array", "1-6", OBLIGING)
    until(lambda: len(lines(matrix.cwd / "starts")) == 3, "a task on each node")
    running = list(daemons(matrix).values())
    processes = family(running)
    if how == "down":
        matrix("down")
        assert all(map(is_dead, processes))
    else:
        terminate(running if how == "SIGTERM to the daemons" else processes)
        await_death(processes)
    assert {task["state"] for task in matrix.json("tasks", 1)} == {"ready"}
    assert {node["state"] for node in matrix.json("nodes")} == {"left"}
    gate.open()
    matrix("up")
    matrix("wait", 1)
    assert matrix("logs", 1).stdout.splitlines() == [f"done {index}" for index in range(1, 7)]


def test_a_busy_daemon_heeds_its_signal_before_the_ends_that_followed_it(matrix, gate):
    matrix("up", "--local-nodes", 1, "--cores", 1, "--lease", "60s")
    matrix("submit", "--array", "1", OBLIGING)
    until(lambda: lines(matrix.cwd / "starts"), "a task")
    [daemon] = daemons(matrix).values()
    [launcher] = daemon.children()
    daemon.suspend()
    until(lambda: daemon.status() == psutil.STATUS_STOPPED, "the daemon to pause")
    terminate([daemon, *tasks_of(daemon)])
    until(lambda: not launcher.children(), "the launcher to see the task end")
    daemon.resume()
    await_death([daemon])
    assert {task["state"] for task in matrix.json("tasks", 1)} == {"ready"}


def terminate(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
