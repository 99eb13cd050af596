import pytest

from tests.launcher.harness import Daemon


@pytest.fixture
def start_daemon(tmp_path):
    daemons = []

    def start(**options):
        daemons.append(Daemon(tmp_path, **options))
        return daemons[-1]

    yield start
    for daemon in daemons:
        assert daemon.close() == 0


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()
