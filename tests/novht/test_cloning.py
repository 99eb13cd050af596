import os
from random import Random

import pytest

from novht import Store, StoreError
from tests.novht.support import contents, killed_after, log_of, table_of, zero

pytestmark = pytest.mark.usefixtures("engine")

ITEMS = {b"%03d" % number: Random(number).randbytes(5000) for number in range(100)}


@pytest.fixture
def source(tmp_path, engine):
    with Store.filling(tmp_path / "source") as fill:
        fill(ITEMS.items())
    return tmp_path / "source"


@pytest.mark.parametrize("has_links", [True, False])
def test_a_clone_has_everything_and_outlives_its_untouched_source(
    tmp_path, source, has_links, monkeypatch
):
    killed_after("store.put(b'logged', b'1')", source)
    if not has_links:
        monkeypatch.setattr(os, "link", lambda *_: os.close(-1))
    before = contents(source)
    with Store.clone(source, tmp_path / "clone") as clone:
        clone.remove(b"000")
        clone.compact()
        assert contents(source) == before
    for file in source.iterdir():
        file.unlink()
    with Store(tmp_path / "clone") as clone:
        assert dict(clone.scan(start=b"0")) | {b"000": ITEMS[b"000"]} == ITEMS | {b"logged": b"1"}


def test_a_writer_that_only_seemed_dead_does_not_reach_the_clone(tmp_path, source):
    with Store(source) as sleeper:
        sleeper.put(b"000", ITEMS[b"000"])
        last = max((int(file.stem) for file in source.glob("0*")), default=0)
        unfinished = [source / f"{number:06}.ldb" for number in range(last + 1, last + 9)]
        for table in unfinished:
            table.write_bytes(b"unfinished")
        Store.clone(source, tmp_path / "clone").close()
        for table in unfinished:
            table.write_bytes(b"written on")
        with sleeper.batch() as batch:
            batch.clear(b"")
        sleeper.compact()
    with Store(tmp_path / "clone") as clone:
        assert dict(clone.scan()) == ITEMS


@pytest.mark.parametrize("engine", ["leveldb"], indirect=True)
def test_clones_of_clones_share_their_large_tables_and_gather_no_small_ones(tmp_path, source):
    pytest.importorskip("plyvel")
    table = table_of(source)
    for number in range(40):
        with Store.clone(source, source := tmp_path / str(number)) as clone:
            assert number or table.stat().st_nlink == 2
            clone.put(b"small", b"%d" % number)
        assert len([*source.glob("*.ldb"), *source.glob("*.sst")]) < 20
    with Store.snapshot(source) as snapshot:
        assert dict(snapshot.scan()) == ITEMS | {b"small": b"39"}


def test_a_source_that_has_lost_its_last_commits_is_refused(tmp_path, source):
    killed_after("store.put(b'k', b'v')", source)
    (source / "FLOOR").write_bytes(b"2")
    os.truncate(log_of(source), 0)
    with pytest.raises(StoreError, match="writes are missing"):
        Store.clone(source, tmp_path / "clone")


def test_a_source_in_which_damage_has_been_met_is_refused(tmp_path, source):
    table = table_of(source)
    zero(table, table.read_bytes().index(ITEMS[b"050"][2500:2600]), 100)
    with Store.clone(source, tmp_path / "unread") as clone, pytest.raises(StoreError):
        clone.get(b"050")
    with pytest.raises(StoreError, match="may be damaged"):
        Store.clone(tmp_path / "unread", tmp_path / "clone")


def test_a_clone_replaces_no_store(tmp_path, source):
    Store(tmp_path / "other").close()
    before = contents(tmp_path / "other")
    with pytest.raises(StoreError, match="exists"):
        Store.clone(source, tmp_path / "other")
    assert contents(tmp_path / "other") == before
