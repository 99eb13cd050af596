import pytest

from matrix import Executor, LocalCluster
from matrix.cluster.directory import Directory


@pytest.fixture(scope="session")
def local():
    """Two nodes of one core, which every test must leave idle."""
    with LocalCluster(nodes=2, cores=1) as cluster:
        yield cluster
        assert Directory(cluster.dir).newest().number == 1, "an executor found it down"
        for log in cluster.dir.glob("epochs/*/*.log"):
            assert "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture(scope="module")
def pool(local):
    with Executor(local.dir) as executor:
        yield executor
