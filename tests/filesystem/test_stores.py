"""novht on a file system that is full or has no locks, with each engine."""

import errno
import os
import subprocess
import sys

import pytest

from tests.novht.conftest import engine  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("engine")]

PRELUDE = """
import contextlib, ctypes, errno, itertools, mmap, os, pathlib, subprocess, sys, pytest
from novht import Store, StoreError, StoreFull
from novht.errors import lack_of_space
from tests.filesystem import bed
root = pathlib.Path(sys.argv[1])
path = root / "store"

@contextlib.contextmanager
def full():
    if "BED_CONDITIONS" not in os.environ:
        filler = bed.fill(root)
        yield
        filler.unlink()
        return
    with open(os.environ["BED_CONDITIONS"], "r+b") as file:
        now = bed._Conditions.from_buffer(mmap.mmap(file.fileno(), 0))
    now.space_error = errno.EDQUOT
    yield
    now.space_error = 0

@contextlib.contextmanager
def refused():
    with pytest.raises(StoreFull, match="No space left|quota exceeded") as caught:
        yield
    assert lack_of_space(caught.value) in map(os.strerror, (errno.ENOSPC, errno.EDQUOT))

def files():
    return {file.name: file.stat().st_size for file in path.iterdir() if file.name[:3] != "LOG"}
"""


def check(script, root, **variables):
    command = [sys.executable, "-c", PRELUDE + script, root]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture(params=["disk", "quota", "quota and no locks"])
def check_when_full(request):
    if request.param == "disk":
        root = request.getfixturevalue("cramped").cwd
        return lambda script: check(script, root)
    fs = request.getfixturevalue("fs")
    if "no locks" in request.param:
        fs.refuse_locks()
    return lambda script: check(script, fs.root, **fs.env)


def test_every_lack_of_space_is_named_and_loses_nothing(check_when_full):
    check_when_full("""
with full(), refused():
    Store(path)
items = {b"%03d" % number: os.urandom(20_000) for number in range(100)}

def write_all(store):
    with store.batch() as batch:
        for key, value in items.items():
            batch.put(key, value[::-1] * 3)

with Store(path) as store:
    for key, value in items.items():
        store.put(key, value)

for fail in (write_all, Store.compact):
    store = Store(path)
    store.put(b"000", items[b"000"])
    store.put(b"spare", bytes(100_000))
    store.remove(b"spare")
    with full():
        with refused():
            fail(store)
        with refused():
            store.put(b"later", b"")
        assert dict(store.scan()) == items
        assert store.get(b"050") == items[b"050"]
        store.close()
        if (root / "filler").exists():
            bed.fill(root)  # Closing may have freed some space.
        left = []
        for _ in range(4):
            with refused(), Store(path) as again:
                write_all(again)
            left.append(files())
        assert left[1] == left[3], left
        with Store.snapshot(path) as snapshot:
            assert dict(snapshot.scan()) == items
        with refused():
            Store.clone(path, root / fail.__name__)
    with Store.clone(path, root / f"{fail.__name__}-roomy") as clone, Store(path) as store:
        assert dict(store.scan()) == dict(clone.scan()) == items
""")


def test_a_compaction_that_fills_the_disk_does_not_keep_the_store_from_opening(cramped):
    script = """
items = {b"%03d" % number: os.urandom(30_000) for number in range(100)}
with Store.filling(path) as fill:
    fill(items.items())
(root / "little").write_bytes(bytes(2_200_000))
with Store(path) as store, full():
    (root / "little").unlink()
    store.remove(b"000")
    with contextlib.suppress(StoreFull):
        store.compact()
    store.close()
    with Store(path) as again:
        assert dict(again.scan()) == dict(list(items.items())[1:])
"""
    check(script, cramped.cwd)


def test_a_snapshot_is_read_though_the_temporary_directory_is_full(cramped):
    script = """
with Store(path) as store:
    store.put(b"k", bytes(100_000))
(root / "little").write_bytes(bytes(4096))
with full():
    (root / "little").unlink()
    with Store.snapshot(path) as snapshot:
        assert snapshot.get(b"k") == bytes(100_000)
"""
    check(script, cramped.cwd, TMPDIR=str(cramped.cwd))


@pytest.mark.parametrize("error", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_with_no_locks_a_store_keeps_other_processes_out_until_it_is_closed(fs, error):
    fs.refuse_locks(error)
    script = """
def other(then):
    script = f"import os, sys, novht; store = novht.Store(sys.argv[1]); {then}"
    return subprocess.run([sys.executable, "-c", script, path], capture_output=True).stderr

with Store(path) as store:
    store.put(b"a", b"1")
    assert b"another process holds its lock" in other("pass")
    (wait, go), (ready, started) = os.pipe(), os.pipe()
    if not os.fork():
        os.close(go)
        os.write(started, b"x")
        os.read(wait, 1)
        os._exit(0)
    os.read(ready, 1)
assert not other("store.put(b'b', b'2'); os.kill(os.getpid(), 9)")
with Store.snapshot(path) as snapshot, Store(path) as store:
    assert dict(snapshot.scan()) == dict(store.scan()) == {b"a": b"1", b"b": b"2"}
"""
    check(script, fs.root, TMPDIR=str(fs.root), **fs.env)
