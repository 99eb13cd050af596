import pytest

from tests.engines import hide_plyvel, needs_plyvel


@pytest.fixture(params=[pytest.param("leveldb", marks=needs_plyvel), "sqlite"])
def engine(request, monkeypatch, tmp_path_factory):
    """The engine of the test's new stores. The contract is the tests that use this."""
    if request.param == "sqlite":
        hide_plyvel(monkeypatch, tmp_path_factory.getbasetemp())
    return request.param
