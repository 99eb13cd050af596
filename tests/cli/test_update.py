"""`update`, `hold`, `release`, and `retry` of some tasks or with other limits."""

import sys

import pytest

from tests.cli.support import HELD, counts, release, started, words

HOG = f"{sys.executable} -c 'import time; x = b\"x\" * (80 << 20); time.sleep(1.5)'"


@pytest.mark.slow
def test_hold_and_update_leave_running_tasks_alone(here):
    job = here("submit", "-j", 1, "--array", "1-4", HELD).stdout.strip()
    here.until(lambda: counts(here) == {"running": 1, "ready": 3})
    assert "3 tasks held; 1 running task left alone" in here("hold", job).stderr
    assert f"job {job} is held" in here("update", job, "-j", 3, "--timeout", "0.1s").stderr
    assert started(here) == 1
    assert f"until `matrix release JOB`: {job}\n" in here("status", "--active").stderr
    assert here.json("status", job)[0]["held"]
    here("release", job)
    here.until(lambda: counts(here) == {"running": 1, "failed": 3})
    release(here)
    said = here("wait", job, status=1).stderr
    assert said.count("timed out after 0.1") == 3
    assert "Both take a larger --timeout." in said


def test_a_change_that_makes_no_sense_changes_nothing(here):
    here("run", "false", status=1)
    assert "say what to change" in here("update", "last", status=2).stderr
    for command in ("update", "retry"):
        assert "no node can run" in here(command, "last", "--mem", "900T", status=2).stderr
    assert counts(here) == {"failed": 1}


@pytest.mark.slow
def test_a_job_is_held_with_no_cluster_up_and_stays_so(matrix):
    matrix("submit", "--queue", "touch", "ran")
    matrix("hold", 1)
    matrix("work", "--idle", "1s", "--cores", 1)
    assert not (matrix.cwd / "ran").exists()
    assert "the job is held" in matrix("explain", 1).stdout
    assert "is released" in matrix("release", 1).stderr
    assert "is not held" in matrix("release", 1).stderr
    matrix("work", "--idle", "1s", "--cores", 1)
    assert (matrix.cwd / "ran").exists()


@pytest.mark.slow
def test_retry_gives_more_memory_to_the_tasks_that_it_is_given(here):
    here("run", "--mem", "{}", f"{HOG} {{}}", ":::", "30M", "31M", "32M", status=1)
    assert "retrying 2 tasks" in here("retry", "last", "1,3", "--mem", "300M").stderr
    here("wait", "last", status=1)
    ended = [(task["reason"], task["attempts"]) for task in here.json("tasks", "last")]
    assert ended == [(None, 2), ("memory", 1), (None, 2)]
    said = here("retry", "last", "1-2").stderr
    assert ("retrying 1 task" in said, "1 task that succeeded" in said) == (True, True)
    assert "used more memory" in here("wait", "last", status=1).stderr


@pytest.mark.slow
def test_retry_of_a_task_brings_its_descendants_with_their_own_limits(here):
    (here.cwd / "w.toml").write_text(
        "".join(
            f'[[task]]\nname = "{name}"\ncommand = "{run}"\n{more}\n'
            for name, run, more in [
                ("a", "test -e fixed && echo a >> ran", ""),
                ("b", "test -e fixed && echo b >> ran", ""),
                ("after-a", "sleep 1.5; echo after-a >> ran", 'after = "a"'),
                ("after-b", "echo after-b >> ran", 'after = "b"'),
            ]
        )
    )
    here("run", "--workflow", "w.toml", status=1)
    (here.cwd / "fixed").touch()
    assert "1 task, and 1 skipped for" in here("retry", "last", "a", "--timeout", "1s").stderr
    here("wait", "last", status=1)
    assert words(here.cwd / "ran") == ["a", "after-a"]
    assert counts(here) == {"succeeded": 2, "failed": 1, "skipped": 1}


@pytest.mark.slow
def test_retry_of_a_task_repeats_no_failure_of_a_later_job(here):
    first = here("submit", "--array", "1-2", "test {} = 1 -o -e fixed").stdout.strip()
    here("run", "--after-each", first, "--array", "1-2", "echo {} >> ran; test {} = 2", status=1)
    (here.cwd / "fixed").touch()
    assert "skipped" not in here("retry", first, 1).stderr
    assert "retrying 1 task, as it had tasks skipped" in here("retry", first, 2).stderr
    here("wait", "last", status=1)
    assert words(here.cwd / "ran") == ["1", "2"]


@pytest.mark.slow
@pytest.mark.parametrize(("option", "variable"), [("--mem", "NODE"), ("--mem-per-cpu", "CPU")])
def test_a_script_is_told_of_its_new_memory(here, option, variable):
    (here.cwd / "job.sh").write_text(
        f"#!/bin/sh\n#SBATCH {option}=100 -o %N-%j.out\necho $SLURM_MEM_PER_{variable}; false\n"
    )
    here("run", "--script", "job.sh", status=1)
    here("retry", "last", "--mem", "300M")
    here("wait", "last", status=1)
    assert here("tail", "last", 1).stdout == "300\n"
