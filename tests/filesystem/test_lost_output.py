"""Success means that the user has the output."""

import errno
import os
import signal
from pathlib import Path

import pytest

from matrix.cli.render.task_output import OutputPrinter
from matrix.cli.render.terminal import OutputFailed
from tests.cli.support import HELD, counts, daemons, release, words
from tests.conftest import PATIENCE_S

LARGE = "".join(f"{n}\n" for n in range(1, 20001))
SCRIPT = "echo {} >> ran; if [ {} = small ]; then echo small; else seq 20000; fi"


def cut_short(matrix, job):
    for file in (matrix.dir / f"output/{job}").iterdir():
        os.truncate(file, 10)


def delete(matrix, job):
    for file in (matrix.dir / f"output/{job}").iterdir():
        file.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("damage", [cut_short, delete])
def test_resume_runs_the_tasks_whose_output_is_lost_and_says_why(matrix, damage):
    command = (SCRIPT, ":::", "a", "small", "b")
    matrix("up", "--cores", 2)
    matrix("run", "--quiet", *command)
    matrix("run", "--resume", *command)
    damage(matrix, 1)
    damage(matrix, 2)
    assert "bytes of its stdout are lost" in matrix("logs", 2, status=1).stderr

    for options in (("--dry-run",), ()):
        said = matrix("run", "--resume", *options, *command).stderr
        assert "1 already done, 2 to run" in said
        assert "the output of 2 tasks that had succeeded is lost" in said
    assert sorted(words(matrix.cwd / "ran")) == ["a", "a", "b", "b", "small"]
    assert matrix("logs", "last").stdout == LARGE + "small\n" + LARGE
    assert "lost" not in matrix("run", "--resume", *command).stderr


@pytest.mark.slow
def test_resume_takes_an_older_success_that_still_has_its_output(matrix):
    matrix("up", "--cores", 1)
    for _ in range(2):
        matrix("run", "--quiet", "seq", 20000)
    delete(matrix, 2)
    said = matrix("run", "--resume", "seq", 20000).stderr
    assert "1 already done" in said
    assert "lost" not in said
    assert matrix("logs", "last").stdout == LARGE


@pytest.mark.slow
def test_a_run_that_finds_output_lost_says_so_and_fails(matrix):
    matrix("up", "--cores", 2)
    script = f"if [ {{}} = 1 ]; then {HELD}; else seq 20000; fi"
    run = matrix.start("run", "--keep-order", "--array", "1-13", script)
    matrix.until(lambda: (matrix.cwd / "started.1").exists())
    matrix.until(lambda: counts(matrix).get("succeeded") == 12)
    cut_short(matrix, 1)
    release(matrix)
    said = run.communicate(timeout=PATIENCE_S)[1]
    assert run.returncode == 1
    assert said.count("bytes of its stdout are lost") == 10
    assert "2 more outputs lost" in said
    assert "use --resume" in said


@pytest.mark.slow
def test_a_run_that_cannot_print_says_where_the_output_is(matrix):
    script = f"seq 20000; [ {{}} = 1 ] || {{ {HELD}; }}"
    with Path("/dev/full").open("w") as full:
        said = matrix("run", "--cores", 1, "--array", "1-2", script, stdout=full, status=1).stderr
    assert "`matrix logs 1` prints the whole output" in said
    assert "not confirmed" not in said
    assert counts(matrix) == {"succeeded": 1, "cancelled": 1}
    assert matrix("logs", 1, 1).stdout == LARGE


@pytest.mark.slow
def test_a_run_that_cannot_print_does_not_wait_for_a_cluster_that_cannot_answer(matrix):
    """`run` prints to a terminal that fails as it is closed, after the daemon has stopped."""
    matrix("up", "--cores", 1)
    [daemon] = daemons(matrix)
    reader, writer = os.openpty()
    run = matrix.start("run", "seq", 500_000, stdout=writer)
    os.close(writer)
    os.read(reader, 1)
    daemon.send_signal(signal.SIGSTOP)
    os.close(reader)
    said = run.communicate(timeout=PATIENCE_S)[1]
    daemon.send_signal(signal.SIGCONT)
    assert run.returncode == 1
    assert "`matrix logs 1`" in said
    assert "has not confirmed that job 1 has ended" in said


def test_a_full_disk_that_shows_only_on_closing_is_noticed(tmp_path, monkeypatch, capfd):
    def close_as_on_nfs(descriptor):
        monkeypatch.undo()
        os.close(descriptor)
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    with pytest.raises(OutputFailed) as failure, OutputPrinter(tmp_path):
        monkeypatch.setattr(os, "close", close_as_on_nfs)
    assert failure.value.exit_code == 1
    assert "cannot write to standard output: Disk quota" in capfd.readouterr().err
