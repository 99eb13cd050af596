import copy

import pytest

from tests.faults.conftest import gate  # noqa: F401 - a fixture


@pytest.fixture
def here(cluster, tmp_path):
    """The command on the module's cluster, in a working directory of the test's own."""
    command = copy.copy(cluster)
    command.cwd = tmp_path
    command.env = {**cluster.env, "MATRIX_DIR": str(cluster.dir)}
    return command
