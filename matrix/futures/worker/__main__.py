"""`python -m matrix.futures.worker FD`: makes an executor's calls, one after another."""

import contextlib
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from msgspec import msgpack

from matrix.futures import current, wire
from matrix.futures.errors import InitializerFailed
from matrix.futures.exceptions import PickledError
from matrix.futures.logs import LogCapture
from matrix.futures.pickles import Pickled, load, load_or_scope, scope_of
from matrix.futures.wire import Globals, Scoped
from matrix.futures.worker.importer import finder
from matrix.futures.worker.main_module import InitializerEffects, become_script
from matrix.futures.worker.redirects import CallFiles
from matrix.futures.worker.slices import run_slice
from matrix.futures.worker.start_directory import StartDirectory
from matrix.futures.worker.values import WorkerValues
from matrix.launcher.workers.worker_main import Answer, serve
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import Attempt

[_SLICE], [_FROZEN] = wire.SLICE, wire.FROZEN
"""As ints. To look for bytes in bytes, Python first raises and catches an error."""
_INPUTS = 4
"""Where a row has its futures' values, if it has any."""


class CallHandler:
    def __init__(self, setup: JobSpec | bytes) -> None:
        if isinstance(setup, JobSpec):
            assert setup.python is not None
            current.spec, setup = setup, setup.python.setup
        self._setup = msgpack.decode(setup, type=wire.WorkerSetup)
        self._values = WorkerValues(self._setup.folder)
        self._logs = LogCapture(self._setup.logging, self._values)
        self._files = CallFiles.of(current.spec)
        self.log: bytes | None = None
        self._main = become_script(self._setup, self._values)
        self._frozen = lru_cache(maxsize=256)(self._function)
        self._imports: bytes | None = None
        """Those of the latest function that had any."""
        self._initializer = self._setup.initializer
        self._effects: InitializerEffects | None = None
        self._directory = StartDirectory()

    def prepare(self, batch: list[Attempt]) -> None:
        # Whatever goes wrong here does so again in the call that it belongs to.
        with contextlib.suppress(Exception):
            self._values.gather(
                (load(attempt.values[_INPUTS], self._values), attempt.parent_values)
                for attempt in batch
                if len(attempt.values) > _INPUTS
            )
        self._values.read.clear()

    def call(self, attempt: Attempt) -> Answer:
        return self._answer(self._call, attempt)

    def call_and_keep(self, attempt: Attempt) -> Answer:
        return self._answer(self._call_and_keep, attempt)

    def store(self, attempt: Attempt) -> Answer | None:
        return self._answer(self._store, attempt) if self._values.is_kept(attempt.index) else None

    def _answer(self, step: Callable[[Attempt], tuple[bool, bytes]], attempt: Attempt) -> Answer:
        values = self._values
        try:
            succeeded, value = self._within_task(step, attempt)
        except BaseException as error:
            succeeded, value = False, self._dump_error(error)
        self.log = self._logs.take()
        if values.written is None and not values.read:
            return succeeded, value, None, ()
        written, read = values.written, tuple(values.read)
        values.written, values.read = None, {}
        return succeeded, value, written, read

    def _within_task(
        self, step: Callable[[Attempt], tuple[bool, bytes]], attempt: Attempt
    ) -> tuple[bool, bytes]:
        answer = False, b""
        try:
            self._directory.enter()
            if self._files:
                self._files.begin(attempt)
            if self._initializer is not None:
                self._initialize(self._initializer)
            current.attempt = attempt
            answer = step(attempt)
        finally:
            current.attempt = None
            if self._main.covered:
                self._main.uncover()
            if current.children:
                current.children.end(has_failed=not answer[0])
            if self._files:
                self._files.end()
        return answer

    def _call(self, attempt: Attempt) -> tuple[bool, bytes]:
        function, args, kwargs = self._load(attempt)
        if _SLICE in attempt.values[1]:
            return run_slice(self._values, self._directory, function, *args)
        return True, self._values.dump(function(*args, **kwargs))

    def _call_and_keep(self, attempt: Attempt) -> tuple[bool, bytes]:
        try:
            function, args, kwargs = self._load(attempt)
        finally:
            self._values.forget(attempt.parent_values)  # It may only have waited for some.
        pickled = Pickled.of(function(*args, **kwargs), self._values.has_files)
        del args, kwargs
        self._values.keep(attempt.index, pickled)
        return True, b""

    def _store(self, attempt: Attempt) -> tuple[bool, bytes]:
        return True, self._values.store_kept(attempt.index)

    def _load(self, attempt: Attempt) -> tuple[Callable[..., object], Any, Any]:
        """The function, and its positional and keyword arguments."""
        row = attempt.values
        groups, function = (self._frozen if _FROZEN in row[1] else self._function)(row[2])
        if len(row) > _INPUTS:
            args, kwargs = self._arguments(attempt, groups)
        else:
            args, kwargs = load(row[3], self._values)
        if groups:  # Last, as a map's items are pickled later than its function.
            self._main.bind(groups)
        return function, args, kwargs

    def _dump_error(self, error: BaseException) -> bytes:
        try:
            return self._values.dump(PickledError.of(error))
        except (OSError, ValueError) as refusal:  # It is too large for the disk, or for us.
            summary = f"the task raised a {type(error).__name__} that cannot be stored: {refusal}"
            return self._values.dump(PickledError.of(RuntimeError(summary)))

    def _initialize(self, value: bytes) -> None:
        """If the initializer fails, so does the call, and the next call tries again."""
        try:
            initializer, args = load(value, self._values)
            effects = InitializerEffects(self._main, initializer)
            initializer(*args)
        except BaseException as error:
            raise InitializerFailed(f"the executor's initializer failed: {error!r}") from error
        effects.pin()
        self._main.uncover()
        self._effects, self._initializer = effects, None
        self._directory.move_here()

    def _function(self, value: bytes) -> tuple[tuple[Globals, ...], Callable[..., object]]:
        """The globals that it needs, and the function."""
        groups: tuple[Globals, ...] = ()
        function = load_or_scope(value, self._values)
        if isinstance(scoped := function, Scoped):
            if scoped.imports and scoped.imports != self._imports:
                finder.add(load(scoped.imports, self._values))
                self._imports = scoped.imports
            groups, function = scoped.groups, self._main.load(scoped)
        if self._effects:
            self._effects.apply_to(function)
        return groups, function

    def _arguments(self, attempt: Attempt, groups: tuple[Globals, ...]) -> Any:
        """Those of a call that has futures among them. `groups` are its function's."""
        values, given, main = self._values, attempt.parent_values, self._main
        inputs = load(attempt.values[_INPUTS], values)
        values.gather([(inputs, given)])
        # An input's classes are to be those of the call, so these are defined first.
        claims = [scope_of(attempt.values[3], values), groups]
        for each in claims:
            main.bind(each)
        try:
            main.claims = list(claims)
            wire.inputs[:] = [values.input(value, given) for value in inputs]
            return load(attempt.values[3], values)
        finally:
            main.claims = None
            wire.inputs.clear()


if __name__ == "__main__":
    serve(int(sys.argv[1]), CallHandler)
