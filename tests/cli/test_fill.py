"""`--fill` as users type it."""

import pytest

from matrix.cli.commands.run import run_command

# The task of `wait` ends only when it is killed, unless there is a file `go`.
TASK = "echo {}; [ {} != wait ] || [ -e go ] || exec sleep 1000"


@pytest.mark.parametrize(
    ("typed", "window_s", "words"),
    [
        ("--fill 2m ./sim", 120, ["./sim"]),
        ("--fill=90s ./sim", 90, ["./sim"]),
        ("--fill 01:30:00 --cpus 2 ./sim", 5400, ["./sim"]),
        ("--fill ./sim 2m", float("inf"), ["./sim", "2m"]),
        ("--cpus 2 --fill sleep 2", float("inf"), ["sleep", "2"]),
        ("-kj 4 --fill ./sim", float("inf"), ["./sim"]),
        ("-j4 --fill ./sim", float("inf"), ["./sim"]),
        ("--fill --file f", float("inf"), []),
        ("--file f --fill", float("inf"), []),
        ("--fill -- 7z a", float("inf"), ["7z", "a"]),
        ("--name --fill ./sim", None, ["./sim"]),
        ("./sim --fill red", None, ["./sim", "--fill", "red"]),
    ],
)
def test_the_window_may_be_left_out_before_a_command(typed, window_s, words):
    given = run_command.make_context("run", typed.split()).params
    assert (given["fill"], list(given["words"])) == (window_s, words)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fill", "2x"], "is not a duration"),
        (["--fill", "0s"], "is zero"),
        (["--fill="], "is not a duration"),
        (["--fill", "1m", "--order", "size"], "chooses the order itself"),
        (["--fill"], "no time limit to fill"),
        (["--queue", "--fill", "1m"], "Give --fill alone"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_filled_is_refused(cluster, options, message):
    assert message in cluster("submit", *options, "true", status=2).stderr


@pytest.mark.slow
def test_a_job_that_fits_its_window_succeeds(cluster):
    assert cluster("run", "--fill", "1h", "-k", "echo", ":::", 1, 2, 3).stdout == "1\n2\n3\n"


@pytest.mark.slow
def test_what_a_window_leaves_over_is_reported_and_resumed(matrix):
    work = "--cores", 3, "-k", TASK, ":::", "a", "wait", "b"
    ran = matrix("run", "--fill", "8s", *work, status=4)
    assert ran.stdout == "a\nb\n"
    assert "2 succeeded, and 1 task did not fit the window" in ran.stderr
    assert "1 had started" in ran.stderr
    assert "did not fit the window" in matrix("wait", 1, status=4).stderr
    assert "the window of --fill has ended" in matrix("story", 1, 2).stdout
    matrix.until(lambda: {node["state"] for node in matrix.json("nodes")} == {"left"})
    assert matrix("status").stderr == "matrix: held, until `matrix release JOB`: 1\n"
    (matrix.cwd / "go").touch()
    assert matrix("run", "--resume", *work).stdout == "wait\n"


@pytest.mark.slow
def test_history_lets_a_daemon_leave_out_what_would_not_end_in_time(matrix):
    long = "touch began; sleep 7\n"
    (matrix.cwd / "old.txt").write_text(long + "sleep 1\n" * 7)
    (matrix.cwd / "new.txt").write_text(long + "sleep 1\n" * 100)
    matrix("up", "--cores", 8)
    matrix("run", "--file", "old.txt")
    (matrix.cwd / "began").unlink()
    ran = matrix("run", "--fill", "6s", "--file", "new.txt", status=4)
    assert not (matrix.cwd / "began").exists(), ran.stderr
    assert matrix.json("status", 2)[0]["held"]
    assert "left out by --fill" in matrix("story", 2, 1).stdout
