"""What a release stored opens, whole, in every later one. example/ says what archives hold."""

import json
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from matrix.daemon.epoch import FORMAT
from tests.deploy.beds import Box, require
from tests.deploy.conftest import start_slurm  # noqa: F401 - a fixture
from tests.engines import needs_plyvel, without
from tests.released.example_machine import PYTHON, Example, install
from tests.released.test_messages import as_far_as_released

since_format_2 = pytest.mark.parametrize("number", range(2, FORMAT + 1))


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


@since_format_2
@needs_plyvel
@pytest.mark.slow
def test_every_job_task_and_attempt_reads_as_the_release_printed_it(matrix, number):
    unpack(matrix, number)
    (matrix.cwd / "cluster").symlink_to(matrix.dir)
    printed = json.loads((matrix.cwd / "printed.json").read_text())
    assert printed
    for command, then in printed.items():
        now = matrix.json(*command.split())
        assert (len(now), as_far_as_released(now, then)) == (len(then), then), command


@since_format_2
@needs_plyvel
@pytest.mark.slow
def test_events_history_and_a_policys_accounts_are_read(matrix, number):
    unpack(matrix, number)
    project, site = ("--dir", "project/.matrix"), ("--dir", "site/.matrix")
    assert "no majority was left" in matrix("story", *project, "window", "2-3").stdout
    [task] = matrix.json("explain", *project, "sized", 2)
    assert (task["estimate"]["runs"], task["estimate"]["features"]) == (6, {"size": 4})
    assert task["estimate"]["submitted_upper_seconds"] > 2
    assert "ValueError: too early" in matrix("explain", *project, "sweep", 5).stdout
    [policy] = map(json.loads, matrix("alloc", "list", "--json", *site).stdout.splitlines())
    assert (policy["name"], policy["state"], policy["budget"]) == ("short", "paused", 5)
    assert policy["node_hours"] > 0
    assert matrix.json("report", *site, "done")[0]["allocations"] == 1


@since_format_2
@needs_plyvel
@pytest.mark.slow
def test_stamps_tell_what_is_stale_in_a_project_that_has_moved(matrix, number):
    unpack(matrix, number)
    project = matrix.cwd / "project"
    run = ("run", "--resume", "--workflow", "pipeline.toml")
    assert matrix.json(*run, "--dry-run", cwd=project) == []
    (project / "bee.txt").write_text("1\n")
    done = matrix(*run, cwd=project)
    assert (done.stdout, "1 already done, 2 to run" in done.stderr) == ("2\n1\n", True)


@pytest.fixture
def example(matrix, number):
    """The machine on which the archive was made."""
    require()
    unpack(matrix, number)
    install(matrix.cwd)
    with closing(Box(matrix, "example")) as bed:
        yield Example(bed)


UP = "cd project; matrix up --local-nodes 2 --cores 8 --mem 8G --gpus 1; touch go"


@since_format_2
@needs_plyvel
@pytest.mark.slow
def test_unfinished_jobs_go_on_with_all_that_was_set_for_them(matrix, example):
    def project(script):
        return example(f"cd project; {script}")

    def tasks(job, field):
        return [
            json.loads(task)[field] for task in project(f"matrix tasks --json {job}").splitlines()
        ]

    example(f"{UP}; matrix wait sized,array,shared,adopter")
    assert project("matrix logs sized; matrix logs adopter") == "2\n4\nx began\ny began"
    assert project("matrix logs shared") == "0.25 0027 500"
    assert project("cat array-01.out array-03.out") == "word 1 of 2, 2 100\nword 3 of 2, 2 100"
    assert tasks("retried", "memory_limit_bytes") == [200 << 20]

    assert tasks("held", "attempts") == [0] * 3
    assert tasks("window", "state")[1:] == ["ready"] * 2
    project("matrix release held; matrix release window; matrix wait held,window")
    assert project("matrix logs held; matrix logs window").split() == [*"abc123"]
    assert tasks("held", "memory_limit_bytes") == [300 << 20] * 3


def needs_its_python(matrix):
    if (stored := (matrix.cwd / "python-version").read_text()) != PYTHON:
        pytest.skip(f"the calls were pickled by {stored}")


@since_format_2
@needs_plyvel
@pytest.mark.slow
def test_a_durable_job_goes_on_without_its_script_which_then_finds_every_call(matrix, example):
    needs_its_python(matrix)
    (calls := matrix.cwd / "project/calls").write_text("")
    example(f"{UP}; matrix retry sweep; matrix wait sweep")
    assert sorted(calls.read_text().split()) == ["fragile", "last", "late"]
    assert example("cd project; python sweep.py") == "300000 Score(value=30) mended 7200001"
    # That one uses MATRIX as a library, whose version is a part of its identity.
    assert calls.read_text().split()[3:] in ([], ["parent"])


@since_format_2
@needs_plyvel
@pytest.mark.slow
def test_a_durable_jobs_results_are_loaded_with_the_cluster_down(matrix, number):
    unpack(matrix, number)
    needs_its_python(matrix)
    program = """if True:
        import matrix
        large, small, command, family = matrix.load("sweep", "project/.matrix")
        assert (large, small) == (((300_000,), {}, bytes(300_000)), ((20_000,), {}, bytes(20_000)))
        assert (command[2].returncode, family[2].value) == (0, 30)
    """
    subprocess.run([sys.executable, "-c", program], cwd=matrix.cwd, env=matrix.env, check=True)


@since_format_2
@pytest.mark.slow
def test_a_policy_asks_for_the_allocation_that_its_queue_waits_for(matrix, number, start_slurm):  # noqa: F811
    unpack(matrix, number)
    install(matrix.cwd)
    example = Example(start_slurm(), Path(matrix.env["SLURM_CONF"]).parent)
    said = example("cd site; matrix alloc resume short; matrix wait queued; matrix logs queued")
    assert said.splitlines()[-2:] == ["a ran in all", "b ran in all"]
    assert (matrix.cwd / "site/set-up").exists()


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
