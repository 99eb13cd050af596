"""`--kind` names what history and the report know tasks by."""

import os
import time

import pytest

from matrix import Executor, TaskError


def latest_is_known_as(here):
    estimate = here.json("explain", "last", 1)[0]["estimate"]
    return estimate["kind"], len(estimate["jobs"])


@pytest.mark.slow
def test_history_keeps_apart_what_has_one_program_and_joins_what_has_one_kind(here):
    here("run", "--kind", "align", "sleep 0.2")
    here("run", "--kind", "sort", "sleep 0.2")
    here("run", "--kind", "align", "env", "sleep", ":::", "0.2")
    assert latest_is_known_as(here) == ("align", 2)
    here("run", "sleep 0.2")
    assert latest_is_known_as(here) == ("sleep", 1)


@pytest.mark.slow
def test_a_workflows_report_has_a_row_for_each_kind(here):
    tasks = [("a", "sleep 0.2", "<slow>"), ("b", "false", "<slow>"), ("c", "true", None)]
    (here.cwd / "flow.toml").write_text(
        "".join(
            f'[[task]]\nname = "{name}"\ncommand = "{line}"\n' + f'kind = "{kind}"\n' * bool(kind)
            for name, line, kind in tasks
        )
    )
    here("run", "--workflow", "flow.toml", status=1)
    here("retry", "last", "--timeout", "1h")
    here("wait", "last", status=1)
    [report] = here.json("report", "last", "--html", "page.html")
    rows = {one["kind"]: (one["tasks"], one["failed"]) for one in report["kinds"]}
    assert rows == {"<slow>": (2, 1), None: (1, 0)}
    assert "<code>&lt;slow&gt;</code>" in (here.cwd / "page.html").read_text()
    assert "<slow>" in here("report", "last").stdout


@pytest.mark.slow
def test_functions_that_differ_in_kind_or_timeout_share_their_workers(matrix):
    matrix("up", "--cores", 1)
    options = [{"kind": "a"}, {"kind": "b", "timeout": 60}, {"retries": 1}, {"env": {"A": "1"}}]
    with Executor(matrix.dir) as pool:
        *alike, other = [pool.options(**one).submit(os.getpid).result() for one in options]
    assert len(set(alike)) == 1
    assert other not in alike
    assert [task["kind"] for task in matrix.json("tasks", pool.job)] == ["a", "b", None, None]
    kinds = matrix.json("report", pool.job)[0]["kinds"]
    assert {one["kind"]: one["tasks"] for one in kinds} == {"a": 1, "b": 1, "getpid()": 2}


@pytest.mark.slow
def test_a_shared_worker_keeps_to_the_timeout_of_each_call(matrix):
    matrix("up", "--cores", 1)
    with Executor(matrix.dir) as pool:
        pool.submit(os.getpid).result()
        with pytest.raises(TaskError, match="time"):
            pool.options(timeout=0.1).submit(time.sleep, 600).result()


def test_an_empty_kind_is_refused(matrix):
    assert "a kind is a name" in matrix("run", "--kind", "", "true", status=2).stderr
