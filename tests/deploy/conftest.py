from contextlib import ExitStack, closing

import pytest

from tests.deploy.beds import Hosts, Slurm, install_matrix, require, require_two_cores
from tests.faults.conftest import gate  # noqa: F401 - a fixture


@pytest.fixture
def slurm(matrix, tmp_path_factory):
    require("slurmctld", "slurmd", "sbatch")
    require_two_cores()
    install_matrix(matrix)
    with closing(Slurm(matrix, tmp_path_factory.mktemp("slurm"))) as bed:
        bed.start()
        yield bed


@pytest.fixture
def hosts(matrix, tmp_path_factory):
    require("sshd", "ssh")
    install_matrix(matrix)
    with ExitStack() as stack:
        yield Hosts(matrix, tmp_path_factory.mktemp("ssh"), stack)
