"""`--mem auto`, with real tasks that hold real memory."""

import sys

import pytest

from matrix import Client, Executor
from matrix.model.resources import Demand
from matrix.model.settings import ClusterSettings
from tests.conftest import shared_cluster, until

FIRST_HOLDS = """
import os, time
held = b"x" * (150 << 20 if os.environ["MATRIX_ATTEMPT"] == "1" else 0)
while not os.path.exists("go"):
    time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Two nodes of 2 cores and 256 MB."""
    yield from shared_cluster(tmp_path_factory, "--local-nodes", 2, "--cores", 2, "--mem", "256M")


def hold(then):
    return (
        sys.executable,
        "-Sc",
        f"import os, sys, time; b = b'x' * (int(sys.argv[1]) << 20); {then}",
    )


def limits(cluster):
    return [task["memory_limit_bytes"] for task in cluster.json("tasks", "last")]


@pytest.mark.slow
def test_a_shed_task_runs_again_with_no_retry_and_the_summary_says_so(matrix):
    matrix("up", "--cores", 2, "--mem", "256M")
    command = sys.executable, "-Sc", FIRST_HOLDS
    said = matrix("submit", "--mem", "Auto", "--max-fails", 1, "--array", "1-2", *command).stderr
    assert "--mem auto: these tasks have no history yet, so it guesses" in said
    until(lambda: "was running out of memory" in matrix("story", "last", "1-2").stdout)
    (matrix.cwd / "go").touch()
    assert "1 task ran again with more memory" in matrix("wait", "last").stderr
    assert sorted(task["attempts"] for task in matrix.json("tasks", "last")) == [1, 2]


@pytest.mark.slow
def test_a_task_larger_than_every_node_fails_and_a_retry_can_give_it_a_limit(small):
    said = small("run", "--mem", "auto", *hold("time.sleep(300)"), 400, status=1).stderr
    assert "needs more memory than a whole node had for it" in said
    assert "larger --mem" not in said
    [task] = small.json("tasks", "last")
    assert (task["reason"], task["attempts"], task["memory_limit_bytes"]) == ("memory", 1, None)
    assert "try nodes with more" in small("report", "last").stdout
    assert "--resume --mem auto" in small("retry", "last", "--mem", "auto", status=2).stderr
    small("retry", "last", "--mem", "50M")
    assert "used more memory than its --mem" in small("wait", "last", status=1).stderr
    assert limits(small) == [50 << 20]


@pytest.mark.slow
def test_a_cell_a_workflow_and_a_script_take_auto_and_are_then_not_limited(small):
    big = f"{sys.executable} -Sc \"b = b'x' * (150 << 20); import time; time.sleep(0.5)\""
    (small.cwd / "sheet.csv").write_text("mem\nAUTO\n200M\n")
    small("run", "--csv", "sheet.csv", "--mem", "{mem}", "true {mem}")
    assert limits(small) == [None, 200 << 20]
    (small.cwd / "flow.toml").write_text(
        f"[[task]]\nname = 'a'\nmem = 'auto'\ncommand = '''{big} '''\n"
        "[[task]]\nname = 'b'\ncommand = 'true'\n"
    )
    small("run", "--workflow", "flow.toml", "--mem", "20M")
    assert limits(small) == [None, 20 << 20]
    (small.cwd / "job.sh").write_text(f"#!/bin/bash\n#SBATCH --mem=20M\n{big}\n")
    small("run", "--script", "job.sh", "--mem", "auto")
    assert limits(small) == [None]


@pytest.mark.slow
def test_auto_is_refused_for_a_task_on_several_nodes(small):
    for options in (("--nodes", 2), ("--ranks", 3)):
        said = small("run", "--mem", "auto", *options, "true", status=2).stderr
        assert "for tasks on one node" in said


@pytest.mark.slow
def test_python_takes_auto_for_commands_and_refuses_it_for_functions(small):
    with Client(dir=small.cwd / ".matrix") as client:
        client.submit("true", mem="auto").wait()
    assert limits(small) == [None]
    with Executor(dir=small.cwd / ".matrix") as executor:
        auto = executor.options(mem="auto")
        auto.shell("true").result()
        with pytest.raises(ValueError, match="an option for shell"):
            auto.submit(int)


def test_the_default_memory_of_triples_mode_is_no_limit_for_auto():
    settings = ClusterSettings(process=Demand(memory_bytes=1 << 30))
    assert settings.for_process(Demand(is_memory_auto=True)) == Demand(is_memory_auto=True)
    assert settings.for_process(Demand()).memory_bytes == 1 << 30
