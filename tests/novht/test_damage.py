"""Stores that were killed, damaged, filled up, or written by another release."""

import os
import shutil
from contextlib import closing, suppress
from random import Random

import pytest

from novht import Store, StoreError, engines
from tests.faults.support import skip_unless_allowed
from tests.novht.support import contents, killed_after, log_of, python, table_of, zero

pytestmark = pytest.mark.usefixtures("engine")

DAMAGED = r"damaged|Corruption|malformed"


def test_acknowledged_writes_survive_a_kill(tmp_path):
    killed_after('store.put(b"k", b"v")', tmp_path)
    with Store(tmp_path) as store:
        assert store.get(b"k") == b"v"


@pytest.mark.parametrize("ending", ["sys.exit()", "store.close(); sys.exit()"])
def test_a_forked_child_that_ends_leaves_the_store_to_its_parent(tmp_path, ending):
    writes = f"""
wait, go = os.pipe()
if not (child := os.fork()):
    os.read(wait, 1)
    {ending}
for number in range(20):
    store.put(b"%d" % number, b"")
os.write(go, b"x")
assert os.waitpid(child, 0)[1] == 0
"""
    killed_after("for _ in range(9): store.put(b'0', b'')" + writes, tmp_path)
    with Store(tmp_path) as store:
        assert len(list(store.scan())) == 20


def test_a_batch_that_a_crash_cut_short_is_absent_whole(tmp_path):
    killed_after('store.put(b"before", b"1")', tmp_path)
    floor = (tmp_path / "FLOOR").read_bytes()
    writes = """
with store.batch() as batch:
    for number in range(1000):
        batch.put(b"%d" % number, bytes(1000))
"""
    killed_after(writes, tmp_path)
    os.truncate(log := log_of(tmp_path), log.stat().st_size - 100)
    (tmp_path / "FLOOR").write_bytes(floor)
    with Store(tmp_path) as store:
        assert dict(store.scan()) == {b"before": b"1"}


def test_every_write_is_synced_before_it_returns(tmp_path):
    trace = ("strace", "--trace=fsync,fdatasync,getppid", "-f")
    skip_unless_allowed(*trace, "true")
    script = """
import os, sys, novht
store = novht.Store(sys.argv[1])
for _ in range(4):
    store.put(b"k", b"v")
    os.getppid()
"""
    between = python(script, tmp_path, trace).stderr.split("getppid")[1:-1]
    assert ["sync(" in calls for calls in between] == [True] * 3


def test_a_write_error_is_fatal_to_that_open_store_and_loses_nothing(tmp_path):
    script = """
import resource, sys, novht
store = novht.Store(sys.argv[1])
store.put(b"before", b"1")
soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
for limit, key in [(10_000, b"too large"), (soft, b"after")]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
    try:
        store.put(key, bytes(20_000))
    except novht.StoreError as error:
        print(error)
print(store.get(b"before"))
store.close()
"""
    failed, refused, read = python(script, tmp_path).stdout.splitlines()
    assert "File too large" in failed
    assert "must be reopened" in refused
    assert read == "b'1'"
    with Store(tmp_path) as store:
        store.put(b"again", b"2")
        assert dict(store.scan()) == {b"before": b"1", b"again": b"2"}


def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    mount = f'mount -t tmpfs -o size=2m none "{tmp_path}" && exec "$@"'
    on_small_disk = ("unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh")
    skip_unless_allowed(*on_small_disk, "true")
    script = """
import itertools, pathlib, sys, novht
disk = pathlib.Path(sys.argv[1])
(disk / "other").write_bytes(bytes(1_500_000))
with novht.Store(disk / "store") as store:
    try:
        for written in itertools.count():
            store.put(b"%03d" % written, bytes(20_000))
    except novht.StoreError as error:
        print(error)
with novht.Store.snapshot(disk / "store") as snapshot:
    assert written and [value for _, value in snapshot.scan()] == [bytes(20_000)] * written
(disk / "other").unlink()
with novht.Store(disk / "store") as store:
    store.put(b"again", b"")
    assert len(list(store.scan())) == written + 1
"""
    done = python(script, tmp_path, on_small_disk)
    assert done.returncode == 0, done.stderr
    assert "No space left" in done.stdout


