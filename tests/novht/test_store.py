"""A healthy store, and the mistakes of its callers."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from novht import Store, StoreError


@pytest.fixture
def store(tmp_path):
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


def test_a_store_opens_only_once_at_a_time(store, tmp_path):
    with pytest.raises(StoreError, match="lock"):
        Store(tmp_path / "store")


def test_a_path_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="cannot open"):
        Store(tmp_path / "file")


def test_a_closed_store_says_so(store):
    store.close()
    for use in (store.get, store.remove, lambda key: list(store.scan(key))):
        with pytest.raises(StoreError, match="closed"):
            use(b"k")
