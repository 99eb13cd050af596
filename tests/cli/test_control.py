"""`cancel`, `retry` and `forget`, and looking at a job while it runs and afterwards."""

import re
from contextlib import suppress

import psutil
import pytest

from tests.cli.support import HELD, counts, release, started, words


@pytest.mark.slow
def test_missing_inputs_are_named_and_retry_runs_only_those(here):
    missing = [3, 77, 78, 250, 499, 500]
    for index in set(range(1, 501)) - set(missing):
        (here.cwd / f"in{index}").write_text(f"{index}\n")
    said = here("run", "--array", "1-500", "cat in{} && rm in{}", status=1)
    summary = said.stderr[said.stderr.index("494 succeeded, 6 failed") :]
    shown = re.findall(r"task (\d+): exit status 1: .*\n +\| cat: in(\d+): ", summary)
    assert shown == [(str(index), str(index)) for index in missing]
    assert "| cat: in77: " in here("explain", "last", 77).stdout
    for index in missing:
        (here.cwd / f"in{index}").write_text(f"{index}\n")
    assert here.json("retry", "last")[0]["failed"] == 0
    here("wait", "last")
    assert here("logs", "last").stdout.split() == list(map(str, range(1, 501)))


def test_cancel_ends_one_task_or_all_with_their_descendants(here):
    script = "setsid sleep 600 & echo $! $$ > pids{}; wait"
    job = here("submit", "--array", "1-3", script).stdout.strip()
    here.until(lambda: all(words(here.cwd / f"pids{n}") for n in (1, 2, 3)))

    def alive():
        pids = {n: words(here.cwd / f"pids{n}") for n in (1, 2, 3)}
        return [n for n in pids if any(psutil.pid_exists(int(pid)) for pid in pids[n])]

    assert "not finished" in here("forget", job, status=2).stderr
    assert "task 2 cancelled" in here("cancel", job, 2).stderr
    assert alive() == [1, 3]
    running = here.json("tasks", job, "--state", "running")
    assert [(task["index"], task["ended"]) for task in running] == [(1, None), (3, None)]
    assert here.json("cancel", job)[0]["cancelled"] == 3
    assert alive() == []


@pytest.mark.slow
def test_logs_follow_waits_for_tasks_in_order(here):
    here("submit", f"test {{}} != 2 || {{ {HELD}; }}; echo {{}}", ":::", 1, 2, 3)
    everything, one = here.start("logs", "-f", "last"), here.start("logs", "-f", "last", 2)
    assert everything.stdout.readline() == "1\n"
    assert "has not ended" in here("logs", "last", 2).stderr
    release(here)
    assert (everything.stdout.read(), one.stdout.read()) == ("2\n3\n", "2\n")


@pytest.mark.slow
def test_an_unknown_job_or_task_is_the_callers_mistake(here):
    here("run", "true")
    assert "there is no job nope" in here("wait", "nope", status=2).stderr
    assert "has no task 9" in here("logs", "last", 9, status=2).stderr


@pytest.mark.slow
def test_completion_offers_commands_options_jobs_and_files(here):
    def complete(*typed):
        request = {"COMP_WORDS": " ".join(["matrix", *typed]), "COMP_CWORD": str(len(typed))}
        return here(env=here.env | request | {"_MATRIX_COMPLETE": "bash_complete"}).stdout.split()

    here("run", "--name", "sweep", "true")
    assert complete("sta") == ["plain,status"]
    assert complete("run", "--keep") == ["plain,--keep-order"]
    assert complete("logs", "sw") == ["plain,sweep"]
    assert complete("run", "gzip", ":::", "da") == ["file,da"]


@pytest.mark.slow
def test_forget_gives_the_disk_back(matrix):
    def size():
        total = 0
        for path in set(matrix.dir.rglob("*")) - {matrix.dir / "reserve"}:
            with suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    matrix("up", "--local-nodes", 2, "--cores", 2)
    sizes = [15_000] * 400 + [5_000_000]
    matrix("run", "--quiet", "head", "-c", "{}", "/dev/urandom", ":::", *sizes)
    assert size() > 15_000_000
    assert matrix.json("forget", 1)[0]["succeeded"] == 401
    matrix.until(lambda: size() < 1_000_000, "the disk to be given back")
    assert matrix.json("status") == []


@pytest.mark.slow
def test_jobs_can_be_read_cancelled_and_forgotten_while_the_cluster_is_down(matrix):
    assert "no cluster has run" in matrix("status", status=3).stderr
    matrix("up", "--cores", 1)
    matrix("run", "echo {}; exit {}", ":::", 0, 1, status=1)
    matrix("submit", HELD)
    matrix.until(lambda: started(matrix))
    assert [node["state"] for node in matrix.json("down")] == ["left"]

    table = matrix("status")
    cells = [line.split() for line in table.stdout.splitlines()]
    assert " ".join(cells[0]) == (
        "JOB NAME TOTAL WAITING READY RUNNING SUCCEEDED FAILED CANCELLED SKIPPED AGE COMMAND"
    )
    assert [row[:10] for row in cells[1:]] == [
        ["1", "-", "2", "0", "0", "0", "1", "1", "0", "0"],
        ["2", "-", "1", "0", "1", "0", "0", "0", "0", "0"],
    ]
    assert "`matrix up` continues" in table.stderr
    assert [task["exit_code"] for task in matrix.json("tasks", 1)] == [0, 1]
    assert matrix("logs", 1).stdout == "0\n1\n"
    assert "task 2: exit status 1" in matrix("wait", 1, status=1).stderr
    for command in (("wait", 2), ("logs", "-f", 2), ("retry", 1), ("submit", "true")):
        assert "`matrix up`" in matrix(*command, status=3).stderr
    assert [epoch.name for epoch in matrix.dir.glob("epochs/*")] == ["1"]

    matrix("cancel", 2)
    matrix("forget", 1)
    assert counts(matrix) == {"cancelled": 1}
    matrix("status", 1, status=2)
