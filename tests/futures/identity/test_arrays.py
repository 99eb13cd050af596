import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from matrix.futures.identity.calls import Identities

value = Identities().value


def assert_each_has_its_own_identity(make):
    first, second = list(map(value, make())), list(map(value, make()))
    assert first == second
    assert len(set(first)) == len(first)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.array_dtypes(max_size=2) | st.just("U2"),
        arrays.array_shapes(min_side=0, max_side=3),
    )
)
def test_the_layout_of_an_array_does_not_count(array):
    strided = np.repeat(array, 2, axis=-1)[..., ::2]
    backwards = array[::-1].copy()[::-1]
    layouts = array, np.asfortranarray(array), strided.astype(array.dtype, copy=False), backwards
    assert len(set(map(value, layouts))) == 1


def test_dtype_shape_and_values_count():
    def make():
        zeros, square = np.zeros(4), np.arange(4).reshape(2, 2)
        return [
            *(zeros, -zeros, zeros.view("i8"), zeros.view("M8[s]"), zeros.view("M8[D]")),
            *(zeros.reshape(2, 2), zeros[:0], np.array(0.0), np.float64(0), np.float32(0), 0.0),
            *(square, square.T, square.view(np.matrix), square.astype(object), square.astype("g")),
            *(np.array([{1}, None]), np.array([{2}, None]), np.array(["a" * 50], "T")),
            *(np.zeros(1, [("a", "i4")]), np.zeros(1, [("b", "i4")]), np.zeros(1, [("a", "O")])),
            *(np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[1, 0]), np.dtype("f4")),
            *(np.random.default_rng(1), np.random.default_rng(2), np.random.RandomState(1)),
            *(np.sin, np.cos, np.sum, np.add.reduce, np.random.normal, np.random.rand),
        ]

    assert_each_has_its_own_identity(make)


@pytest.mark.parametrize("dtype", [np.dtype([("a", "u1"), ("b", "f8")], align=True), np.dtype("g")])
def test_padding_does_not_count(dtype):
    clean, dirty = np.zeros(3, dtype), np.zeros(3, dtype)
    padding = 1 if dtype.names else 15
    if not dtype.names and np.finfo(dtype).nmant != 63:
        pytest.skip("a long double has no padding here")
    dirty.view("u1")[padding] = 255
    assert (clean == dirty).all()
    assert value(clean) == value(dirty)


@pytest.mark.parametrize("order", "CF")
def test_a_large_array_is_not_copied(order):
    array = np.zeros((1000, 2000), order=order)
    tracemalloc.start()
    before = value(array)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 4
    array[-1, -1] = 1
    assert value(array) != before


def test_numpys_hidden_generator_does_not_count():
    before = value(np.random.normal)
    np.random.normal()
    assert value(np.random.normal) == before


def test_the_blocks_and_caches_of_a_frame_do_not_count():
    pd = pytest.importorskip("pandas")
    whole = pd.DataFrame(np.arange(6.0).reshape(3, 2), columns=["a", "b"], index=[5, 6, 7])
    pieced = pd.DataFrame({"a": [0.0, 2.0, 4.0]}, index=[5, 6, 7])
    pieced["b"] = [1.0, 3.0, 5.0]
    assert pieced.loc[6, "a"] == 2 and pieced.index.is_unique
    assert value(whole) == value(pieced)
    assert value([whole, whole.copy(deep=False)]) == value([whole, pieced])
    overwritten = pd.Series([1, 2], dtype="Int64")
    overwritten[1] = None
    assert value(overwritten) == value(pd.Series([1, None], dtype="Int64"))


def test_the_labels_types_and_values_of_a_frame_count():
    pd = pytest.importorskip("pandas")

    def make():
        days = pd.date_range("2000", periods=2)
        columns = [
            *([1, 2], [1, 3], [1.0, 2.0], ["a", None], [None, "a"], ["b", None], [[1], [2]]),
            *(pd.array([2**60, None]), pd.array([2**60 + 1, None]), pd.arrays.SparseArray([1, 2])),
            *(pd.Categorical(["a", "b"]), pd.Categorical(["a", "b"], ordered=True)),
            *(days, days.tz_localize("UTC"), days.to_period(), pd.interval_range(0, 2)),
        ]
        indexes = [
            days,
            pd.Index([1, 0]),
            pd.RangeIndex(2, name="n"),
            pd.MultiIndex.from_arrays([[1, 2], [3, 4]]),
        ]
        noted = pd.Series([1, 2])
        noted.attrs["unit"] = "m"
        return [
            *map(pd.Series, columns),
            *(pd.DataFrame({name: column}) for column in columns for name in "ab"),
            *(pd.Series([1, 2], index) for index in indexes),
            *(*indexes, noted, pd.Series([1, 2], name="a"), pd.NA, pd.NaT, days[0]),
        ]

    assert_each_has_its_own_identity(make)


@pytest.mark.slow
def test_a_sparse_matrix_goes_by_its_format_and_entries():
    sparse = pytest.importorskip("scipy.sparse", reason="needs SciPy")
    formats = "csr", "csc", "coo", "lil", "dok", "dia", "bsr"
    assert_each_has_its_own_identity(
        lambda: [sparse.csr_array(np.eye(2) * k).asformat(name) for name in formats for k in (1, 2)]
    )
    matrix = sparse.csr_array(([1.0], [0], [0, 1]), shape=(1, 2))
    before = value(matrix)
    assert matrix.has_canonical_format
    assert value(matrix) == before
