"""`tail`, `run --line-buffer`, and the output of earlier attempts."""

import pytest

from matrix import Executor
from tests.cli.support import HELD, release, started
from tests.futures.gates import block


def submit_held(here, script, *options, tasks=1):
    """Each task runs the script, waits for `release`, and prints a last line."""
    here("submit", *options, "--array", f"1-{tasks}", f"{script}; {HELD}; echo last {{}}")
    here.until(lambda: started(here) >= tasks)


def test_tail_shows_the_last_lines_of_each_running_task(here):
    submit_held(here, "seq {}0; printf 'Continue? '; echo warning {} >&2", tasks=3)
    assert here("tail", "last", "-n", 2).stdout == "".join(
        f"{n}: {n}0\n{n}: Continue? \n" for n in (1, 2, 3)
    )
    assert here("tail", "last", 2).stdout.split("\n") == [*map(str, range(12, 21)), "Continue? "]
    assert here.json("tail", "last", "2-3", "--stderr") == [
        {"index": n, "attempt": 1, "stderr": f"warning {n}\n"} for n in (2, 3)
    ]
    release(here)
    here("wait", "last")
    assert here("tail", "last", 2, "--lines", 1).stdout == "Continue? last 2\n"
    assert "has no running task" in here("tail", "last").stderr


@pytest.mark.slow
def test_each_state_of_a_progress_bar_is_a_line_with_its_task(here):
    submit_held(here, r"printf '\r%d/9' $(seq 9)", tasks=2)
    assert here("tail", "last", "-n", 2).stdout == "1: 8/9\n1: 9/9\n2: 8/9\n2: 9/9\n"
    here("cancel", "last")


