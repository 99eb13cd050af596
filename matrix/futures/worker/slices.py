"""A worker's side of `map`: one task calls the function on a slice of the items."""

import time
from collections.abc import Callable

from msgspec import msgpack

from matrix.futures.exceptions import PickledError
from matrix.futures.pickles import Pickled
from matrix.futures.wire import SliceResult
from matrix.futures.worker.start_directory import StartDirectory
from matrix.futures.worker.values import WorkerValues
from matrix.model.outcome import INLINE_BYTES

_INLINE_BYTES = INLINE_BYTES - 64
"""This leaves room for the rest of a `SliceResult`."""


def run_slice(
    values: WorkerValues,
    directory: StartDirectory,
    function: Callable[..., object],
    columns: list[list[object]],
    limit_s: float,
) -> tuple[bool, bytes]:
    """Stops after `limit_s`, so that items which turn out slow can be spread.

    Returns whether all succeeded, and the answer. Nobody reads beyond the first failure.
    """
    results: list[object] = []
    failure: PickledError | None = None
    done, clock = 0, time.perf_counter
    began = last = clock()
    least_s = directory.least_s
    for args in zip(*columns, strict=True):
        done += 1
        try:
            result = function(*args)
            if failure is None:
                results.append(result)
        except BaseException as error:
            failure = failure or PickledError.of(error)
        if (now := clock()) - last > least_s:
            directory.enter()
            now = clock()
        if (last := now) - began > limit_s:
            break
    seconds = clock() - began
    try:
        pickled, failure = _pickle(results, failure, values.has_files)
        value = values.store(pickled, _INLINE_BYTES)
    except Exception as error:
        # Were the task to raise this, the client would take it that no item has run.
        pickled, failure = _pickle([], PickledError.of(error), values.has_files)
        value = values.store(pickled, _INLINE_BYTES)
    return failure is None, msgpack.encode(SliceResult(done, seconds, pickled.size, value))


def _pickle(
    results: list[object], failure: PickledError | None, has_files: bool
) -> tuple[Pickled, PickledError | None]:
    """A result that cannot be pickled becomes the first failure."""
    try:
        return Pickled.of((results, failure), has_files), failure
    except Exception:
        for position, result in enumerate(results):
            try:
                Pickled.of(result, has_files)
            except Exception as error:
                failure = PickledError.of(error)
                return Pickled.of((results[:position], failure), has_files), failure
        raise
