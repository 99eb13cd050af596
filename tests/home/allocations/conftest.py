import pytest

pytest.register_assert_rewrite("tests.home.allocations.cluster", "tests.home.allocations.centre")

from tests.home.allocations.centre import Centre  # noqa: E402 - its asserts must be rewritten


@pytest.fixture
def centre():
    return Centre()
