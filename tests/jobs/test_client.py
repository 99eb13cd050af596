"""`matrix.Client` and `Job`, against real daemons."""

import dataclasses
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from matrix import Client, TaskLogs
from matrix.client.session import Session
from matrix.cluster.directory import Directory
from matrix.cluster.liveness import living
from matrix.jobs import connection
from tests.conftest import until


@pytest.fixture
def client(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Client(cluster.dir) as client:
        yield client


def states(job):
    return [task.state for task in job.tasks()]


def test_a_job_is_told_in_the_fields_of_json(client, cluster):
    job = client.submit(["echo one", "echo two >&2; exit 3"], name="sims", cpus=2, kind="sim")
    status = job.wait()
    assert (status.succeeded, status.failed, status.unfinished) == (1, 1, 0)
    assert [dataclasses.asdict(status)] == cluster.json("status", job.id)
    assert list(map(dataclasses.asdict, job.tasks())) == cluster.json("tasks", job.id)
    told = [(task.index, task.exit_code, task.cpus, task.kind) for task in job.tasks()]
    assert told == [(1, 0, 2, "sim"), (2, 3, 2, "sim")]
    assert job.logs(2) == TaskLogs(index=2, stdout="", stderr="two\n")
    with Client(cluster.dir) as other:
        assert other.job("sims").id == other.job(job.id).id == job.id


def test_a_command_has_no_placeholders_and_its_words_stay_text(client):
    odd = "{} $(touch made) '\n\udcff"
    job = client.submit(["echo {} {#} x{a,b}", ["printf", "%s", odd], "false | true"])
    job.wait()
    assert [job.logs(1).stdout, job.logs(2).stdout] == ["{} {#} xa xb\n", odd]
    assert states(job) == ["succeeded", "succeeded", "failed"]
    assert os.listdir() == []


def test_tasks_get_the_directory_and_environment_of_each_submission(client, tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    monkeypatch.setenv("A", "1")
    first = client.submit("echo $A $B; pwd", cwd="sub", env={"B": "{b}"}, stdout="{#}.out")
    monkeypatch.setenv("A", "2")
    second = client.submit("echo $A", stdout="sub/1.out", append=True, after=first)
    assert second.wait().succeeded == 1
    assert (tmp_path / "sub/1.out").read_text() == f"1 {{b}}\n{tmp_path}/sub\n2\n"


def test_a_job_of_several_chunks_may_come_from_a_generator(client):
    job = client.submit((f"exit {n // 1030}" for n in range(1031)), after=client.submit("false"))
    assert job.wait().skipped == 1031
    assert job.tasks()[-1].command == "exit 1"
    assert job.logs(1031) == TaskLogs(index=1031, stdout=None, stderr=None)


def test_resume_runs_only_what_has_not_succeeded_and_says_so(client, caplog):
    commands = ["echo a >> log", "echo b >> log; test -e go"]
    assert client.submit(commands, jobs=1).wait().failed == 1
    open("go", "w").close()
    assert client.submit(commands, resume=True).wait().succeeded == 2
    with open("log") as log:
        assert sorted(log.read().split()) == ["a", "b", "b"]
    assert "1 already done, 1 to run" in caplog.text


def test_a_wait_that_times_out_leaves_the_job_and_cancel_kills_it(client, tmp_path):
    job = client.submit([f"echo $$ > {n}.new; mv {n}.new {n}; exec sleep 600" for n in (1, 2)])
    until(lambda: states(job) == ["running"] * 2 and {"1", "2"} <= set(os.listdir()))
    pids = [int((tmp_path / name).read_text()) for name in "12"]
    for timeout in 0, 0.1:
        with pytest.raises(TimeoutError, match=f"job {job.id} is unfinished"):
            job.wait(timeout)
    with pytest.raises(ValueError, match="has no task 3"):
        job.cancel(1, 3)
    job.cancel(2)
    assert list(map(psutil.pid_exists, pids)) == [True, False]
    assert states(job) == ["running", "cancelled"]
    assert job.cancel().cancelled == 2
    assert not psutil.pid_exists(pids[0])


def test_jobs_that_are_cancelled_together_start_none_of_each_other(client):
    first = client.submit("sleep 600")
    second = client.submit("touch started", after_any=first)
    with pytest.raises(ValueError, match="there is no job 9999"):
        client.cancel([first.id, 9999])
    assert first.status().unfinished == 1
    assert [one.cancelled for one in client.cancel([first, second.id])] == [1, 1]
    assert second.tasks()[0].attempts == 0


def test_a_thread_that_waits_holds_up_no_other(client):
    job = client.submit("sleep 600")
    with ThreadPoolExecutor(4) as threads:
        waiting = threads.submit(job.wait)
        ended = threads.map(lambda n: client.submit(f"exit {n}").wait().succeeded, (0, 1, 0))
        assert list(ended) == [1, 0, 1]
        job.cancel()
        assert waiting.result().cancelled == 1


def test_the_status_of_many_jobs_takes_no_request_for_each(client, monkeypatch):
    jobs = [client.submit(f"exit {n % 2}") for n in range(20)]
    wanted = [job.wait() for job in reversed(jobs)]
    monkeypatch.setattr(Session, "get", lambda *_: pytest.fail("it asked for one key"))
    assert client.jobs(job.id for job in reversed(jobs)) == wanted
    assert client.jobs()[-20:] == wanted[::-1]
    assert client.jobs([]) == []


def test_status_is_whole_if_the_jobs_do_not_fit_one_answer(matrix, monkeypatch):
    matrix("up", "--cores", 1)
    for number in range(10):
        monkeypatch.setenv(f"LARGE{number}", "x" * 110_000)
    with Client(matrix.dir) as client:
        ids = [client.submit(f"exit {n}", name=f"job{n}").wait().job for n in range(2)]
        assert [one.name for one in client.jobs(ids * 2)] == ["job0", "job1"] * 2


@pytest.mark.parametrize(
    ("commands", "options", "error", "words"),
    [
        ([], {}, ValueError, "no commands"),
        (["true", " "], {}, ValueError, "command 2 must be"),
        (["true"] * 3000 + ["a\0"], {}, ValueError, "command 3001 must be"),
        ([b"true"], {}, TypeError, "command 1 is neither"),
        ("true", {"cpu": 2}, TypeError, "no option 'cpu'"),
        ("true", {"stream": True}, TypeError, "no option 'stream'"),
        ("true", {"cpus": 3}, ValueError, "needs 3 cores"),
        ("true", {"name": "7"}, ValueError, "cannot name a job"),
        ("true", {"name": 7}, ValueError, "name"),
        ("true", {"kind": "a\nb"}, ValueError, "printable"),
        ("true", {"jobs": 0}, ValueError, "jobs must be"),
        ("true", {"order": "best"}, ValueError, "order is one of"),
        ("true", {"queue": "yes"}, ValueError, "True or False"),
        ("true", {"after": 9999}, ValueError, "no job 9999"),
        ("true", {"inputs": "absent"}, ValueError, "is missing"),
        (["true", "true"], {"stdout": "log"}, ValueError, "would both write"),
        (["true", "true"], {"outputs": "made"}, ValueError, "would both write"),
        (["mpirun true", "true"], {"ranks": 2}, ValueError, "two jobs"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_job(client, commands, options, error, words):
    before = client.jobs()
    with pytest.raises(error, match=words):
        client.submit(commands, **options)
    assert client.jobs() == before


def test_a_job_that_is_not_there_is_named(client):
    for ask in lambda: client.job(9999), lambda: client.jobs([9999]), lambda: client.job("9999"):
        with pytest.raises(ValueError, match="there is no job 9999"):
            ask()


@pytest.mark.parametrize("not_a_list", [1, "sims", None])
def test_cancel_takes_only_a_list(client, not_a_list):
    with pytest.raises(TypeError, match="a list of jobs or ids"):
        client.cancel(not_a_list)


def test_a_call_from_within_a_call_leaves_the_outer_one_its_session(client):
    def commands():
        yield from ["true"] * 3000
        inner = client.submit("sleep 600", queue=True)
        assert inner.cancel().cancelled == 1
        client.close()
        yield "false"

    job = client.submit(commands(), after=client.submit("false"))
    assert job.wait().skipped == 3001


@pytest.mark.slow
def test_a_client_that_polls_without_a_pause_notices_the_next_cluster(matrix, monkeypatch):
    monkeypatch.setattr(connection, "SNAPSHOT_S", 3600)
    matrix("submit", "--queue", "true")
    with Client(matrix.dir) as client:
        job, work = client.job(1), matrix.start("work", "--idle", "0.1s")
        while work.poll() is None:
            job.status()
        until(lambda: job.status().succeeded)


def test_a_forked_child_connects_by_itself_and_leaves_the_parents_session(cluster):
    script = """
import os, sys, matrix
client = matrix.Client()
job = client.submit("true")
if os.fork() == 0:
    sys.exit(0 if client.submit("true").wait().succeeded else 1)
print(os.wait()[1], client.submit("true", after=job).wait().succeeded)
"""
    ran = subprocess.run([sys.executable, "-c", script], cwd=cluster.cwd, capture_output=True)
    assert (ran.stdout, ran.stderr) == (b"0 1\n", b"")


@pytest.mark.slow
def test_with_no_cluster_it_queues_only_if_asked_and_reads_across_restarts(matrix):
    with Client(matrix.dir) as client:
        with pytest.raises(ConnectionError, match="`matrix up`, or add queue=True"):
            client.submit("true")
        jobs = [client.submit(f"echo {n}", queue=True) for n in range(3)]
        with pytest.raises(ConnectionError, match="`matrix work` or a policy continues it"):
            jobs[0].wait()
        assert jobs[2].cancel().cancelled == 1
        assert [one.unfinished for one in client.jobs()] == [1, 1, 0]
        matrix("work", "--idle", "0.1s")
        assert [one.succeeded for one in client.jobs()] == [1, 1, 0]
        assert jobs[1].logs(1).stdout == "1\n"
        for _ in range(2):
            matrix("up", "--cores", 1)
            assert client.submit("true").wait().succeeded == 1
            matrix("down")


@pytest.mark.slow
def test_a_directory_that_is_made_afresh_is_not_taken_for_the_old_one(matrix):
    with Client(matrix.dir) as client:
        for name in "old", "new":
            shutil.rmtree(matrix.dir, ignore_errors=True)
            matrix("run", "--name", name, "true")
            assert [one.name for one in client.jobs()] == [name]


@pytest.mark.slow
def test_an_idle_client_keeps_no_cluster_up_and_no_thread(matrix):
    threads = set(threading.enumerate())
    client = Client(matrix.dir, queue=True)
    job = client.submit("true")
    until(lambda: not living(Directory(matrix.dir).newest()))
    until(lambda: set(threading.enumerate()) <= threads)
    assert job.status().ready == 1
    client.close()


@pytest.mark.slow
def test_a_program_that_never_closes_its_client_leaves_its_job_and_no_daemon(matrix):
    script = "import matrix; matrix.Client().submit('true', queue=True)"
    subprocess.run([sys.executable, "-c", script], cwd=matrix.cwd, env=matrix.env, check=True)
    assert not living(Directory(matrix.dir).newest())
    assert matrix.json("status")[0]["ready"] == 1


@pytest.mark.slow
def test_a_lost_node_fails_neither_a_wait_nor_a_task(matrix):
    matrix("up", "--local-nodes", 3, "--cores", 1)
    with Client(matrix.dir) as client:
        job = client.submit([f"until test -e {matrix.cwd}/go; do sleep 0.05; done"] * 3)
        until(lambda: job.status().running == 3)
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(job.wait)
            psutil.Process(matrix.json("nodes")[0]["pid"]).kill()
            (matrix.cwd / "go").touch()
            assert waiting.result().succeeded == 3
