"""A result that waits in a worker's memory for a fused call."""

import pickle
import sys
from typing import Any

from matrix.futures.pickles import Pickled, reader_of
from matrix.futures.references import has_only
from matrix.futures.segments import copy_of


def detach(pickled: Pickled) -> None:
    """Copy whatever anybody else could reach, such as a global that the function has returned."""
    pickled.stream[:] = [
        piece if type(piece.obj) is bytes else memoryview(bytes(piece)) for piece in pickled.stream
    ]
    pickled.buffers[:] = [
        buffer if _is_private(buffer) else pickle.PickleBuffer(copy_of(buffer.raw()))
        for buffer in pickled.buffers
    ]


def unpickle(detached: Pickled) -> Any:
    """Only once, as the object takes the buffers over."""
    return pickle.load(reader_of(detached.stream), buffers=detached.buffers)


def _is_private(buffer: pickle.PickleBuffer) -> bool:
    """Whether it is of a NumPy array, or of a view of one, to which nothing else leads."""
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    arrays: list[Any] = [memoryview(buffer).obj]
    while type(arrays[-1]) is ndarray and has_only(1, arrays, -1):
        if arrays[-1].base is None:
            return bool(arrays[-1].flags.owndata)
        arrays.append(arrays[-1].base)
    return False
