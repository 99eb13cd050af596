import json

import pytest

from tests.cli.support import HELD, counts, release, started, words

pytestmark = pytest.mark.slow

FLOW = ("--workflow", "flow.toml")


def save(matrix, **tasks):
    """Each task is its keys. By default it notes that it ran, and fails if told to."""
    lines = []
    for name, keys in tasks.items():
        script = f"echo {name} >> ran; test ! -e break.{name}"
        table = {"name": name, "command": script, **keys}
        lines += ["[[task]]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    (matrix.cwd / "flow.toml").write_text("\n".join(lines))


def take_ran(matrix):
    ran = words(matrix.cwd / "ran")
    (matrix.cwd / "ran").unlink()
    return ran


def test_each_task_has_its_own_options_and_the_command_lines_as_defaults(here):
    report = "echo {} $MATRIX_CPUS $A $B ${PWD##*/}"
    (here.cwd / "sub").mkdir()
    save(
        here,
        own={"command": report, "cpus": 1, "env": ["B={name}"], "cwd": "sub", "after": "plain"},
        plain={"command": report},
        filed={"command": "false | echo kept", "stdout": "out/{name}.{#}", "no-pipefail": True},
        slow={"command": "sleep 600", "timeout": "0.1s"},
    )
    said = here("run", "-k", "--tag", "-c", 2, "--env", "A=a", "--env", "B=b", *FLOW, status=1)
    assert said.stdout == f"own\t{{}} 1 a own sub\nplain\t{{}} 2 a b {here.cwd.name}\n"
    assert (here.cwd / "out/filed.3").read_text() == "kept\n"
    assert "task 4 (slow): timed out after 0.1s: sleep 600" in said.stderr
    first = here.json("tasks", "last")[0]
    assert (first["index"], first["name"], first["command"]) == (1, "own", report)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cpus": 99}, "no node can run"),
        ({"cpus": True}, "cpus takes a whole number"),
        ({"mem": "4"}, "is not a size"),
        ({"launch": "once"}, "needs --ranks"),
        ({"stdout": "./log"}, "task 'a' would both write"),
    ],
)
def test_a_task_that_cannot_run_is_named_before_any_runs(here, keys, message):
    save(here, a={"stdout": "log"}, b=keys)
    said = here("run", *FLOW, status=2).stderr
    assert "task 'b': " in said
    assert message in said
    assert not (here.cwd / "ran").exists()


def test_tasks_may_append_to_one_file_unless_another_reads_it(here):
    tasks = {"a": {"command": "echo a"}, "b": {"command": "echo b", "after": "a"}}
    save(here, **tasks)
    here("run", "--stdout", "log", "--append", *FLOW)
    assert words(here.cwd / "log") == ["a", "b"]
    save(here, **tasks, c={"inputs": "log", "stdout": "none"})
    said = here("run", "--stdout", "log", "--append", *FLOW, status=2).stderr
    assert "task 'b': it and task 'a' would both write" in said


def test_a_failure_skips_only_its_descendants_and_retry_revives_them(here):
    save(here, c={"after": ["b", "free"]}, b={"after": "a", "cpus": 2}, a={}, free={})
    (here.cwd / "break.a").touch()
    states = {row["name"]: row["state"] for row in here.json("run", *FLOW, status=1)}
    assert states == {"a": "failed", "b": "skipped", "c": "skipped", "free": "succeeded"}
    assert sorted(take_ran(here)) == ["a", "free"]
    why = "task 1 (c), as task 2 (b) was skipped, because task 3 (a) failed"
    assert why in here("explain", "last").stdout

    (here.cwd / "break.a").unlink()
    assert "retrying 3 tasks" in here("retry", "last").stderr
    here("wait", "last")
    assert take_ran(here) == ["a", "b", "c"]


def test_a_waiting_task_is_explained_followed_and_cancelled(here):
    save(
        here,
        a={"command": HELD},
        b={"after": "a"},
        c={"after": "b"},
        d={"after": "a", "command": "echo d"},
    )
    here("submit", *FLOW)
    here.until(lambda: counts(here) == {"running": 1, "waiting": 3})
    follower = here.start("logs", "last", 4, "--follow")
    assert here("explain", "last", 3).stdout.startswith("task 3 (c) waiting: for task 2 (b)\n")
    assert "task 2 cancelled" in here("cancel", "last", 2).stderr
    release(here)
    assert "2 succeeded, 1 cancelled, 1 skipped" in here("wait", "last", status=1).stderr
    assert follower.communicate()[0] == "d\n"


