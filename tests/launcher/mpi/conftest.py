import pytest

from tests.launcher.mpi.cluster import Cluster


@pytest.fixture
def cluster(start_daemon, tmp_path, tmp_path_factory):
    """Its scratch directory is longer than a socket's address may be, and must be left empty."""
    scratch = tmp_path_factory.mktemp("scratch") / ("long" * 25)
    scratch.mkdir()
    cluster = Cluster(start_daemon, tmp_path, scratch)
    yield cluster
    for daemon in cluster.daemons:
        assert daemon.close() == 0
    assert not list(scratch.iterdir())
