"""The check of a job's files, on a file system that does not answer."""

import pytest

from tests.filesystem.bed import Calls, FileSystem


@pytest.mark.slow
def test_many_files_are_awaited_at_once_and_the_node_works_on(matrix, library, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    for number in range(200):
        (data / str(number)).touch()
    fs = FileSystem(library, data, tmp_path_factory.mktemp("outside"))
    matrix("up", "--cores", 1, env=matrix.env | fs.env)
    with fs.stalled(Calls.OPEN):
        submit = matrix.start("submit", "--array", "0-199", "--inputs", f"{data}/{{}}", "true")
        matrix.until(lambda: fs.waiting >= 8)
        assert matrix("run", "echo", "alive").stdout == "alive\n"
    matrix("wait", submit.communicate()[0].strip())
