"""Value files and pickles, with no cluster."""

import errno
import mmap
import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from matrix.futures import segments
from matrix.futures.pickles import MAX_VALUE_BYTES, Pickled, load
from matrix.futures.storage import Storage
from matrix.futures.submit.uploads import MOST_FILES, Uploads
from matrix.futures.sweeper import Sweeper
from matrix.futures.wire import BlobRef
from matrix.model.values import FILE_BYTES

CONTENT = [[memoryview(b"ab"), memoryview(b"c")], [memoryview(b"x" * 300_001)], [memoryview(b"z")]]
WHOLE = [b"abc", b"x" * 300_001, b"z"]


def written(folder):
    file = segments.write(str(folder), "n0", CONTENT)
    return str(folder / file.name), file.size


def mappings(path):
    return Path("/proc/self/maps").read_text().count(path)


@pytest.mark.parametrize("can_allocate", [True, False])
def test_segments_come_back_whole_and_aligned(tmp_path, monkeypatch, can_allocate):
    if not can_allocate:
        monkeypatch.setattr(segments, "_allocate", lambda fd, size: False)
    path, size = written(tmp_path / "values" / "7")
    with segments.open_whole(path, size) as stream:
        for views in (segments.mapped(path, size), segments.read(stream)):
            assert list(map(bytes, views)) == WHOLE
            assert all(np.frombuffer(view, np.uint8).ctypes.data % 64 == 0 for view in views)


def test_a_mapping_is_private_holds_no_descriptor_and_ends_with_its_last_view(tmp_path):
    path, size = written(tmp_path)
    views = segments.mapped(path, size)
    assert path not in [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    views[0][0] = 0
    assert segments.mapped(path, size)[0] == b"abc"
    last = views.pop()
    del views
    assert mappings(path) == 1
    del last
    assert mappings(path) == 0


def test_beyond_the_limit_of_mappings_a_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "MAX_MAPPINGS", 0)
    path, size = written(tmp_path)
    views = segments.mapped(path, size)
    assert (list(map(bytes, views)), mappings(path)) == (WHOLE, 0)


def test_a_file_that_was_cut_short_is_refused(tmp_path):
    path, size = written(tmp_path)
    os.truncate(path, 100)
    with pytest.raises(OSError, match="has 100 bytes, and should have"):
        segments.mapped(path, size)


def test_a_write_that_fails_halfway_leaves_nothing(tmp_path, monkeypatch):
    def refuse_later(fd, size):
        if os.fstat(fd).st_size:
            raise OSError(errno.EDQUOT, "over quota")

    monkeypatch.setattr(segments, "_allocate", lambda fd, size: False)
    monkeypatch.setattr(segments, "check_headroom", refuse_later)
    with pytest.raises(OSError, match=f"0.3 MiB to {tmp_path}: over quota"):
        written(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_value_beyond_the_limit_is_refused_before_it_is_read():
    unreadable = mmap.mmap(-1, MAX_VALUE_BYTES + 1, mmap.MAP_PRIVATE, prot=0)
    with pytest.raises(ValueError, match="at most 128 GiB"):
        Pickled.of(pickle.PickleBuffer(unreadable), has_files=True)


class Shelf:
    """Stands in for a `Storage`, and for a worker that reads from it."""

    hold, _blob_bytes = Storage.hold, 0

    def __init__(self, folder):
        self.folder, self.table, self.handles = folder, [], []
        self.sweeper, self._kept = Sweeper(lambda unused: None), None
        self.blobs = SimpleNamespace(write=self._write_blob)
        self.files = SimpleNamespace(
            folder=folder,
            is_durable=False,
            persist=lambda file: None,
            fetch=lambda file: folder / file.name,
        )

    def _write_blob(self, data):
        self.table.append(bytes(data))
        return BlobRef(b"%d" % (len(self.table) - 1), len(data))

    def blob(self, stored):
        return self.table[int(stored.name)]

    def segments(self, file):
        return segments.mapped(str(self.folder / file.name), file.size)

    def send(self, thing):
        value = Uploads(self).to_value(Pickled.of(thing, has_files=True), 4096, self.handles)
        assert len(value) <= 4096
        return load(value, self)

    def count(self):
        return len(list(self.folder.iterdir()))


@pytest.fixture
def shelf(tmp_path):
    yield (shelf := Shelf(tmp_path))
    shelf.sweeper.stop()


GRID = np.arange(160_000.0).reshape(400, 400)
LARGE = {
    "array": GRID,
    "transposed": GRID.T,
    "strided": GRID[::2, 1:],
    "dates": np.arange(50_000).astype("datetime64[s]"),
    "bytes": GRID.tobytes(),
    "bytearray": bytearray(GRID),
    "text": "é" * FILE_BYTES,
}


@pytest.mark.parametrize("kind", LARGE)
def test_a_large_argument_is_written_once_whatever_contains_it(shelf, kind):
    large = LARGE[kind]
    copies = shelf.send(large), shelf.send([1, large])[1], shelf.send({"a": (large, 2)})["a"][0]
    for copy in copies:
        assert type(copy) is type(large)
        assert np.array_equal(copy, large) if isinstance(large, np.ndarray) else copy == large
    assert shelf.count() == 1


@pytest.mark.parametrize("at", [0, 1, 77_777, -1])
def test_an_array_that_was_changed_in_place_is_another_value(shelf, at):
    array = np.zeros(100_000)
    before = shelf.send(array)
    array[at] = 5e-324  # One bit.
    assert np.array_equal(shelf.send(array), array)
    assert not before.any()
    array[at] = 0
    assert not shelf.send(array).any()
    assert shelf.count() == 2


def test_equal_arrays_share_their_file_but_not_their_memory(shelf):
    array = np.zeros(100_000)
    first, same, equal = shelf.send([array, array, array.copy()])
    first += 1
    assert (same is first, equal.any(), shelf.count()) == (True, False, 1)


@pytest.mark.parametrize(("count", "length"), [(4 * MOST_FILES, FILE_BYTES // 8), (10_000, 10)])
def test_many_arrays_share_one_file(shelf, count, length):
    arrays = [np.full(length, number) for number in range(count)]
    for number in range(2):
        assert np.array_equal(shelf.send((number, arrays))[1], arrays)
    assert shelf.count() == 1
