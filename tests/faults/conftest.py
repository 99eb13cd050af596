import pytest

pytest.register_assert_rewrite("tests.faults.support")

from tests.faults.support import Drill, Gate  # noqa: E402


@pytest.fixture
def gate(matrix):
    gate = Gate(matrix.cwd / "gate")
    yield gate
    gate.open()


@pytest.fixture
def drill(matrix, gate):
    return Drill(matrix, gate)
