"""Stores that were killed, damaged, filled up, or written by another release."""

import os
import signal
import subprocess
import sys
from random import Random

import plyvel
import pytest

from novht import Store, StoreError

BLOCK = 32768
"""LevelDB's log is made of blocks of this size."""


def fill(path, commits=8):
    """Each commit ends exactly at the end of a block, so that zeroing one tears no record."""
    with Store(path) as store:
        (log,) = path.glob("*.log")
        start = log.stat().st_size
        store.put(b"-", bytes(1000))
        overhead = log.stat().st_size - start - 1000 + 1  # A longer length takes a byte more.
        for number in range(commits):
            store.put(b"%d" % number, bytes(BLOCK - log.stat().st_size % BLOCK - overhead))
    assert log.stat().st_size == commits * BLOCK
    return log


def zero(file, start, length):
    with open(file, "r+b") as opened:
        opened.seek(start)
        opened.write(bytes(length))


def contents(directory):
    return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in directory.iterdir()}


def python(script, path):
    return subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)


def test_acknowledged_writes_survive_a_kill(tmp_path):
    script = """
import os, signal, sys, novht
store = novht.Store(sys.argv[1])
store.put(b"k", b"v")
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert python(script, tmp_path).returncode == -signal.SIGKILL
    with Store(tmp_path) as store:
        assert store.get(b"k") == b"v"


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


@pytest.mark.parametrize("open_store", [Store, Store.snapshot])
@pytest.mark.parametrize(
    ("start", "length"),
    [(0, BLOCK), (3 * BLOCK, BLOCK), (7 * BLOCK, BLOCK), (0, 8 * BLOCK), (BLOCK + 1, 4096)],
    ids=["first", "middle", "last", "all", "part"],
)
def test_zeroed_blocks_of_the_log_are_detected(tmp_path, open_store, start, length):
    zero(fill(tmp_path), start, length)
    for _ in range(2):
        with pytest.raises(StoreError, match=r"damaged|Corruption"), open_store(tmp_path):
            pass


def test_a_lost_commit_is_detected_in_a_store_that_was_never_closed(tmp_path):
    zero(fill(tmp_path), 3 * BLOCK, BLOCK)
    (tmp_path / "FLOOR").unlink()
    with pytest.raises(StoreError, match="damaged"):
        Store(tmp_path)


def test_a_damaged_table_is_an_error_and_never_a_wrong_value(tmp_path):
    with Store(tmp_path) as store:
        with store.batch() as batch:
            for number in range(100):
                batch.put(b"%02d" % number, Random(number).randbytes(5000))
        store.compact()
    (table,) = tmp_path.glob("*.ldb")
    zero(table, 5000 * 50 + 2500, 100)
    with Store(tmp_path) as store:
        with pytest.raises(StoreError, match="Corruption"):
            [store.get(b"%02d" % number) for number in range(100)]
        with pytest.raises(StoreError, match="Corruption"):
            list(store.scan())


def test_a_store_without_its_current_file_is_refused_and_kept(tmp_path):
    fill(tmp_path)
    (tmp_path / "CURRENT").unlink()
    before = contents(tmp_path)
    with pytest.raises(StoreError, match="damaged"):
        Store(tmp_path)
    assert contents(tmp_path) == before


def test_another_format_is_refused_by_number(tmp_path):
    Store(tmp_path).close()
    with plyvel.DB(str(tmp_path)) as db:
        db.put(b"\x00format", b"2")
    with pytest.raises(StoreError, match=r"has format 2.*reads format 1"):
        Store(tmp_path)


def test_another_programs_leveldb_is_refused(tmp_path):
    with plyvel.DB(str(tmp_path), create_if_missing=True) as db:
        db.put(b"k", b"v")
    with pytest.raises(StoreError):
        Store(tmp_path)
    with plyvel.DB(str(tmp_path)) as db:
        assert list(db) == [(b"k", b"v")]


def test_a_snapshot_reads_everything_and_leaves_the_store_untouched(tmp_path):
    with Store(tmp_path) as store:
        store.put(b"in a table", b"1")
        store.compact()
        store.put(b"in the log", b"2")
    # A crash during a compaction leaves tables with the numbers that the next opener will use.
    last = max(int(file.stem) for file in tmp_path.glob("0*"))
    for number in range(last + 1, last + 6):
        (tmp_path / f"{number:06}.ldb").write_bytes(b"unfinished")
    before = contents(tmp_path)
    with Store.snapshot(tmp_path) as snapshot:
        assert dict(snapshot.scan()) == {b"in a table": b"1", b"in the log": b"2"}
        with pytest.raises(StoreError, match="snapshot"):
            snapshot.put(b"k", b"v")
    assert contents(tmp_path) == before


def test_a_snapshot_of_no_store_is_refused_and_creates_none(tmp_path):
    with pytest.raises(StoreError, match="cannot read"), Store.snapshot(tmp_path / "absent"):
        pass
    assert not os.listdir(tmp_path)
