import random

import pytest

from novht import Store, StoreError

pytestmark = pytest.mark.usefixtures("engine")


def test_a_filled_store_has_everything_in_tables_and_takes_further_writes(tmp_path):
    items = [(b"%03d" % number, random.Random(number).randbytes(50_000)) for number in range(100)]
    with Store.filling(tmp_path) as fill:
        fill(items[:70])
        fill(items[70:])
    # Tables are synced, and what `fill` appends to a log is not.
    assert (
        sum(log.stat().st_size for log in [*tmp_path.glob("*.log"), *tmp_path.glob("*-wal")]) < 1000
    )
    with Store(tmp_path) as store:
        store.put(b"later", b"")
        assert list(store.scan()) == [*items, (b"later", b"")]


def test_filling_ends_with_its_block(tmp_path):
    with Store.filling(tmp_path) as fill:
        pass
    with pytest.raises(StoreError, match="cannot write"):
        fill([(b"key", b"value")])
