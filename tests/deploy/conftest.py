from contextlib import ExitStack, closing

import pytest

from tests.deploy.beds import Hosts, Slurm, install_matrix, require, require_two_cores
from tests.faults.conftest import gate  # noqa: F401 - a fixture


@pytest.fixture
def start_slurm(matrix, tmp_path_factory):
    require("slurmctld", "slurmd", "sbatch")
    require_two_cores()
    install_matrix(matrix)

    def start(**nodes):
        bed = stack.enter_context(closing(Slurm(matrix, tmp_path_factory.mktemp("slurm"), **nodes)))
        bed.start()
        return bed

    with ExitStack() as stack:
        yield start


@pytest.fixture
def slurm(start_slurm):
    return start_slurm()


@pytest.fixture
def hosts(matrix, tmp_path_factory):
    require("sshd", "ssh")
    install_matrix(matrix)
    with ExitStack() as stack:
        yield Hosts(matrix, tmp_path_factory.mktemp("ssh"), stack)
