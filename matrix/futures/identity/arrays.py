"""Encodes NumPy, pandas and SciPy data by their values, whatever their layout and caches.

None of these libraries is imported unless one of its objects is at hand.
"""

import hashlib
import sys
from collections.abc import Callable
from typing import Any

from matrix.futures.identity.bytecode import plain
from matrix.futures.identity.encoder import Encoder, Rule

_CHUNK_BYTES = 1 << 20
_X87_BYTES, _X87_MANTISSA_BITS = 10, 63
_SPARSE_CACHES = {"_has_canonical_format", "_has_sorted_indices", "has_canonical_format"}


def rule_for(kind: type) -> Rule | None:
    for module, name, rule in _RULES:
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return rule
    return None


def _values(encoder: Encoder, array: Any) -> bytes:
    """Encodes a plain ndarray. It is not numbered, as a library may or may not share it."""
    dtype = array.dtype
    is_simple = dtype.kind in "biufcmMSU" and not dtype.metadata
    header = plain(array.shape) + encoder.encode(dtype.str if is_simple else dtype)
    if dtype.names is not None:  # Field by field, because the padding between them is arbitrary.
        content = [_values(encoder, array[name]) for name in dtype.names]
    elif dtype.hasobject:
        content = [encoder.sequence(b"", array.ravel().tolist())]
    else:
        encoder.size += array.nbytes
        content = [_hash_in_c_order(array)]
    return encoder.tagged(b"array", header, *content)


def _hash_in_c_order(array: Any) -> bytes:
    numpy = sys.modules["numpy"]
    digest = hashlib.sha256()
    if not array.nbytes:
        return digest.digest()
    is_padded = array.dtype.char in "gG" and numpy.finfo(array.dtype).nmant == _X87_MANTISSA_BITS
    chunks = [array]
    if is_padded or not array.flags.c_contiguous:
        size = max(1, _CHUNK_BYTES // array.itemsize)
        chunks = numpy.nditer(array, ["external_loop", "buffered"], order="C", buffersize=size)
    for chunk in chunks:
        data = numpy.ascontiguousarray(chunk).reshape(-1).view("u1")
        if is_padded:
            data = data.reshape(-1, numpy.dtype("g").itemsize)[:, :_X87_BYTES].tobytes()
        digest.update(data)
    return digest.digest()


def _array(encoder: Encoder, array: Any) -> bytes:
    numpy = sys.modules["numpy"]
    values = _values(encoder, numpy.asarray(array))
    if type(array) in (numpy.ndarray, numpy.memmap):
        return values
    state = [type(array), *getattr(array, "__dict__", {}).items()]
    return encoder.tagged(b"subclass", values, encoder.sequence(b"", state))


def _masked(encoder: Encoder, array: Any) -> bytes:
    mask = sys.modules["numpy.ma"].getmaskarray(array)
    state = [type(array), array.data, array.fill_value, array.hardmask]
    return encoder.tagged(b"masked", _values(encoder, mask), encoder.sequence(b"", state))


def _column(encoder: Encoder, column: Any) -> bytes:
    """The values of a Series, an Index or an extension array."""
    numpy, pandas = sys.modules["numpy"], sys.modules["pandas"]
    dtype = column.dtype
    if isinstance(dtype, numpy.dtype):
        return _values(encoder, numpy.asarray(column))
    array = getattr(column, "array", column)
    if isinstance(dtype, pandas.CategoricalDtype):
        kind, parts = (dtype.categories, dtype.ordered), [array.codes]
    elif isinstance(dtype, pandas.DatetimeTZDtype | pandas.PeriodDtype):
        kind, parts = (str(dtype), getattr(dtype, "tz", None)), [array.asi8]
    else:  # What lies under a missing value is arbitrary.
        missing = numpy.asarray(array.isna())
        present = array[~missing]
        is_numeric = dtype.kind in "biuf"
        kind = repr(dtype), type(array)
        parts = [missing, numpy.asarray(present, dtype=None if is_numeric else object)]
    values = [_values(encoder, part) for part in parts]
    return encoder.tagged(b"column", encoder.encode(kind), *values)


def _extension_array(encoder: Encoder, array: Any) -> bytes:
    return encoder.tagged(b"extension", encoder.encode(type(array)), _column(encoder, array))


def _index(encoder: Encoder, index: Any) -> bytes:
    pandas = sys.modules["pandas"]
    labels = encoder.sequence(b"", [type(index), getattr(index, "freq", None), *index.names])
    if isinstance(index, pandas.RangeIndex):
        values = [plain((index.start, index.stop, index.step))]
    elif isinstance(index, pandas.MultiIndex):
        values = [_column(encoder, part) for part in (*index.levels, *index.codes)]
    else:
        values = [_column(encoder, index)]
    return encoder.tagged(b"index", labels, *values)


def _table(encoder: Encoder, table: Any) -> bytes:
    """A Series or a DataFrame. A series has its name among its `_metadata`."""
    columns = [table] if table.ndim == 1 else [column for _, column in table.items()]
    labels = [type(table), *table.axes, table.flags.allows_duplicate_labels, *table.attrs.items()]
    labels += [getattr(table, name, None) for name in table._metadata]
    values = [_column(encoder, column) for column in columns]
    return encoder.tagged(b"table", encoder.sequence(b"", labels), *values)


def _sparse(encoder: Encoder, matrix: Any) -> bytes:
    state = sorted(item for item in vars(matrix).items() if item[0] not in _SPARSE_CACHES)
    return encoder.sequence(b"sparse", [type(matrix), *state])


def _scalar(encoder: Encoder, number: Any) -> bytes:
    return encoder.tagged(b"scalar", _values(encoder, sys.modules["numpy"].asarray(number)))


def _unguarded(encode: Callable[[Encoder, Any], bytes], *, is_mutable: bool = True) -> Rule:
    def unguarded(encoder: Encoder, thing: object) -> bytes:
        encoder.guards.are_complete = False
        return encode(encoder, thing)

    return Rule(unguarded, is_mutable)


_RULES = [
    ("numpy.ma", "MaskedArray", _unguarded(_masked)),
    ("numpy", "ndarray", _unguarded(_array)),
    ("numpy", "void", _unguarded(_array)),
    ("numpy", "generic", Rule(_scalar)),
    ("pandas", "DataFrame", _unguarded(_table)),
    ("pandas", "Series", _unguarded(_table)),
    ("pandas", "Index", _unguarded(_index, is_mutable=False)),  # Only its names can change.
    ("pandas.api.extensions", "ExtensionArray", _unguarded(_extension_array)),
    ("scipy.sparse", "sparray", _unguarded(_sparse)),
    ("scipy.sparse", "spmatrix", _unguarded(_sparse)),
]
