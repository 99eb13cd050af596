"""`python -m matrix.futures.worker FD`: makes an executor's calls, one after another."""

import contextlib
import os
import pickle
import sys
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from functools import cached_property, lru_cache, partial
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import cloudpickle
from msgspec import msgpack

from matrix.futures import wire
from matrix.futures.blobs import PickleBuffers, to_pickle, to_value
from matrix.futures.wire import ATOMS, PROTOCOL, PickledError, ResultRef, SliceResult, reference_in
from matrix.launcher.workers.worker_main import serve
from matrix.model.outcome import INLINE_BYTES

if TYPE_CHECKING:
    from matrix.futures.worker.fetcher import Fetcher

_ALWAYS_SMALL = ATOMS - {str, bytes, int}
_INPUTS = 4
"""Where a row has its futures' values, if it has any."""


class CallHandler:
    def __init__(self, setup: bytes) -> None:
        self._setup = msgpack.decode(setup, type=wire.WorkerSetup)
        # Read now, as a function may change the environment.
        self._dir, self._job = os.environ["MATRIX_DIR"], int(os.environ["MATRIX_JOB"])
        path = list(map(os.fsdecode, self._setup.path))
        sys.path[:] = path + [entry for entry in sys.path if entry not in path]
        self._frozen = lru_cache(maxsize=256)(self._function)
        self._initializer = self._setup.initializer
        self._initialized: dict[str, dict[str, object]] = {}
        """By module: the globals that the initializer has set."""

    @cached_property
    def _fetcher(self) -> "Fetcher":
        """Made on demand: few workers need one, and it doubles their size and time to start."""
        from matrix.cluster.directory import Directory
        from matrix.futures.worker.fetcher import Fetcher

        return Fetcher(Directory.find(self._dir), self._job)

    def prepare(self, batch: list[list[bytes]]) -> None:
        # Whatever goes wrong here does so again in the call that it belongs to.
        with contextlib.suppress(Exception):
            self._gather([v for row in batch if row[_INPUTS:] for v in self._load(row[_INPUTS])])

    def call(self, values: list[bytes]) -> tuple[bool, bytes]:
        try:
            if self._initializer is not None:
                self._initialize(self._initializer)
            flags = values[1]
            function = (self._frozen if wire.FROZEN in flags else self._function)(values[2])
            args, kwargs = self._arguments(values)
            if wire.SLICE in flags:
                answer = _run_slice(function, *args)
                return not answer.failures, self._dump(answer)
            return True, self._dump(function(*args, **kwargs))
        except BaseException as error:
            return False, self._dump(PickledError.of(error))

    def _initialize(self, value: bytes) -> None:
        """If the initializer fails, so does the call, and the next call tries again."""
        initializer, args = self._load(value)
        scope = _scope_of(initializer)
        before = dict(scope)
        try:
            initializer(*args)
        except Exception as error:
            raise BrokenExecutor(f"the executor's initializer failed: {error!r}") from error
        self._initialized[scope.get("__name__", "")] = {
            name: thing
            for name, thing in scope.items()
            if name not in before or before[name] is not thing or type(thing) in (dict, list, set)
        }
        self._initializer = None

    def _function(self, value: bytes) -> Callable[..., object]:
        function: Callable[..., object] = self._load(value)
        # Each function of `__main__` arrives with globals of its own, copied from the client.
        if self._initialized and (scope := _scope_of(function)):
            scope.update(self._initialized.get(scope.get("__name__", ""), {}))
        return function

    def _arguments(self, values: list[bytes]) -> Any:
        if len(values) <= _INPUTS:
            return self._load(values[3])
        self._gather(inputs := self._load(values[_INPUTS]))
        try:
            wire.inputs[:] = map(self._input, inputs)
            return self._load(values[3])
        finally:
            wire.inputs.clear()

    def _gather(self, inputs: list[bytes]) -> None:
        if refs := [ref for ref in map(reference_in, inputs) if isinstance(ref, ResultRef)]:
            self._fetcher.gather(refs)

    def _input(self, value: bytes) -> object:
        ref = reference_in(value)
        return self._fetcher.result_at(ref) if isinstance(ref, ResultRef) else self._load(value)

    def _load(self, value: bytes) -> Any:
        if reference_in(value) is not None:
            value = to_pickle(value, self._fetcher.read)
        return pickle.loads(value)

    def _dump(self, thing: object) -> bytes:
        if type(thing) in _ALWAYS_SMALL or (
            type(thing) is int and thing.bit_length() < INLINE_BYTES
        ):
            return pickle.dumps(thing, PROTOCOL)
        cloudpickle.dump(thing, buffers := PickleBuffers(), PROTOCOL)
        return to_value(buffers, INLINE_BYTES, lambda data: self._fetcher.blobs.write(data))


def _scope_of(function: object) -> dict[str, Any]:
    """The function's globals, if it was pickled with them. Otherwise an empty dictionary."""
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    if not isinstance(function, FunctionType):
        return {}
    module = sys.modules.get(function.__module__)
    return {} if module and vars(module) is function.__globals__ else function.__globals__


def _run_slice(
    function: Callable[..., object], columns: list[list[object]], limit_s: float
) -> SliceResult:
    """Stops after `limit_s`, so that items which turn out slow can be spread."""
    results: list[object] = []
    failures: dict[int, PickledError] = {}
    clock = time.perf_counter
    began = clock()
    for args in zip(*columns, strict=True):
        try:
            results.append(function(*args))
        except BaseException as error:
            failures[len(results)] = PickledError.of(error)
            results.append(None)
        if clock() - began > limit_s:
            break
    seconds = clock() - began
    try:
        return SliceResult(len(results), seconds, cloudpickle.dumps(results, PROTOCOL), failures)
    except Exception:
        for position, result in enumerate(results):
            try:
                cloudpickle.dumps(result, PROTOCOL)
            except Exception as error:
                results[position], failures[position] = None, PickledError.of(error)
    return SliceResult(len(results), seconds, cloudpickle.dumps(results, PROTOCOL), failures)


if __name__ == "__main__":
    serve(int(sys.argv[1]), CallHandler)
