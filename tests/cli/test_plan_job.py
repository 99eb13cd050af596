"""`matrix plan --job`. A queued job with no cluster up stays as it is while it is planned."""

import json

import pytest

from matrix.formats.plans import MAX_TASKS

PLAN = ("plan", "--job", "last", "--window", "1h")


def placed(done):
    return {task.pop("name"): task for task in json.loads(done.stdout)["placed"]}


@pytest.mark.parametrize(
    "words", [(), ("--job", 1), ("--window", "1h"), ("p.json", "--job", 1), ("-", "--cores", 2)]
)
def test_it_takes_a_file_or_a_job_with_its_window(matrix, words):
    assert "--job" in matrix("plan", *words, status=2).stderr


@pytest.mark.slow
def test_a_queued_job_is_refused_with_no_history_and_planned_with_some(matrix):
    work = ("--cpus", "1-4", "true", "{}", ":::", "a", "b", "c")
    matrix("submit", "--queue", *work)
    assert "matrix quote --sample" in matrix(*PLAN, status=2).stderr
    matrix("work", "--idle", "1s")
    done = matrix(*PLAN, "--json")
    assert placed(done) == {}
    assert done.stderr == "matrix: job 1 has no unfinished task, so there is nothing to plan\n"

    matrix("submit", "--queue", *work)
    done = matrix(*PLAN, "--json", "--cores", 2, "--html", "p.html")
    assert "3 tasks from 3 runs in job 1\nmatrix: on 1 node (2 cores, " in done.stderr
    assert sorted(task["start_s"] > 0 for task in placed(done).values()) == [False, False, True]
    assert all(list(task) == ["cores", "start_s"] for task in placed(done).values())
    assert "Plan for job 2" in (matrix.cwd / "p.html").read_text()

    (matrix.cwd / "elsewhere").mkdir()
    short = ("plan", "--job", 2, "--window", "0.001ms", "--dir", matrix.dir)
    done = matrix(*short, cwd=matrix.cwd / "elsewhere")
    assert sorted(row.split() for row in done.stdout.splitlines()[1:]) == [
        [name, "-", "-", "-"] for name in "123"
    ]
    assert "like this machine" in done.stderr
    assert "exceeds the window" in done.stderr


@pytest.mark.slow
def test_a_running_job_is_planned_from_its_own_successes_on_its_own_nodes(matrix):
    matrix("up", "--local-nodes", 2, "--cores", 3)
    matrix("submit", "--cpus", 2, "sleep", "{}", ":::", 0, 600, 600, 600)

    def is_under_way():
        [job] = matrix.json("status")
        return job["succeeded"] == 1 and job["running"] == 2

    matrix.until(is_under_way)
    up = matrix(*PLAN, "--json")
    assert "3 tasks from 1 run in job 1\nmatrix: on 2 nodes (3 cores, " in up.stderr
    assert "the 2 now running" in up.stderr
    assert sorted(placed(up)) == ["2", "3", "4"]
    first = [(task["node"], task["cores"]) for task in placed(up).values() if not task["start_s"]]
    assert sorted(first) == [("n0", 2), ("n1", 2)]
    matrix("down")
    down = matrix(*PLAN, "--json")
    assert "of the last cluster" in down.stderr
    assert placed(down) == placed(up)


@pytest.mark.slow
def test_tasks_that_cannot_be_planned_are_listed_with_the_reason(matrix):
    matrix("run", "--kind", "known", "true")
    (matrix.cwd / "flow.toml").write_text(
        "".join(
            f'[[task]]\nname = "{name}"\ncommand = "true"\n{more}\n'
            for name, more in {
                "first": 'kind = "known"',
                "child": 'kind = "known"\nafter = "first"',
                "wide": 'kind = "known"\nranks = 4',
                "new": 'kind = "new"',
            }.items()
        )
    )
    matrix("submit", "--queue", "--workflow", "flow.toml")
    done = matrix(*PLAN, "--json", "--cores", 2)
    assert list(placed(done)) == ["first"]
    assert "(child): other tasks of the job must end first" in done.stderr
    assert "(wide): no one node is large enough" in done.stderr
    assert "(new): no task of the same kind" in done.stderr

    matrix("submit", "--queue", "--after", 2, "--kind", "known", "--array", "1-12000", "true")
    done = matrix(*PLAN, "--json", "--method", "start")
    assert set(placed(done)) == set(map(str, range(1, MAX_TASKS + 1)))
    assert "the first of 12,000" in done.stderr
    assert "waits for have ended: 2" in done.stderr
