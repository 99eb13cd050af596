import pytest

from tests.home.harness import Home


@pytest.fixture
def home():
    """Every script ends in silence: the node has nothing to send that the test has not seen."""
    home = Home()
    yield home
    home.assert_silent()
