"""`matrix alloc`, against the stand-in for PBS."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from matrix import Client
from tests.cli.support import interruptible, read_until
from tests.conftest import PATIENCE_S, until
from tests.deploy.beds import install_matrix, keep_to_loopback
from tests.deploy.pbs_server import PbsServer
from tests.faults.support import lines

ADD = ("alloc", "add", "pbs", "--time", "10m", "--cores", 1, "--idle", "2s")
GATED = "echo {} $PBS_JOBID >> starts; flock -s gate true"


@pytest.fixture
def pbs(matrix):
    install_matrix(matrix)
    keep_to_loopback(matrix)
    with closing(PbsServer(matrix.cwd / "bin", hosts="abc", cores=2)) as server:
        yield server


def policies(matrix):
    return [json.loads(line) for line in matrix("alloc", "list", "--json").stdout.splitlines()]


def await_empty(pbs):
    until(lambda: not pbs.in_state("HQRE"), "an empty queue")


def submitted(pbs):
    return [job for job in pbs.jobs.values() if not job.name.endswith("trial")]


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (("--max-nodes", 1, "--nodes-each", 2), "more than --max-nodes"),
        (("--max-nodes", 1, "--budget", "1m"), "less than one allocation"),
        (("--max-nodes", 1, "--name", "a/b"), "not a name"),
        (("--max-nodes", 1, "--", "-l", "walltime=9:00:00"), "--time"),
    ],
)
def test_a_policy_that_could_not_keep_its_bounds_is_refused(matrix, pbs, words, why):
    assert why in matrix(*ADD, *words, status=2).stderr
    assert not (pbs.calls or matrix.dir.exists())


def test_a_dry_run_prints_the_script_and_changes_nothing(matrix, pbs):
    script = matrix(*ADD, "--max-nodes", 2, "--setup", "module load x", "--dry-run").stdout
    assert script.startswith("#!/bin/bash\n")
    assert "module load x" in script
    assert "matrix work" in script
    assert not (pbs.calls or matrix.dir.exists())


def test_a_rejected_request_shows_the_batch_systems_message_and_adds_no_policy(matrix, pbs):
    pbs.refusal = "qsub: Unknown queue"
    assert "qsub: Unknown queue" in matrix(*ADD, "--max-nodes", 1, status=2).stderr
    assert policies(matrix) == []


@pytest.mark.slow
def test_run_queues_its_tasks_and_prints_them_from_one_allocation_after_another(matrix, pbs, gate):
    matrix(*ADD, "--max-nodes", 1)
    assert not submitted(pbs)
    run = matrix.start("run", "-k", f"[ {{}} = a ] || {{ {GATED}; }}; echo {{}}", ":::", "a", "b")
    until(lambda: lines(matrix.cwd / "starts"))
    until(lambda: matrix.json("status", 1)[0]["succeeded"], "the first result")
    [first] = pbs.in_state("R")
    assert f"PBS job {first.id}" in matrix("status").stdout
    pbs.kill(first.id)
    until(lambda: lines(matrix.cwd / "starts")[1:], "the successor")
    gate.open()
    assert run.communicate(timeout=PATIENCE_S)[0] == "a\nb\n"
    assert run.returncode == 0
    await_empty(pbs)
    assert pbs.most_hosts == 1
    [report] = matrix.json("report", 1)
    assert report["allocations"] == 2
    assert 0 < report["core_hours_used"] < report["core_hours_held"]


@pytest.mark.slow
def test_pending_allocations_are_shown_and_pause_and_remove_cancel_them(matrix, pbs):
    pbs.is_scheduling = False
    matrix(*ADD, "--max-nodes", 2, "--name", "short")
    assert "pending" in matrix("submit", "--array", "1-9", "touch ran").stderr
    [policy] = policies(matrix)
    assert (policy["name"], policy["state"], policy["running"]) == ("short", "active", 0)
    assert policy["pending"] == len(pbs.in_state("HQ")) > 1
    number = pbs.in_state("Q")[0].id
    for command in ("status", "nodes", "top"):
        assert number in matrix(command).stdout
    assert "waiting for an allocation" in matrix("explain", 1).stdout

    matrix("alloc", "pause", "short")
    assert not pbs.in_state("HQ")
    assert "matrix alloc resume" in matrix("wait", 1, status=3).stderr
    matrix("alloc", "resume", "short")
    assert pbs.in_state("Q")
    matrix("alloc", "remove", "short")
    assert not (pbs.in_state("HQ") or policies(matrix) or (matrix.cwd / "ran").exists())
    assert "no policy short" in matrix("alloc", "pause", "short", status=2).stderr
    matrix("submit", "true", status=3)


@pytest.mark.slow
def test_a_slow_reader_gets_every_task_although_the_last_allocation_leaves(matrix, pbs):
    matrix(*ADD, "--max-nodes", 1, "--idle", "5s")
    matrix("run", "--array", "1-4000", "true")
    with matrix.start("tasks", "--json", 1) as tasks:
        first = tasks.stdout.readline()
        await_empty(pbs)
        assert len([first, *tasks.stdout]) == 4000
    assert tasks.returncode == 0


@pytest.mark.slow
def test_a_run_whose_job_is_resumed_while_it_waits_says_so(matrix, pbs):
    pbs.is_scheduling = False
    matrix(*ADD, "--max-nodes", 1)
    run = matrix.start("run", "true")
    assert "waiting for an allocation" in run.stderr.readline()
    matrix("submit", "--resume", "true")
    assert "A later job has taken its tasks over" in run.communicate(timeout=PATIENCE_S)[1]


@pytest.mark.slow
def test_top_follows_a_workflow_from_its_pending_allocation_to_its_end(matrix, pbs, gate):
    pbs.is_scheduling = False
    matrix(*ADD, "--max-nodes", 2)
    (matrix.cwd / "flow.toml").write_text(
        '[[task]]\nname = "a"\ncommand = "flock -s gate true"\n'
        '[[task]]\nname = "b"\ncommand = "touch done"\nafter = ["a"]\n'
    )
    matrix("submit", "--workflow", "flow.toml")
    ours, theirs = pty.openpty()
    top = matrix.start("top", stdin=theirs, stdout=theirs, env=matrix.env | {"TERM": "xterm"})
    read_until(ours, b"pending")
    pbs.is_scheduling = True
    read_until(ours, b"STEALS/S")
    gate.open()
    read_until(ours, b"No cluster is up")
    top.terminate()
    os.close(ours)
    os.close(theirs)
    assert (matrix.cwd / "done").exists()


@pytest.mark.slow
def test_ctrl_c_cancels_a_queued_run_and_its_requests(matrix, pbs):
    pbs.is_scheduling = False
    matrix(*ADD, "--max-nodes", 1)
    run = matrix.start("run", "true", preexec_fn=interruptible)
    assert "waiting for an allocation" in run.stderr.readline()
    run.send_signal(signal.SIGINT)
    run.communicate(timeout=PATIENCE_S)
    assert matrix.json("status", 1)[0]["cancelled"] == 1
    assert not pbs.in_state("HQ")


@pytest.mark.slow
def test_an_executor_says_what_it_waits_for_and_its_death_withdraws_the_request(matrix, pbs):
    pbs.is_scheduling = False
    matrix(*ADD, "--max-nodes", 1)
    script = "import matrix; matrix.Executor().submit(abs, 1).result()"
    options = {"cwd": matrix.cwd, "env": matrix.env, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **options) as program:
        said = program.stderr.readline()
        until(lambda: pbs.in_state("HQ"))
        program.kill()
    assert "waiting for an allocation: 1 requested" in said
    await_empty(pbs)


@pytest.mark.slow
def test_a_client_that_dies_after_submitting_has_asked_each_policy_that_it_needs(matrix, pbs):
    pbs.is_scheduling = False
    matrix(*ADD, "--max-nodes", 1, "--name", "cpu", "--gpus", 0)
    matrix(*ADD, "--max-nodes", 1, "--name", "gpu", "--gpus", 1)
    script = (
        "import os, matrix\n"
        "client = matrix.Client()\n"
        "client.submit('true'), client.submit('true', gpus=0.5)\n"
        "os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=matrix.cwd, env=matrix.env, check=True)
    assert {job.name.split("-")[1] for job in submitted(pbs)} == {"cpu", "gpu"}


@pytest.mark.slow
def test_a_client_waits_for_a_policys_allocation_and_times_out_before_it(matrix, pbs, monkeypatch):
    pbs.is_scheduling = False
    matrix(*ADD, "--max-nodes", 1)
    monkeypatch.setenv("PATH", matrix.env["PATH"])
    with Client(matrix.dir) as client:
        jobs = [client.submit("echo $PBS_JOBID") for _ in range(3)]
        with pytest.raises(TimeoutError):
            jobs[0].wait(0.1)
        pbs.is_scheduling = True
        assert [job.wait().succeeded for job in jobs] == [1, 1, 1]
        assert jobs[2].logs(1).stdout.strip() in pbs.jobs
    await_empty(pbs)


@pytest.mark.slow
def test_three_allocations_that_fail_to_start_pause_the_policy_with_their_last_words(matrix, pbs):
    matrix(*ADD, "--max-nodes", 3, "--setup", "echo no such module; false")
    matrix("submit", "--array", "1-1000", "true")
    await_empty(pbs)
    [policy] = policies(matrix)
    assert policy["state"] == "paused"
    assert "no such module" in policy["reason"]
    assert "no such module" in matrix("wait", 1, status=3).stderr
    assert len(submitted(pbs)) == 3


@pytest.mark.slow
def test_a_task_that_no_allocation_could_run_is_refused_or_fails_after_one(matrix, pbs):
    matrix(*ADD, "--max-nodes", 3)
    assert "any policy" in matrix("submit", "--cpus", 9, "true", status=2).stderr
    assert "--restartable" in matrix("submit", "--timeout", "1h", "true", status=2).stderr
    assert not submitted(pbs)

    failed = matrix("run", "--gpus", 1, "true", status=1)  # Nobody has said that there are none.
    assert "policy" in failed.stderr
    assert [task["reason"] for task in matrix.json("tasks", 1)] == ["unplaceable"]
    await_empty(pbs)
    assert sum(job.started_at is not None for job in submitted(pbs)) == 1
    matrix("submit", "--gpus", 1, "true", status=2)


@pytest.mark.slow
def test_a_task_that_outlasts_a_whole_allocation_fails_and_is_not_tried_again(matrix, pbs, gate):
    matrix("alloc", "add", "pbs", "--time", "40s", "--cores", 1, "--max-nodes", 1, "--idle", "1s")
    assert "longer --time" in matrix("run", GATED, ":::", "a", status=1).stderr
    await_empty(pbs)
    assert len(lines(matrix.cwd / "starts")) == 1


@pytest.mark.slow
def test_where_nodes_may_not_submit_the_login_node_queues_ahead(matrix, pbs, gate):
    pbs.refusal_in_jobs = "qsub: Access from host not allowed"
    matrix(*ADD, "--max-nodes", 3)
    matrix("submit", GATED, ":::", *"abcdef")
    until(lambda: "host not allowed" in (policies(matrix)[0]["reason"] or ""), "the refusal")
    assert len(submitted(pbs)) == 3
    matrix("alloc", "resume", "pbs")
    assert len(pbs.in_state("HQ")) >= 18
    gate.open()
    matrix("wait", 1)
    await_empty(pbs)


@pytest.mark.slow
def test_an_executor_runs_nothing_here_and_outlives_its_allocations(matrix, pbs):
    matrix(*ADD, "--max-nodes", 1)
    (matrix.cwd / "program.py").write_text(
        "import os, sys, matrix\n"
        "with matrix.Executor() as pool:\n"
        "    first = pool.submit(os.getenv, 'PBS_JOBID')\n"
        "    print(first.result(), flush=True)\n"
        "    input()\n"
        "    print(*pool.submit(lambda one: (one, os.getenv('PBS_JOBID')), first).result())\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "program.py"], cwd=matrix.cwd, env=matrix.env, **pipes
    ) as program:
        first = program.stdout.readline().strip()
        assert first in pbs.jobs
        await_empty(pbs)
        same, second = program.communicate("\n", timeout=PATIENCE_S)[0].split()
    assert (program.returncode, same) == (0, first)
    assert second in pbs.jobs.keys() - {first}
    await_empty(pbs)
    assert {node["state"] for node in matrix.json("nodes")} == {"left"}


@pytest.mark.slow
def test_work_that_is_cut_off_leaves_its_tasks_to_the_policy(matrix, pbs, gate):
    matrix("submit", "--queue", GATED, ":::", "a")
    work = matrix.start("work", "--cores", 1)
    until(lambda: lines(matrix.cwd / "starts"))
    matrix(*ADD, "--max-nodes", 1)
    assert not submitted(pbs)
    work.terminate()
    assert work.wait(PATIENCE_S) == 4
    gate.open()
    await_empty(pbs)
    assert matrix.json("status", 1)[0]["succeeded"] == 1


@pytest.mark.slow
def test_a_queued_job_is_planned_for_the_nodes_that_its_policy_may_ask_for(matrix, pbs):
    matrix("run", "true", "{}", ":::", 1)
    matrix(*ADD, "--max-nodes", 3)
    matrix("alloc", "pause", "pbs")
    matrix("submit", "--mem", "1G", "true", "{}", ":::", 1, 2, 3)
    done = matrix("plan", "--job", "last", "--window", "1h", "--json")
    assert "on 3 nodes (1 core) that the policies may ask for" in done.stderr
    nodes = sorted(task["node"] for task in json.loads(done.stdout)["placed"])
    assert nodes == ["pbs-0", "pbs-1", "pbs-2"]
