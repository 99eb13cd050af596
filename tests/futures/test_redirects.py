"""`stdout=` and `stderr=` for functions."""

import ctypes
import os
import signal
import subprocess
import sys

import pytest

from matrix import TaskError
from matrix.futures.worker.redirects import CallFiles
from matrix.model.command import Command
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import Attempt
from matrix.model.pattern import Pattern

pytestmark = pytest.mark.slow


def test_each_item_has_a_file_with_what_python_and_c_and_children_print(pool, tmp_path, capsys):
    def talk(word):
        subprocess.run(["echo", word], check=True)
        print("python", end="")
        ctypes.CDLL(None).printf(b"c")
        print("kept", file=sys.stderr)
        return os.environ["MATRIX_TASK"]

    indexes = pool.options(cwd=tmp_path, stdout="made/{#}.out").map(talk, "abcde")
    texts = [(tmp_path / f"made/{index}.out").read_text() for index in indexes]
    assert texts == [f"{word}\npythonc" for word in "abcde"]
    assert capsys.readouterr() == ("", "kept\n" * 5)


def test_one_file_takes_both_streams_and_what_a_crashed_call_printed(pool, tmp_path):
    def crash():
        print("one")
        print("two", file=sys.stderr)
        print("three")
        os.kill(os.getpid(), signal.SIGKILL)

    (log := tmp_path / "log").write_text("a longer text from an earlier run\n")
    assert pool.options(stdout=log, stderr=log).submit(crash).exception().reason == "signal"
    assert log.read_text() == "one\ntwo\nthree\n"


def test_a_file_that_cannot_be_opened_fails_a_call_as_it_does_a_command(pool, tmp_path):
    blocked = pool.options(stdout=tmp_path, stderr="none")
    for error in (blocked.submit(abs, 1).exception(), blocked.shell("true").exception()):
        assert isinstance(error, TaskError)
        assert error.reason == "launch"
        assert f"cannot write to '{tmp_path}': Is a directory" in str(error)


def test_a_map_refuses_one_file_for_all_its_tasks(pool, tmp_path):
    with pytest.raises(ValueError, match="each task of this map would empty"):
        pool.options(stdout=tmp_path / "out").map(print, "ab")


def test_storing_the_value_of_a_fused_call_does_not_empty_its_file(tmp_path):
    spec = JobSpec(command=Command(), directory=bytes(tmp_path), stdout=Pattern((b"out",)))
    files = CallFiles.of(spec)

    def step(attempt_id, text):
        files.begin(Attempt(attempt_id, 1, 1, []))
        os.write(1, text)
        files.end()
        return (tmp_path / "out").read_bytes()

    assert [step(1, b"call"), step(1, b""), step(2, b"again")] == [b"call", b"call", b"again"]
