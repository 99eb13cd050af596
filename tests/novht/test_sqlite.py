"""What SQLite would get wrong if left to itself."""

import os
import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from random import Random

import pytest

from novht import Store, StoreError
from tests.novht.support import contents, killed_after, log_of, table_of, zero

pytestmark = [
    pytest.mark.usefixtures("engine"),
    pytest.mark.parametrize("engine", ["sqlite"], indirect=True),
]

PAGE = 4096


def test_an_open_store_has_no_shared_memory_file_and_no_descriptor_for_children(tmp_path):
    with Store(tmp_path) as store:
        store.put(b"k", b"v")
        assert store.get(b"k") == b"v"
        assert not list(tmp_path.glob("*-shm"))
        inherited = subprocess.check_output(["ls", "-l", "/proc/self/fd/"], close_fds=False)
    assert os.fsencode(tmp_path) not in inherited


def test_a_read_does_not_wait_for_a_write_in_progress(tmp_path):
    with Store(tmp_path) as store, ThreadPoolExecutor(1) as other:
        store.put(b"0", b"old")
        seen = []

        def read_meanwhile(statement):
            if statement == "COMMIT":
                seen.append(other.submit(lambda: (store.get(b"0"), list(store.scan()))).result(60))

        store._engine._writer._connection.set_trace_callback(read_meanwhile)
        with store.batch() as batch:
            for number in range(100):
                batch.put(b"%d" % number, b"new")
    assert seen == [(b"old", [(b"0", b"old")])]


def test_losing_only_the_last_commit_of_a_killed_store_is_detected(tmp_path):
    killed_after("store.put(b'a', b'1'); store.put(b'b', b'2')", tmp_path)
    os.truncate(log := log_of(tmp_path), log.stat().st_size - 1)
    with pytest.raises(StoreError, match="writes are missing"):
        Store(tmp_path)


@pytest.mark.parametrize("kept", [0, 20, 32, 100, 32 + 24 + PAGE, None])
def test_a_snapshot_leaves_alone_a_log_that_has_no_whole_commit(tmp_path, kept):
    Store(tmp_path).close()
    killed_after("store.put(b'k', b'v')", tmp_path)
    (tmp_path / "FLOOR").unlink()
    if kept is None:
        zero(log_of(tmp_path), 32 + 24, PAGE)
    else:
        os.truncate(log_of(tmp_path), kept)
    before = contents(tmp_path)
    with Store.snapshot(tmp_path) as snapshot:
        assert not list(snapshot.scan())
    assert contents(tmp_path) == before


@pytest.mark.parametrize("open_store", [Store, Store.snapshot])
def test_the_log_of_an_emptied_database_is_kept(tmp_path, open_store):
    killed_after("store.put(b'k', b'v')", tmp_path)
    os.truncate(table_of(tmp_path), 0)
    before = contents(tmp_path)
    with pytest.raises(StoreError, match="damaged"), open_store(tmp_path):
        pass
    assert contents(tmp_path) == before


def test_a_page_whose_last_write_was_lost_is_never_believed(tmp_path):
    def write(seed):
        items = {b"%03d" % n: Random(seed + n).randbytes(200) for n in range(seed, 400, seed)}
        with Store(tmp_path / "store") as store, store.batch() as batch:
            for key, value in items.items():
                batch.put(key, value)
        return items, table_of(tmp_path / "store").read_bytes()

    first, old = write(2)
    second, new = write(3)
    items, noticed = first | second, 0
    for at in range(0, len(old), PAGE):
        table_of(tmp_path / "store").write_bytes(new[:at] + old[at : at + PAGE] + new[at + PAGE :])
        noticed += 1
        with suppress(StoreError), Store.snapshot(tmp_path / "store") as snapshot:
            assert {key: snapshot.get(key) for key in items} == items
            assert dict(snapshot.scan()) == items
            noticed -= 1
    assert noticed > 5


def test_a_key_that_is_missing_from_the_index_is_noticed_on_opening(tmp_path):
    with Store(tmp_path) as store:
        store.put(b"k", b"v")
    with closing(sqlite3.connect(table_of(tmp_path), isolation_level=None)) as connection:
        connection.execute("DELETE FROM items WHERE value = ?", (b"v",))
    with pytest.raises(StoreError, match="keys are missing"):
        Store(tmp_path)


def test_a_creation_that_was_interrupted_begins_again(tmp_path):
    Store(tmp_path / "whole").close()
    (tmp_path / "half").mkdir()
    shutil.copy(table_of(tmp_path / "whole"), tmp_path / "half/draft.sqlite")
    with Store(tmp_path / "half") as store:
        store.put(b"k", b"v")
