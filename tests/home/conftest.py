import pytest

pytest.register_assert_rewrite("tests.home.harness")

from tests.home.harness import Home  # noqa: E402 - its asserts must be rewritten


@pytest.fixture
def home():
    """Every script ends in silence: the node has nothing to send that the test has not seen."""
    home = Home()
    yield home
    home.assert_silent()
