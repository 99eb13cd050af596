import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from matrix.cluster.directory import Directory
from matrix.model.errors import ClusterError


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def at_once(act, count=8):
    barrier = threading.Barrier(count)

    def released(_):
        barrier.wait()
        return act()

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(released, range(count)))


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.slow
def test_the_directory_is_private_whatever_the_umask(matrix, exists):
    if exists:
        matrix.dir.mkdir()
        matrix.dir.chmod(0o777)
    matrix("run", "true", umask=0)
    assert (mode(matrix.dir), mode(matrix.dir / "key")) == (0o700, 0o600)


def test_a_shared_directory_with_other_files_is_left_alone(tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(ClusterError, match="holds other files"):
        Directory(tmp_path).create()
    assert (mode(tmp_path), os.listdir(tmp_path)) == (0o755, ["thesis.tex"])


def test_another_users_directory_is_neither_taken_nor_joined(tmp_path, monkeypatch):
    directory = Directory(tmp_path / "theirs")
    directory.create()
    monkeypatch.setattr(os, "geteuid", lambda: directory.path.stat().st_uid + 1)
    for use in (directory.create, directory.key):
        with pytest.raises(ClusterError, match="another user"):
            use()


def test_racing_creators_agree_on_one_key(tmp_path):
    tmp_path.chmod(0o755)
    directory = Directory(tmp_path)
    assert len(set(at_once(lambda: directory.create() or directory.key()))) == 1
    assert sorted(os.listdir(tmp_path)) == ["epochs", "format", "key"]


def test_of_racing_starters_one_gets_the_epoch(tmp_path):
    directory = Directory(tmp_path / "c")
    directory.create()

    def start():
        if epoch := directory.create_epoch(None):
            directory.sweep(epoch)
        return epoch

    assert [epoch.number for epoch in at_once(start) if epoch] == [1]
    assert os.listdir(directory.path / "epochs") == ["1"]


def test_a_late_starter_cannot_reuse_the_number_of_a_deleted_epoch(tmp_path):
    directory = Directory(tmp_path / "c")
    directory.create()
    directory.sweep(directory.create_epoch(directory.create_epoch(None)))
    assert directory.create_epoch(None) is None
    assert os.listdir(directory.path / "epochs") == ["2"]


def test_another_format_is_refused(matrix):
    Directory(matrix.dir).create()
    (matrix.dir / "format").write_text("99\n")
    assert "has format 99" in matrix("up", status=3).stderr


@pytest.mark.parametrize("name", ["format", "key"])
@pytest.mark.slow
def test_a_deleted_file_is_made_again_and_no_job_is_lost(matrix, name):
    matrix("run", "echo", "kept")
    (matrix.dir / name).unlink()
    matrix("up")
    assert matrix("logs", 1).stdout == "kept\n"
