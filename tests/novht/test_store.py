"""A healthy store, and the mistakes of its callers."""

import itertools
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from novht import Store, StoreError
from tests.novht.support import python

pytestmark = pytest.mark.usefixtures("engine")


@pytest.fixture
def store(tmp_path, engine):
    with Store(tmp_path / "store") as opened:
        yield opened


def test_a_value_is_put_appended_to_and_removed(store):
    assert store.get(b"k") is None
    store.append(b"k", b"a")
    store.append(b"k", b"b")
    assert store.get(b"k") == b"ab"
    store.put(b"k", b"")
    assert store.get(b"k") == b""
    store.remove(b"k")
    store.remove(b"k")
    assert store.get(b"k") is None


def test_batches_and_scans_agree_with_a_dictionary_across_reopening(tmp_path):
    random = Random(1)
    model = {}

    def word():
        return bytes(random.choices(b"\x00\x01a\xff", k=random.randrange(4)))

    for _ in range(10):
        with Store(tmp_path) as store:
            with store.batch() as batch:
                for _ in range(60):
                    key, value = word(), word()
                    match random.choices(["put", "append", "remove", "clear"], [9, 9, 4, 1])[0]:
                        case "put":
                            batch.put(key, value)
                            model[key] = value
                        case "append":
                            batch.append(key, value)
                            model[key] = model.get(key, b"") + value
                        case "remove":
                            batch.remove(key)
                            model.pop(key, None)
                        case "clear":
                            batch.clear(key)
                            model = {k: v for k, v in model.items() if not k.startswith(key)}
            for prefix, start in [(b"", b""), *((word(), word()) for _ in range(100))]:
                expected = [(k, v) for k, v in model.items() if k.startswith(prefix) and k >= start]
                assert list(store.scan(prefix, start)) == sorted(expected)


def test_a_batch_is_invisible_until_its_block_ends(store):
    with store.batch() as batch:
        batch.put(b"k", b"v")
        assert store.get(b"k") is None
    assert store.get(b"k") == b"v"


def test_a_block_that_raises_writes_nothing(store):
    store.put(b"old", b"1")
    with pytest.raises(KeyError), store.batch() as batch:
        batch.remove(b"old")
        batch.put(b"new", b"2")
        raise KeyError
    store.put(b"later", b"3")
    assert dict(store.scan()) == {b"old": b"1", b"later": b"3"}


@pytest.mark.parametrize(("key", "value"), [("text", b"v"), (b"k", "text"), (b"k", None)])
def test_what_is_not_bytes_fails_its_batch_and_spares_the_store(store, key, value):
    with pytest.raises(TypeError), store.batch() as batch:
        batch.put(b"good", b"1")
        batch.put(key, value)
    store.put(b"later", b"2")
    assert dict(store.scan()) == {b"later": b"2"}


def test_writing_past_an_open_batch_is_refused_instead_of_deadlocking(store):
    with store.batch() as batch:
        with pytest.raises(StoreError, match="through that batch"):
            store.put(b"outside", b"")
        batch.put(b"inside", b"")
    assert dict(store.scan()) == {b"inside": b""}


def test_a_batch_that_has_ended_refuses_changes(store):
    with store.batch() as batch:
        pass
    with pytest.raises(StoreError, match="has ended"):
        batch.put(b"k", b"v")


def test_a_scan_does_not_see_writes_made_during_it(store):
    store.put(b"a", b"")
    store.put(b"c", b"")
    seen = []
    for key, _ in store.scan():
        store.put(b"b", b"")
        store.remove(b"c")
        seen.append(key)
    assert seen == [b"a", b"c"]


def test_a_scan_reads_no_further_than_it_is_asked(store):
    with store.batch() as batch:
        for number in range(100):
            batch.put(b"%02d" % number, bytes(100_000))
    tracemalloc.start()
    try:
        assert next(store.scan())[0] == b"00"
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_readers_see_each_batch_whole_while_others_write_and_compact(store):
    keys = [b"%03d" % number for number in range(200)]
    done = threading.Event()

    def write(round):
        with store.batch() as batch:
            for key in keys:
                batch.put(key, bytes([round]) * (1000 if round % 2 else 10))

    def read():
        while not done.is_set():
            found = dict(store.scan())
            assert list(found) == keys
            assert len(set(found.values())) == 1

    def compact():
        while not done.is_set():
            store.compact()

    write(0)
    with ThreadPoolExecutor() as threads:
        others = [threads.submit(work) for work in (read, read, compact)]
        try:
            for round in range(1, 20):
                write(round)
        finally:
            done.set()
        for other in others:
            other.result()


def test_rewriting_a_key_does_not_fill_the_disk_once_a_long_scan_has_ended(store, tmp_path):
    store.put(b"a", b"")
    store.put(b"b", b"")
    store.put(b"c", b"")
    scan = store.scan()
    next(scan)
    for number in range(80):
        store.put(b"k", bytes([number]) * 500_000)
        if number == 10:
            assert [key for key, _ in scan] == [b"b", b"c"]
    logs = itertools.chain(tmp_path.glob("store/*.log"), tmp_path.glob("store/*-wal"))
    assert sum(log.stat().st_size for log in logs) < 10_000_000


def test_closing_does_not_wait_for_an_unfinished_scan(store, tmp_path):
    for key in (b"a", b"b", b"c"):
        store.put(key, b"")
    scan = store.scan()
    next(scan)
    store.close()
    with Store(tmp_path / "store") as again:
        again.put(b"d", b"")
        with pytest.raises(StoreError, match="closed"):
            list(scan)
        assert len(list(again.scan())) == 4


def test_appends_from_several_threads_are_all_kept(store):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: store.append(b"k", bytes([n])), range(100)))
    assert sorted(store.get(b"k")) == list(range(100))


def test_compacting_gives_back_the_space_of_removed_keys(store, tmp_path):
    store.put(b"k", Random(1).randbytes(1 << 20))
    store.compact()
    store.remove(b"k")
    store.compact()
    assert sum(file.stat().st_size for file in (tmp_path / "store").iterdir()) < 1 << 16


def test_the_space_that_a_scan_kept_during_a_compaction_is_given_back_on_closing(store, tmp_path):
    store.put(b"kept", b"")
    store.put(b"removed", Random(1).randbytes(1 << 20))
    store.compact()
    store.remove(b"removed")
    items = store.scan()
    assert next(items) == (b"kept", b"")
    store.compact()
    items.close()
    store.close()
    assert sum(file.stat().st_size for file in (tmp_path / "store").iterdir()) < 1 << 16


def test_a_store_opens_only_once_at_a_time(store, tmp_path):
    with pytest.raises(StoreError, match="lock"):
        Store(tmp_path / "store")
    # Neither that attempt nor a snapshot has cost this process its lock.
    with Store.snapshot(tmp_path / "store"):
        pass
    script = "import sys, novht; novht.Store(sys.argv[1])"
    assert "lock" in python(script, tmp_path / "store").stderr.splitlines()[-1]


def test_a_path_may_contain_any_characters(tmp_path):
    path = tmp_path / "a b?c#d%41\udcff"
    with Store(path) as store:
        store.put(b"k", b"v")
    with Store.snapshot(path) as snapshot:
        assert snapshot.get(b"k") == b"v"
    assert list(tmp_path.iterdir()) == [path]


def test_a_path_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="cannot open"):
        Store(tmp_path / "file")


def test_a_closed_store_says_so(store):
    store.close()
    for use in (store.get, store.remove, lambda key: list(store.scan(key))):
        with pytest.raises(StoreError, match="closed"):
            use(b"k")
