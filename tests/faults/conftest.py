import pytest

from tests.faults.support import Drill, Gate


@pytest.fixture
def gate(matrix):
    gate = Gate(matrix.cwd / "gate")
    yield gate
    gate.open()


@pytest.fixture
def drill(matrix, gate):
    return Drill(matrix, gate)
