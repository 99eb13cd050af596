import pytest

from tests.simulation.platform.support import run


@pytest.fixture
def results(tmp_path):
    return lambda *jobs, **settings: run(tmp_path, *jobs, **settings)


@pytest.fixture
def ends(results):
    """When each job ends, to compare with a list of times."""

    def simulate(*jobs, **settings):
        outcomes = results(*jobs, **settings).outcomes
        return pytest.approx([outcome.ended for outcome in outcomes], rel=1e-9)

    return simulate
