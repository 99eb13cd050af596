import csv
import io
import sys

import pytest

import matrix as package
from tests.cli.support import HELD, release, started


@pytest.mark.slow
def test_the_figures_agree_with_the_tasks_and_failures_are_grouped(here):
    script = "echo why {} >&2; exit {}"
    here("run", "--name", "mixed", script, ":::", *[0] * 9, 3, 4, 3, status=1)
    [report], tasks = here.json("report", "mixed"), here.json("tasks", "mixed")
    ran = sum(task["seconds"] for task in tasks)
    span = max(task["ended"] for task in tasks) - min(task["started"] for task in tasks)
    assert (report["total"], report["failed"], report["workers"]) == (12, 3, 8)
    assert report["seconds"] == pytest.approx(span, abs=1e-5)
    assert report["worker_seconds"]["mean"] == pytest.approx(ran / 8, abs=1e-5)
    assert report["slowest"][0]["index"] == max(tasks, key=lambda task: task["seconds"])["index"]
    assert report["failures"] == [
        {"cause": "exit status 3", "tasks": 2, "index": 10, "stderr": "why 3"},
        {"cause": "exit status 4", "tasks": 1, "index": 11, "stderr": "why 4"},
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "script", "line"),
    [
        ((), "echo 'cannot read a' >&2; printf -- '-%.0s' {1..60} >&2", "cannot read a"),
        (("--stderr", "err"), "echo 'cannot read a' >&2", "cannot read a"),
        ((), "echo 'ERROR: no a'; echo done; echo STOP 1 >&2", "(stdout) ERROR: no a"),
        ((), "echo 3 cells are missing; echo bad a >&2", "bad a"),
    ],
    ids=["a rule", "in a file", "on stdout", "not a result"],
)
def test_a_failure_is_summed_up_by_its_telling_line_everywhere(here, options, script, line):
    assert f"| {line}\n" in here("run", *options, f"{script}; exit 1", status=1).stderr
    assert here.json("report", "last")[0]["failures"][0]["stderr"] == line
    assert f"| {line}\n" in here("explain", "last", 1).stdout
    assert f"exit status 1: {line}\n" in here("top", "--interval", "1ms").stdout


def test_the_summary_quotes_and_names_a_scripts_file(here):
    (here.cwd / "job.sh").write_text("#!/bin/sh\n#SBATCH -o %N.out\necho no reads >&2; exit 1\n")
    said = here("run", "--script", "job.sh", status=1).stderr
    [file] = here.cwd.glob("*.out")
    assert f"| no reads\n    The rest is in {file.name}.\n" in said
    assert "matrix logs" not in said


@pytest.mark.slow
def test_memory_is_reported_against_each_tasks_own_limit(here):
    hog = (sys.executable, "-c", "held = bytearray(b'x') * (60 << 20)")
    here("run", "--mem", "{}", *hog, "{}", ":::", "1G", "300M")
    [report] = here.json("report", "last")
    assert 60 << 20 < report["max_rss_bytes"]["minimum"] < 120 << 20
    assert any("% of its `--mem`" in advice for advice in report["advice"])
    rows = csv.DictReader(io.StringIO(here("report", "last", "--csv").stdout))
    assert [int(row["memory_limit_bytes"]) for row in rows] == [1 << 30, 300 << 20]


@pytest.mark.slow
def test_a_spreadsheet_and_a_terminal_take_the_users_text_as_text(here):
    values = ["=1+1", "@SUM(A1)", " -2", "\t+3", 'a,"b"\n\x1b[2J', b"\xff"]
    here("run", "true", ":::", *values)
    rows = list(csv.DictReader(io.StringIO(here("report", "last", "--csv").stdout)))
    cells = ["'=1+1", "'@SUM(A1)", "' -2", r"\t+3", r'a,"b"\n\x1b[2J', r"\xff"]
    assert [row["input"] for row in rows] == cells
    assert "\x1b" not in here("report", "last").stdout


def test_a_multi_node_task_is_drawn_on_the_cores_that_it_had(here):
    here("run", "--ranks", 5, "true")
    [report] = here.json("report", "last")
    assert report["utilisation"] == pytest.approx(5 / 8)


@pytest.mark.slow
def test_an_unfinished_job_says_what_is_left_out(here):
    here("submit", "--array", "1-3", HELD)
    here.until(lambda: started(here) == 3)
    assert "leave out 3 tasks that had not ended" in here("report", "last").stdout
    release(here)
    here("wait", "last")


@pytest.mark.slow
def test_an_executors_calls_are_reported_by_name(here):
    with package.Executor(here.dir) as pool:
        assert [pool.submit(abs, -n).result() for n in range(3)] == [0, 1, 2]
    [report] = here.json("report", pool.job)
    assert (report["succeeded"], report["workers"]) == (3, 8)
    assert "abs" in report["slowest"][0]["command"]


@pytest.mark.slow
def test_a_resumed_job_is_reported_without_a_cluster_and_without_what_it_inherited(matrix):
    matrix("run", "--cores", 2, "echo", ":::", "a", "b")
    matrix("run", "--cores", 2, "--resume", "echo", ":::", "a", "b", "c")
    [report] = matrix.json("report", "last", "--html", "page.html")
    assert [task["command"] for task in report["slowest"]] == ["echo c"]
    assert "2 tasks done before --resume" in (matrix.cwd / "page.html").read_text()
    assert "cannot write" in matrix("report", "last", "--html", "no/page.html", status=2).stderr