@pytest.mark.parametrize("open_store", [Store, Store.snapshot])
@pytest.mark.parametrize("start", [0, 3 << 15], ids=["first", "middle"])
def test_a_zeroed_block_in_the_log_of_a_killed_store_is_detected(tmp_path, open_store, start):
    writes = 'for n in range(20): store.put(b"%d" % n, random.Random(n).randbytes(10_000))'
    killed_after(writes, tmp_path)
    zero(log_of(tmp_path), start, 1 << 15)
    for _ in range(2):
        with pytest.raises(StoreError, match=DAMAGED), open_store(tmp_path):
            pass


def test_a_damaged_table_is_an_error_and_never_a_wrong_value(tmp_path):
    with Store(tmp_path) as store:
        with store.batch() as batch:
            for number in range(100):
                batch.put(b"%02d" % number, Random(number).randbytes(5000))
        store.compact()
    table = table_of(tmp_path)
    zero(table, table.read_bytes().index(Random(50).randbytes(5000)[2500:2600]), 100)
    with Store(tmp_path) as store:
        with pytest.raises(StoreError, match=DAMAGED):
            [store.get(b"%02d" % number) for number in range(100)]
        with pytest.raises(StoreError, match=DAMAGED):
            list(store.scan())


def test_no_damage_to_a_table_makes_a_key_vanish_or_change(tmp_path):
    random = Random(1)
    items = {b"%03d" % n + bytes(40): random.randbytes(random.randrange(30)) for n in range(120)}
    with Store.filling(tmp_path / "intact") as fill:
        fill(items.items())
    shutil.copytree(tmp_path / "intact", path := tmp_path / "damaged")
    intact, noticed = table_of(path).read_bytes(), 0
    for _ in range(150):
        damaged, at = bytearray(intact), random.randrange(len(intact))
        length = random.choice([1, 1, 8, 512])
        damaged[at : at + length] = random.choice([bytes, random.randbytes])(length)
        table_of(path).write_bytes(damaged[: len(intact)])
        answers = 0
        with suppress(StoreError), Store.snapshot(path) as snapshot:
            for key, value in items.items():
                with suppress(StoreError):
                    assert snapshot.get(key) == value
                    assert list(snapshot.scan(key[:3])) == [(key, value)]
                    answers += 1
        noticed += answers < len(items)
    assert noticed > 30


def test_a_store_that_has_lost_its_table_is_not_taken_for_a_new_one(tmp_path):
    with Store.filling(tmp_path) as fill:
        fill([(b"k", b"v")])
    table_of(tmp_path).unlink()
    with pytest.raises(StoreError, match=DAMAGED):
        Store(tmp_path)


def test_another_format_is_refused_by_number(tmp_path):
    Store(tmp_path).close()
    with closing(engines.of_store(tmp_path).open(tmp_path, is_filling=False)) as engine:
        engine.write([(b"\x00format", b"3")])
    with pytest.raises(StoreError, match=r"has format 3.*reads formats up to 2"):
        Store(tmp_path)


@pytest.mark.parametrize(
    "last_write", ["store.put(b'last', b'2')", "store.compact()", "store.close()"]
)
def test_a_snapshot_reads_everything_and_leaves_the_store_untouched(tmp_path, last_write):
    killed_after(f"store.put(b'first', b'1'); store.compact(); {last_write}", tmp_path)
    before = contents(tmp_path)
    with Store.snapshot(tmp_path) as snapshot:
        assert dict(snapshot.scan()) == {b"first": b"1"} | (
            {b"last": b"2"} if "put" in last_write else {}
        )
        with pytest.raises(StoreError, match="snapshot"):
            snapshot.put(b"k", b"v")
        snapshot.compact()
    assert contents(tmp_path) == before


def test_a_snapshot_needs_no_lock_which_a_dead_host_may_still_have(tmp_path):
    script = "import sys, novht\nwith novht.Store.snapshot(sys.argv[1]) as s: print(s.get(b'k'))"
    with Store(tmp_path) as store:
        store.put(b"k", b"v")
        assert python(script, tmp_path).stdout == "b'v'\n"


def test_a_snapshot_of_no_store_is_refused_and_creates_none(tmp_path):
    with pytest.raises(StoreError, match="cannot read"), Store.snapshot(tmp_path / "absent"):
        pass
    assert not os.listdir(tmp_path)
