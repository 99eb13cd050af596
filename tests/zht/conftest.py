from contextlib import closing

import pytest

from tests.zht.servers import Servers


@pytest.fixture
def servers(tmp_path):
    """None is running yet."""
    with closing(Servers(tmp_path)) as made:
        yield made


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Three servers, shared by a module's tests."""
    with closing(Servers(tmp_path_factory.mktemp("table"))) as made:
        made.found(3, lease=5.0)
        yield made
