import pytest

from tests.cli.support import HELD, counts, release, started, words


@pytest.mark.slow
def test_an_edited_list_runs_exactly_what_has_not_succeeded(here):
    def save(*names):
        lines = (f"echo {name} >> ran; test -e fixed -o {name} != b\n" for name in names)
        (here.cwd / "list").write_text("".join(lines))

    resume = ("--resume", "--file", "list")
    save("a", "b", "c", "d")
    assert "0 already done, 4 to run" in here("run", *resume, status=1).stderr
    [old] = here.json("status", "last")
    (here.cwd / "ran").unlink()
    (here.cwd / "fixed").touch()
    save("new", "d", "b", "a")

    dry = here("run", "--dry-run", *resume)
    assert [line.split()[1] for line in dry.stdout.splitlines()] == ["new", "b"]
    assert "2 already done, 2 to run" in dry.stderr
    assert here.json("status", "last") == [old]

    assert "2 already done, 2 to run" in here("run", *resume).stderr
    assert sorted(words(here.cwd / "ran")) == ["b", "new"]
    assert "4 already done, 0 to run" in here("run", *resume).stderr
    assert "taken over" in here("retry", old["job"], status=2).stderr


@pytest.mark.slow
def test_identical_tasks_are_counted_once_however_many_jobs_show_them(here):
    for total, done in ((3, 0), (3, 3), (10, 3)):
        said = here("run", "--resume", "echo {} >> ran", ":::", *"x" * total)
        assert f"{done} already done, {total - done} to run" in said.stderr
    assert len(words(here.cwd / "ran")) == 10


@pytest.mark.slow
def test_the_directory_and_variables_are_part_of_a_task_and_other_options_are_not(here):
    def done(*options, **where):
        said = here("run", "--dry-run", "--resume", *options, "true", ":::", 1, **where)
        return said.stdout == ""

    here("run", "--env", "V={}", "true", ":::", 1)
    (here.cwd / "other").mkdir()
    assert done("--env", "V=1", "--cpus", 2)
    assert not done("--env", "V=2")
    assert not done("--env", "V=1", cwd=here.cwd / "other")


@pytest.mark.slow
def test_inherited_logs_outlive_the_job_that_made_them(here):
    large = here("run", "-k", "--name", "old", "seq", ":::", 2, 50_000).stdout
    assert here("run", "--resume", "seq", ":::", 1, 2, 50_000).stdout == "1\n"
    here("forget", "old")
    assert counts(here) == {"succeeded": 3}
    assert here("logs", "last").stdout == "1\n" + large


@pytest.mark.slow
def test_resume_refuses_while_a_live_run_owns_the_tasks(here):
    first = here.start("run", HELD)
    here.until(lambda: started(here))
    assert "another `matrix run`" in here("run", "--resume", HELD, status=2).stderr
    release(here)
    assert first.wait() == 0


def test_resumes_that_start_together_run_each_task_once(here):
    command = ("run", "--resume", "--array", "1-20", "echo {} >> ran")
    runs = [here.start(*command) for _ in range(3)]
    statuses = {run.wait() for run in runs}
    assert statuses in ({0}, {0, 2})
    assert sorted(map(int, words(here.cwd / "ran"))) == list(range(1, 21))


@pytest.mark.slow
def test_a_superseded_jobs_unfinished_tasks_never_run(matrix):
    script = f"test {{}} = a || {{ {HELD}; }}; echo {{}} >> ran"
    matrix("up", "--cores", 3)
    matrix("submit", script, ":::", "a", "b", "dropped")
    matrix.until(lambda: counts(matrix).get("succeeded"))
    matrix("submit", HELD)
    matrix("down")
    release(matrix)
    said = matrix("run", "--resume", script, ":::", "a", "b").stderr
    assert "1 already done, 1 to run" in said
    assert "supersedes unfinished jobs: 1\n" in said
    assert "stay paused until `matrix up`: 2\n" in said
    matrix("up")
    matrix("wait", 2)
    assert counts(matrix, 1) == {"succeeded": 1, "cancelled": 2}
    assert words(matrix.cwd / "ran") == ["a", "b"]
