import pytest

from tests.conftest import Matrix
from tests.filesystem.bed import FileSystem, compile_library, small_disk


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return compile_library(tmp_path_factory.mktemp("library"))


@pytest.fixture
def fs(library, matrix, tmp_path_factory):
    """The file system of the `matrix` fixture's working directory and cluster directory."""
    fs = FileSystem(library, matrix.cwd, tmp_path_factory.mktemp("outside"))
    matrix.env |= fs.env
    return fs


@pytest.fixture
def cramped(tmp_path):
    """Like the `matrix` fixture, in a directory on a disk of 48 MiB."""
    with small_disk(tmp_path, 48):
        command = Matrix(tmp_path)
        yield command
        command.close()
