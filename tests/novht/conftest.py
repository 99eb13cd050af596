import pytest

from tests.engines import HAS_PLYVEL, hide_plyvel


@pytest.fixture(params=["leveldb", "sqlite"] if HAS_PLYVEL else ["sqlite"])
def engine(request, monkeypatch, tmp_path_factory):
    """The engine of the test's new stores. Every engine must pass the tests that use this."""
    if request.param == "sqlite":
        hide_plyvel(monkeypatch, tmp_path_factory.getbasetemp())
    return request.param
