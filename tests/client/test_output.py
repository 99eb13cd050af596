"""Stretches of shared, growing files are read exactly, with few opens."""

import errno
import os
import resource

import pytest

from matrix.client.query import output as module
from matrix.client.query.output import JobOutput, OutputLost
from matrix.model.outcome import Outcome, OutputFile
from matrix.model.records import Result
from matrix.model.states import StateCode


def result_with(stdout, *more):
    outcome = Outcome(started=0, ended=0, exit_code=0, reason=None, stdout=stdout)
    pieces = tuple((one, b"") for one in more)
    return Result(0, 0, StateCode.SUCCEEDED, 1, ("n0",), 1, outcome, pieces)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "output/1").mkdir(parents=True)
    return tmp_path / "output/1"


@pytest.fixture
def output(folder):
    with JobOutput(folder) as output:
        yield output


@pytest.fixture
def opens(monkeypatch):
    names, real = [], module.FileIO
    monkeypatch.setattr(module, "FileIO", lambda path: names.append(path.name) or real(path))
    return names


def append(file, data):
    with file.open("ab") as opened:
        stretch = OutputFile(file.name, len(data), opened.tell())
        opened.write(data)
    return stretch


def read(output, *outputs):
    return b"".join(output.read(result_with(*outputs), "stdout"))


def test_exactly_the_stretch_is_read(folder, output, monkeypatch):
    monkeypatch.setattr(module, "BLOCK_BYTES", 4)
    first, second, third = (append(folder / "a", data) for data in (b"one", b"two two 2", b"three"))
    assert read(output, second) == b"two two 2"
    assert read(output, third, b" inline ", first) == b"three inline one"
    assert output.tail(result_with(second), "stdout", 5) == b"two 2"
    assert output.tail(result_with(second, b"!", first), "stdout", 6) == b" 2!one"


def test_each_file_is_opened_once_while_it_grows(folder, output, opens):
    for number in range(200):
        stretch = append(folder / "ab"[number % 2], data := b"%d" % number)
        assert read(output, stretch) == data
        assert output.is_whole(result_with(stretch))
    assert opens == ["a", "b"]


def test_a_file_is_opened_again_if_it_shows_no_appends(folder, output, opens):
    assert read(output, append(folder / "a", b"one")) == b"one"
    (folder / "a").unlink()  # What is open stays as it was, as it may on NFS.
    _, second, third = (append(folder / "a", data) for data in (b"one", b"two", b"three"))
    assert (read(output, second), read(output, third)) == (b"two", b"three")
    assert opens == ["a", "a"]


def test_a_stale_handle_means_that_the_output_is_gone(folder, output, monkeypatch):
    def stale(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(os, "pread", stale)
    with pytest.raises(OutputLost):
        read(output, append(folder / "a", b"one"))


def test_what_is_left_of_a_short_file_is_read_and_the_rest_is_reported(folder, output):
    first, second = (append(folder / "a", data) for data in (b"one", b"three"))
    os.truncate(folder / "a", 5)
    blocks = output.read(result_with(second), "stdout")
    assert next(blocks) == b"th"
    with pytest.raises(OutputLost, match="3 bytes of its stdout are lost"):
        next(blocks)
    assert output.tail(result_with(second), "stdout", 9).startswith(b"th\n[the end of its stdout")
    assert [output.is_whole(result_with(one)) for one in (first, second)] == [True, False]


def test_a_missing_file_is_looked_for_once_but_not_given_up_for_ever(
    folder, output, opens, monkeypatch
):
    for offset in range(100):
        assert not output.is_whole(result_with(OutputFile("a", 1, offset)))
        with pytest.raises(OutputLost):
            read(output, OutputFile("a", 1, offset))
    assert opens == ["a"]
    monkeypatch.setattr(module, "RECHECK_S", 0)
    assert read(output, append(folder / "a", b"x")) == b"x"


def test_a_file_for_each_task_does_not_use_up_the_descriptors(folder, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (16, 16))
    before = len(os.listdir("/proc/self/fd"))
    with JobOutput(folder) as output:
        for number in range(50):
            assert read(output, append(folder / str(number), b"x")) == b"x"
        assert len(os.listdir("/proc/self/fd")) <= before + 4
    assert len(os.listdir("/proc/self/fd")) <= before
