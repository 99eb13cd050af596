"""Several jobs in one call, and what `status` and `tasks` show."""

import sys
import time
from typing import get_args

import pytest

from matrix.cli.render.job_table import job_lines
from matrix.client.query.job_command import template
from matrix.formats.commands import compile_command
from matrix.formats.placeholders import Columns
from matrix.model.job import JobSpec
from matrix.model.states import State
from tests.cli.support import HELD, counts, release, started

NOW = 1e6


def submit(matrix, *arguments):
    return matrix("submit", *arguments).stdout.strip()


def shown(matrix, *arguments, **options):
    return [str(row["job"]) for row in matrix.json(*arguments, **options)]


def job(count=0, **fields):
    states = dict.fromkeys(get_args(State), count)
    known = {"job": 1, "name": None, "total": 5, "command": "./sim {}", "submitted": NOW - 300}
    return states | known | fields


def test_a_script_finds_every_column_where_it_always_was():
    heading, row = (line.split() for line in job_lines([job(ready=5)], NOW, None))
    assert heading[3:] == [*map(str.upper, get_args(State)), "AGE", "COMMAND"]
    assert row == ["1", "-", "5", "0", "5", "0", "0", "0", "0", "0", "5m", "./sim", "{}"]


def test_a_narrow_terminal_loses_only_the_empty_columns():
    heading, row = job_lines([job(ready=4, failed=1, command="a\n" * 100)], NOW, 80)
    assert heading.split() == ["JOB", "NAME", "TOTAL", "READY", "FAILED", "AGE", "COMMAND"]
    assert (len(row), row[-3:], "\n" in row) == (80, "...", False)


def test_a_long_name_and_every_state_still_fit():
    lines = job_lines([job(100, name="n" * 200, command="c" * 200)], NOW, 80)
    assert max(map(len, lines)) == 80
    assert lines[1].split().count("100") == len(get_args(State))


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["gzip", "'a b'", "'{} (1)'", "{}.gz"], ()),
        (["sort {} | uniq > {/.}.{#}"], ()),
        (["cp", "{1}", "{2/}"], ()),
        (["./align", "{reads.}", "{sample}"], ("sample", "reads")),
    ],
)
def test_a_jobs_command_is_shown_as_it_was_typed(words, names):
    command = compile_command(
        [word.strip("'").encode() for word in words],
        Columns(2 if names or "{1}" in words else 1, names),
        append=False,
        pipefail=True,
        environment={},
    ).command
    assert template(JobSpec(command=command, directory=b"/", columns=names)) == " ".join(words)


def test_a_file_of_commands_is_shown_by_its_first(here):
    began = time.time()
    here("run", "--file", "-", input="echo one\necho two\n")
    [row] = here.json("status", "last")
    assert row["command"] == "echo one"
    assert row["submitted"] == pytest.approx(began, abs=600)


@pytest.mark.slow
def test_a_list_is_waited_for_and_the_worst_status_counts(here):
    bad, good = submit(here, "false"), submit(here, "--name", "good", HELD)
    waiting = here.start("wait", f"{bad},good")
    assert "1 failed" in waiting.stderr.readline()
    assert shown(here, "status", "--active") == [good]
    assert shown(here, "status", "--active", f"{bad},{good}") == [good]
    release(here)
    assert f"job {good}: 1 task succeeded" in waiting.stderr.read()
    assert waiting.wait() == 1
    assert shown(here, "status", f"last, {bad},good,") == [good, bad]
    assert "no job is unfinished" in here("status", "--active").stderr


@pytest.mark.slow
def test_one_bad_job_changes_nothing_and_a_chain_is_cancelled_and_forgotten_whole(here):
    done = shown(here, "wait", submit(here, "echo kept"))[0]
    first = submit(here, HELD)
    second = submit(here, "--after-any", first, "touch ran")
    here.until(lambda: started(here))
    assert "no job nope" in here("cancel", f"{first},nope", status=2).stderr
    assert "one job" in here("cancel", f"{first},{second}", 1, status=2).stderr
    assert "not finished" in here("forget", f"{done},{second}", status=2).stderr
    assert (counts(here, first), here("logs", done).stdout) == ({"running": 1}, "kept\n")

    assert [row["cancelled"] for row in here.json("cancel", f"{first},{second}")] == [1, 1]
    assert not (here.cwd / "ran").exists()
    assert shown(here, "forget", f"{first},{second}") == [first, second]
    assert {first, second}.isdisjoint(shown(here, "status"))


@pytest.mark.slow
def test_a_name_with_a_comma_wins_over_the_list(here):
    one, two = submit(here, "true"), submit(here, "true")
    named = submit(here, "--name", f"{one},{two}", "true")
    assert shown(here, "wait", f"{one},{two}") == [named]
    assert "end it with a comma" in here("status", f"{one},{two}").stderr
    assert shown(here, "wait", f"{one},{two},") == [one, two]


@pytest.mark.slow
def test_with_no_cluster_each_job_gets_its_answer_and_one_cluster_serves_all(matrix):
    matrix("up", "--cores", 1)
    matrix("run", "false", status=1)
    for _ in range(2):
        matrix("submit", HELD)
    matrix("down")
    said = matrix("wait", "2,1,3", status=3).stderr
    assert all(part in said for part in ("2 is unfinished", "1: 1 failed", "3 is unfinished"))
    assert shown(matrix, "status", "--active") == ["2", "3"]
    matrix("cancel", "2,3")
    matrix("forget", "3,1,2")
    assert max(int(epoch.name) for epoch in matrix.dir.glob("epochs/*")) == 3


@pytest.mark.slow
def test_tasks_are_sorted_by_their_seconds_so_far_or_their_memory(here):
    hog = f"{sys.executable} -c 'held = bytearray(b\"x\") * ({{}} << 20)'"
    number = submit(here, f"if [ {{}} = 0 ]; then {HELD}; else {hog}; fi", ":::", 40, 0, 120)
    here.until(lambda: counts(here, number) == {"succeeded": 2, "running": 1})

    def order(key):
        return [task["index"] for task in here.json("tasks", number, "--sort", key)]

    assert order("memory") == [3, 1, 2]
    here.until(lambda: order("seconds")[0] == 2)
    [running] = here.json("tasks", number, "--state", "running")
    assert running["seconds"] is None
    heading, top, second, _ = (
        line.split() for line in here("tasks", number, "--sort", "seconds").stdout.splitlines()
    )
    at = heading.index("MEMORY") - 1  # "EXIT CODE" is two words.
    assert float(top[at - 1]) > running["running_seconds"] > 0
    assert (top[at], second[at][-1]) == ("-", "M")
    release(here)
    here("wait", number)


@pytest.mark.slow
def test_a_name_says_which_unfinished_jobs_it_passes_over(here):
    here("run", "--name", "twin", "true")
    older = ",".join(submit(here, "--name", "twin", HELD) for _ in range(2))
    newest = submit(here, "--name", "twin", "true")
    for command in ("wait", "cancel", "retry", "tasks"):
        said = here(command, "twin").stderr
        assert said.count(f"twin means job {newest}. The older jobs {older} are unfinished") == 1
    assert "older" not in here("wait", "last").stderr
    here("cancel", older)
    assert "older" not in here("forget", "twin").stderr
