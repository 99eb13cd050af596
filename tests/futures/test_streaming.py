"""`stream=True`."""

import os
import sys
import threading
from types import SimpleNamespace

import pytest

from matrix import Executor
from matrix.futures.future import TaskFuture
from matrix.futures.results import streaming
from matrix.futures.results.printing import Printer
from matrix.model.outcome import Outcome
from matrix.model.records import Result
from matrix.model.states import StateCode
from tests.conftest import until
from tests.futures.gates import block

pytestmark = pytest.mark.slow


@pytest.fixture
def shown(monkeypatch):
    """Returns a function that starts recording. pytest replaces the streams after fixtures."""

    def record():
        writes = SimpleNamespace(stdout=[], stderr=[])
        for name, texts in vars(writes).items():
            monkeypatch.setattr(sys, name, SimpleNamespace(write=texts.append, flush=lambda: None))
        return writes

    return record


def test_whole_lines_come_while_a_function_runs_and_none_twice(pool, shown, tmp_path):
    def talk():
        print("warning", file=sys.stderr)
        print("one\ntw", end="", flush=True)
        block(tmp_path)
        print("ö\nlast", end="")

    writes = shown()
    future = pool.options(stream=True).submit(talk)
    try:
        until(lambda: writes.stdout and writes.stderr)
        assert (writes.stdout, writes.stderr) == (["one\n"], ["warning\n"])
    finally:
        (tmp_path / "open").touch()
    future.result()
    assert (writes.stdout, writes.stderr) == (["one\n", "twö\n", "last"], ["warning\n"])
    until(lambda: all(thread.name != "matrix-stream" for thread in threading.enumerate()))


def test_every_attempt_of_a_command_is_printed_and_its_result_has_the_last(pool, shown, tmp_path):
    writes = shown()
    future = pool.options(stream=True, retries=2, cwd=tmp_path).shell(
        "n=$MATRIX_ATTEMPT; echo begin $n; until [ $n != 2 -o -e open ]; do sleep 0.01; done;"
        "echo end $n; [ $n = 3 ]"
    )
    try:
        until(lambda: "begin 2\n" in writes.stdout)
    finally:
        (tmp_path / "open").touch()
    assert future.result().stdout == b"begin 3\nend 3\n"
    lines = "".join(writes.stdout).splitlines()
    assert sorted(lines) == [f"{word} {n}" for word in ("begin", "end") for n in (1, 2, 3)]


def test_every_rank_is_streamed(pool, shown, tmp_path):
    def talk():
        print("begin", rank := os.environ["MATRIX_RANK"])
        block(tmp_path, rank)
        print("end", rank)

    writes = shown()
    future = pool.options(stream=True, ranks=2).submit(talk)
    try:
        until(lambda: sorted(writes.stdout) == ["begin 0\n", "begin 1\n"])
    finally:
        (tmp_path / "open").touch()
    future.result()
    assert sorted(writes.stdout[2:]) == ["end 0\n", "end 1\n"]


def test_a_killed_task_shows_its_unfinished_line(pool, shown):
    writes = shown()
    future = pool.options(stream=True).shell("printf 'one\\ntwo'; sleep 600")
    until(lambda: writes.stdout)
    pool.kill(future)
    until(lambda: len(writes.stdout) == 2)
    assert writes.stdout == ["one\n", "two"]


@pytest.mark.parametrize("most_named", [0, streaming.MOST_NAMED])
def test_much_output_of_many_tasks_comes_once_each(local, shown, monkeypatch, most_named):
    def talk(task):
        for line in range(5000):
            print(task, line, "x" * 100)

    monkeypatch.setattr(streaming, "MOST_NAMED", most_named)
    writes = shown()
    with Executor(local.dir) as pool:
        for task in range(16):
            pool.options(stream=task % 4 > 0).submit(talk, task)
    lines = [line.split() for line in "".join(writes.stdout).splitlines()]
    for task in map(str, range(16)):
        assert [int(line[1]) for line in lines if line[0] == task] == list(range(5000))


def test_daemons_of_the_first_release_give_output_at_the_end_with_one_warning(shown, caplog):
    output = SimpleNamespace(read=lambda result, stream: [getattr(result.outcome, stream)])
    printer = Printer(SimpleNamespace(has_our_format=False), 1, output)
    result = Result(0, 0, StateCode.SUCCEEDED, 1, (), 1, Outcome(None, 0, 0, 0, stdout=b"x\n"))
    writes = shown()
    for _ in range(2):
        printer.stream(future := TaskFuture(None, b"echo x", shell=("echo x", True, False)))
        printer.on_result(future, result)
    assert writes.stdout == ["x\n"] * 2
    assert caplog.text.count("printed when it ends") == 1