@pytest.mark.slow
def test_a_file_that_tasks_append_to_is_printed_once(here):
    options = ("--append", "--stdout", "log", "-j", 2, "--array", "1-4")
    here("submit", *options, f"echo first {{}}; {HELD}; echo last {{}}")
    here.until(lambda: started(here) == 2)
    tail = here.start("tail", "last", "--follow")
    lines = [tail.stdout.readline()]
    release(here)
    lines += tail.stdout.readlines()
    assert "".join(x.partition(": ")[2] for x in lines) == (here.cwd / "log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["tail", "run"])
def test_the_end_of_an_attempt_is_printed_when_its_cluster_stops(matrix, command):
    script = f"trap 'echo off; exit' TERM; printf 'begun\\ncut '; {HELD}"
    matrix("up", "--cores", 1)
    if command == "tail":
        matrix("submit", script)
        watcher = matrix.start("tail", "last", "--follow")
    else:
        watcher = matrix.start("run", "--line-buffer", script)
    assert watcher.stdout.readline() == "begun\n"
    matrix("down")
    assert (watcher.stdout.read(), watcher.wait()) == ("cut off\n", 3)


@pytest.mark.parametrize("options", [(), ("--stdout", "out.{}")], ids=["kept", "in files"])
def test_follow_goes_on_to_the_last_line_of_tasks_that_start_later(here, options):
    here("submit", *options, "-j", 1, "--array", "1-2", f"seq 300000; {HELD}; echo last {{}}")
    here.until(lambda: started(here))
    tail = here.start("tail", "last", "--follow", "--lines", 1)
    assert tail.stdout.readline() == "1: 300000\n"
    release(here)
    second = "".join(f"2: {n}\n" for n in range(1, 300001))
    lines = tail.stdout.readlines()
    lines.remove("1: last 1\n")
    assert "".join(lines) == second + "2: last 2\n"
    assert tail.wait() == 0


@pytest.mark.slow
def test_follow_ends_with_the_tasks_that_it_was_given(here):
    script = (
        f"echo begun; test {{}} = 2 || {{ {HELD}; }}; until [ -e end.{{}} ]; do sleep 0.05; done"
    )
    here("submit", "--array", "1-2", f"{script}; echo ended")
    tail = here.start("tail", "last", 2, "-f")
    assert tail.stdout.readline() == "begun\n"
    (here.cwd / "end.2").touch()
    assert (tail.stdout.read(), tail.wait()) == ("ended\n", 0)
    here("cancel", "last")


@pytest.mark.slow
def test_tail_reads_every_piece_of_a_task_and_explains_silence(here):
    submit_held(here, "echo $MATRIX_NODE", "--nodes", 3)
    here.until(lambda: len(set(here("tail", "last").stdout.split())) == 3)
    assert "1 running task with no stderr yet" in here("tail", "last", "--stderr").stderr
    here("cancel", "last")


@pytest.mark.slow
def test_tail_follows_an_attempt_that_resume_has_adopted(here):
    script = f"echo first {{}}; {HELD}; echo last {{}}"
    here("submit", script, ":::", "b")
    here.until(lambda: started(here))
    here("submit", "--resume", script, ":::", "a", "b")
    tail = here.start("tail", "last", 2, "-f")
    assert tail.stdout.readline() == "first b\n"
    release(here)
    assert tail.stdout.read() == "last b\n"
    here("wait", "last")


@pytest.mark.slow
def test_tail_shows_what_a_function_prints(here):
    def speak(gate):
        print("from a function", flush=True)
        block(gate)

    with Executor(here.dir) as pool:
        try:
            pool.submit(speak, here.cwd)
            here.until(lambda: here("tail", "last").stdout == "1: from a function\n")
        finally:
            (here.cwd / "open").touch()


def test_line_buffer_prints_whole_lines_while_the_tasks_run(here):
    script = f"echo early; printf half; {HELD}; echo ' a line'; seq 200000 >&2"
    with (here.cwd / "err").open("w") as err:
        run = here.start(
            "run", "--line-buffer", "--tag", f"{script}; : {{}}", ":::", *"ab", stderr=err
        )
    assert sorted([run.stdout.readline(), run.stdout.readline()]) == ["a\tearly\n", "b\tearly\n"]
    release(here)
    assert sorted(run.stdout) == ["a\thalf a line\n", "b\thalf a line\n"]
    assert run.wait() == 0
    lines = (here.cwd / "err").read_text().splitlines()
    for tag in "ab":
        assert [x for x in lines if x[0] == tag] == [f"{tag}\t{n}" for n in range(1, 200001)]


@pytest.mark.slow
def test_line_buffer_with_keep_order_streams_only_the_first_task(here):
    script = f"echo a{{}}; {HELD}; echo b{{}}"
    run = here.start("run", "--line-buffer", "-k", script, ":::", 1, 2, 3)
    assert run.stdout.readline() == "a1\n"
    here.until(lambda: started(here) == 3)
    release(here)
    assert run.stdout.read().split() == ["b1", "a2", "b2", "a3", "b3"]


@pytest.mark.slow
def test_line_buffer_finishes_an_attempt_that_is_retried(here):
    script = f"echo try $MATRIX_ATTEMPT; {HELD}; echo end; echo why >&2; test $MATRIX_ATTEMPT = 2"
    run = here.start("run", "--line-buffer", "--retries", 1, script)
    assert run.stdout.readline() == "try 1\n"
    release(here)
    assert (run.stdout.read(), run.stderr.read().count("why\n")) == ("end\ntry 2\nend\n", 2)


def test_line_buffer_has_nothing_to_print_under_quiet(here):
    assert "--quiet" in here("run", "--line-buffer", "--quiet", "true", status=2).stderr


@pytest.mark.slow
def test_the_output_of_every_attempt_is_kept(here):
    script = "echo try $MATRIX_ATTEMPT; test $MATRIX_ATTEMPT = 4 && : {}"
    here("run", "--retries", 1, script, ":::", "x", status=1)
    here("retry", "last")
    here("wait", "last")
    assert here("logs", "last", "--tag").stdout == "x\ttry 4\n"
    everything = here("logs", "last", "--all-attempts")
    assert everything.stdout == "try 1\ntry 2\ntry 3\ntry 4\n"
    assert "task 1, attempt 3: exit status 1\n" in everything.stderr


@pytest.mark.slow
def test_a_task_that_was_cut_off_keeps_its_output_across_clusters_and_jobs(matrix):
    script = f"seq 9000; {HELD}; echo done"
    for number, command in enumerate([("submit", script), ("status",)], 1):
        matrix("up", "--cores", 1)
        matrix(*command)
        matrix.until(lambda: started(matrix))
        matrix("down")
        (matrix.cwd / "started.1").unlink()
        assert len(matrix.json("logs", 1, "--all-attempts")) == number
    release(matrix)
    matrix("run", "--resume", script)
    printed = "".join(f"{n}\n" for n in range(1, 9001))
    assert matrix.json("logs", "last", "--all-attempts") == [
        {"index": 1, "job": 1, "attempt": 1, "stdout": printed},
        {"index": 1, "job": 1, "attempt": 1, "stdout": printed},
        {"index": 1, "job": 2, "attempt": 1, "stdout": printed + "done\n"},
    ]
    assert "attempt 1 in job 1: cut off" in matrix("logs", "last", "--all-attempts").stderr


def test_append_keeps_what_attempts_and_tasks_wrote_to_one_file(here):
    (here.cwd / "log").write_text("before\n")
    options = ("--append", "--stdout", "log", "--retries", 1)
    here("run", *options, "echo {}$MATRIX_ATTEMPT; test $MATRIX_ATTEMPT = 2", ":::", "a", "b")
    assert sorted((here.cwd / "log").read_text().split()) == ["a1", "a2", "b1", "b2", "before"]
