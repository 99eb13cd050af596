"""Which engine opens a store."""

import os

import pytest

from novht import Store, StoreError
from tests.engines import hide_plyvel, needs_plyvel, without
from tests.novht.support import contents, python, table_of


def test_a_new_store_uses_leveldb_if_plyvel_imports_and_otherwise_sqlite(tmp_path, engine):
    with Store(tmp_path) as store:
        store.compact()
    assert table_of(tmp_path).suffix == {"leveldb": ".ldb", "sqlite": ".sqlite"}[engine]


@pytest.fixture
def sqlite_store(tmp_path, monkeypatch):
    with monkeypatch.context() as hidden:
        hide_plyvel(hidden, tmp_path)
        with Store(tmp_path / "store") as store:
            store.put(b"k", b"v")
    return tmp_path / "store"


@needs_plyvel
def test_installing_plyvel_does_not_change_a_stores_engine(sqlite_store):
    with Store(sqlite_store) as store:
        store.append(b"k", b"w")
    with Store.snapshot(sqlite_store) as snapshot:
        assert snapshot.get(b"k") == b"vw"
    assert not list(sqlite_store.glob("MANIFEST*"))


@needs_plyvel
def test_leveldb_refuses_an_sqlite_store_as_the_first_release_would_open_it(sqlite_store):
    import plyvel

    with pytest.raises(plyvel.Error, match="has format 2"):
        plyvel.DB(str(sqlite_store), create_if_missing=True, paranoid_checks=True)
    with Store(sqlite_store) as store:
        assert store.get(b"k") == b"v"


@needs_plyvel
@pytest.mark.parametrize("open_store", [Store, Store.snapshot])
def test_a_leveldb_store_without_plyvel_says_what_to_install(tmp_path, monkeypatch, open_store):
    Store(path := tmp_path / "store").close()
    before = contents(path)
    hide_plyvel(monkeypatch, tmp_path)
    with pytest.raises(StoreError, match="pip install plyvel"), open_store(path):
        pass
    assert contents(path) == before


def test_an_sqlite_store_without_sqlite_says_what_to_install(tmp_path, sqlite_store):
    script = "import sys, novht; novht.Store(sys.argv[1])"
    said = python(script, sqlite_store, env=os.environ | without("sqlite3", tmp_path)).stderr
    assert "libsqlite3-dev" in said.splitlines()[-1]