def test_resume_reruns_what_did_not_succeed_and_the_descendants_of_what_is_rerun(here):
    tasks = {"c": {"after": "b"}, "b": {"after": "a"}, "a": {}, "free": {}}
    save(here, **tasks)
    here("run", *FLOW)
    take_ran(here)
    save(here, **tasks | {"a": {"command": "echo edited >> ran"}})
    dry = here("run", "--dry-run", "--resume", *FLOW).stdout
    assert [line.split()[1] for line in dry.splitlines()] == ["edited", "b", "c"]
    (here.cwd / "break.b").touch()
    assert "1 already done, 3 to run" in here("run", "--resume", *FLOW, status=1).stderr
    assert take_ran(here) == ["edited", "b"]

    # The first job's successes of b and c came before the edit, and so do not count.
    (here.cwd / "break.b").unlink()
    assert "2 already done, 2 to run" in here("run", "--resume", *FLOW).stderr
    assert take_ran(here) == ["b", "c"]


def test_resume_tells_identical_tasks_apart_by_name(here):
    step = {"command": "echo $MATRIX_TASK >> ran; test $MATRIX_TASK = 2"}
    save(here, a=step, b=step)
    here("run", *FLOW, status=1)
    take_ran(here)
    here("run", "--resume", *FLOW, status=1)
    assert take_ran(here) == ["1"]


def test_a_workflow_and_a_job_after_it_continue_after_down_and_up(matrix):
    save(matrix, a={}, held={"command": HELD, "after": "a"}, b={"after": "held", "retries": 1})
    matrix("up")
    matrix("submit", *FLOW)
    matrix("submit", "--after", 1, "echo later >> ran")
    matrix.until(lambda: started(matrix))
    matrix("down")
    assert counts(matrix, 1) == {"succeeded": 1, "ready": 1, "waiting": 1}
    assert matrix("explain", 1, 3).stdout.startswith("task 3 (b) waiting: for task 2 (held)\n")
    assert "paused" in matrix("run", "--after", 1, "true", status=2).stderr
    release(matrix)
    matrix("up")
    matrix("wait", 2)
    assert take_ran(matrix) == ["a", "b", "later"]


def job(matrix, *arguments):
    return int(matrix("submit", *arguments).stdout)


def test_jobs_after_a_failure_are_skipped_and_its_retry_revives_them_down_the_line(here):
    first = job(here, "--array", "1-3", f"{HELD}; test {{}} != 3 -o -e fixed")
    each = job(here, "--after-each", first, "--array", "2-3", "echo each{} >> ran")
    last = job(here, "--after", each, "--after-any", first, "echo last >> ran")
    regardless = job(here, "--after-any", first, "true")
    assert here("explain", last).stdout.startswith(
        f"1 task waiting: for job {each} to succeed and job {first} to end\n"
    )
    assert f"job {each} comes after job {first}" in here("forget", first, status=2).stderr
    release(here)
    here("wait", regardless)
    assert f"because job {each} did not succeed" in here("wait", last, status=1).stderr
    assert f"task 3 of job {first} failed" in here("explain", each, 3).stdout
    assert take_ran(here) == ["each2"]

    (here.cwd / "fixed").touch()
    said = here("retry", first).stderr
    assert [int(line.split()[2][:-1]) for line in said.splitlines()] == [first, each, last]
    here("wait", last)
    assert take_ran(here) == ["each3", "last"]


def test_a_job_that_could_never_start_is_refused(here):
    first = job(here, "--array", "1-9:2", "false")
    assert "there is no job nope" in here("submit", "--after", "nope", "true", status=2).stderr
    said = here("submit", "--after-each", first, "--array", "3,4", "true", status=2).stderr
    assert f"job {first} has no task 4" in said
    again = ("--resume", "--after", first, "--array", "1", "false")
    assert "would cancel" in here("submit", *again, status=2).stderr


def test_resume_names_the_jobs_that_waited_for_the_one_it_supersedes(here):
    old = job(here, "-j", 1, "--array", "1-2", HELD)
    later = job(here, "--after", old, "true")
    said = here("submit", "--resume", "--array", "1-2", HELD)
    assert f"job {later} comes after job {old}, which is superseded" in said.stderr
    assert f"--resume --after {int(said.stdout)}" in said.stderr
    release(here)
    assert "1 skipped" in here("wait", later, status=1).stderr
    here("wait", "last")


def test_a_job_whose_last_tasks_are_adopted_still_lets_later_jobs_run(here):
    old = job(here, HELD)
    later = job(here, "--after", old, "true")
    here.until(lambda: counts(here, old) == {"running": 1})
    assert "comes after" not in here("submit", "--resume", HELD).stderr
    release(here)
    here("wait", later)
    here("wait", "last")


@pytest.mark.parametrize(
    ("shape", "edges"),
    [("fan-in", [(0, 2), (1, 2)]), ("fan-out", [(0, 1), (0, 2)]), ("pipeline", [(0, 1), (1, 2)])],
)
def test_a_graph_benchmark_runs_its_tasks_in_the_graphs_order(here, shape, edges):
    figures = json.loads(here("bench", shape, "--json", "--tasks", 3, "--seconds", 0.05).stdout)
    assert figures["tasks"] == 3
    tasks = here.json("tasks", figures["job"])
    assert all(tasks[parent]["ended"] <= tasks[child]["started"] for parent, child in edges)
