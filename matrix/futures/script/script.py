"""What workers are told of the program that submits to them."""

import os
import sys
import threading
import time
from collections.abc import Callable

from msgspec import Struct, msgpack
from msgspec.structs import replace

from matrix.futures.logs import client_settings
from matrix.futures.namespace import script_globals
from matrix.futures.script.inherited import Inherited
from matrix.futures.script.module_globals import ModuleGlobals
from matrix.futures.script.modules import UserModules, imports
from matrix.futures.script.surroundings import DriftWarnings, Surroundings, directory_now, variables
from matrix.futures.script.writes import GlobalPath
from matrix.futures.submit.serialize import Packer
from matrix.futures.sweeper import Handle
from matrix.futures.wire import Imports, ModuleSource, ScriptSetup, WorkerSetup
from matrix.model.job import JobSpec

Initializer = tuple[Callable[..., object], tuple[object, ...]]

MAX_FOLLOWED = 64
"""How many changes of directory or environment commands follow, as each takes a new spec."""
_BURST_S, _BURST_CHECKS = 0.05, 64


class _State(Struct, frozen=True):
    """All of the script that is quick to look at."""

    imports: int
    modules: int
    path: list[str]
    logging: object
    variables: dict[bytes, bytes]
    directory: bytes | None


class Script:
    """A new spec means new workers. So once there are workers, few changes make one.

    Until the first function is submitted, tasks follow the script. From then on, as in a pool that
    has forked, they keep its directory, its environment and the globals of its modules. New modules
    travel with the calls.
    """

    def __init__(
        self, packer: Packer, blank: JobSpec, initializer: Initializer | None, folder: str | None
    ) -> None:
        """`blank` has what the executor's arguments say. `folder` is as in `WorkerSetup`."""
        self._packer, self._blank, self._folder = packer, blank, folder
        packer.globals.shares_initializer = False
        self._lock = threading.RLock()
        self._handles: list[Handle] = []
        """Those of every spec so far are kept, as a worker may yet start with any of them."""
        self._initializer = initializer and packer.value(initializer, self._handles)
        self._modules = UserModules()
        self._followed = 0
        self._has_workers = self._is_closed = False
        self.inherited = Inherited()
        self._warned: set[GlobalPath] = set()
        self._burst, self._burst_ends = 0, 0.0
        self._seen = self._look()
        self._modules.update()
        self._begin(Surroundings(os.getcwdb(), {**variables}))

    def spec(self) -> JobSpec:
        """The same object, until tasks must have other workers. It is called for every task."""
        seen = self._seen
        if (
            imports.count != seen.imports
            or len(sys.modules) != seen.modules
            or sys.path != seen.path
            or (self._folder and client_settings()) is not seen.logging
            or (self._is_due() and self._has_moved())
        ):
            with self._lock:
                if not self._is_closed:
                    self._catch_up()
        return self._spec

    def close(self) -> None:
        """Its job is closing, so nothing more may be stored."""
        with self._lock:
            self._is_closed = True

    def freeze(self) -> None:
        """The first function is about to be submitted."""
        with self._lock:
            if not self._has_workers:
                self._catch_up()
                self._has_workers = True
                self._take_globals(self._surroundings)
                if self._globals.assignments:
                    self._describe(self._surroundings)

    def restart(self) -> None:
        """Later tasks get new workers, which import afresh."""
        with self._lock:
            self._seen = self._look()
            self._modules.update(from_disk=True)
            self._begin(self._surroundings.now())

    def _has_moved(self) -> bool:
        self._globals.warn_of_changes()
        return variables != self._seen.variables or directory_now() != self._seen.directory

    def _is_due(self) -> bool:
        """Once only a warning is at stake, a burst of submits is spared most system calls."""
        self._burst = burst = self._burst + 1
        if (now := time.monotonic()) > self._burst_ends:
            self._burst, self._burst_ends = 0, now + _BURST_S
            return True
        return burst < _BURST_CHECKS or not (burst % _BURST_CHECKS and self._has_workers)

    def _look(self) -> _State:
        logging = self._folder and client_settings()
        return _State(
            imports.count, len(sys.modules), [*sys.path], logging, {**variables}, directory_now()
        )

    def _catch_up(self) -> None:
        seen = self._look()
        has_imported = (seen.imports, seen.modules) != (self._seen.imports, self._seen.modules)
        is_reloaded = has_imported and self._modules.update()
        kept, now = self._surroundings, self._surroundings.now()
        has_moved = now.directory != kept.directory or bool(kept.changed_variables(now))
        if has_moved and not self._has_workers and self._followed < MAX_FOLLOWED:
            self._followed += 1
            self._begin(now)
        else:
            self._warnings.compare(kept, now)
            if is_reloaded:
                self._begin(kept)
            else:
                self._globals.warn_of_changes()
                if has_imported and self._has_workers:
                    self._take_new_globals()
                self._send_new_imports()
                self._choose_spec()
        self._seen = seen  # Last, or another thread would take the old spec for the new state.

    def _begin(self, surroundings: Surroundings) -> None:
        """Describe the script as it is now, for workers of its own."""
        self._take_globals(surroundings)
        self._describe(surroundings)

    def _take_globals(self, surroundings: Surroundings) -> None:
        self._globals = ModuleGlobals(self._packer, self._handles, self._warned)
        if self._has_workers:
            self.inherited.begin(surroundings.environment)
            self._take_new_globals()

    def _take_new_globals(self) -> None:
        assert self._blank.python is not None
        self.inherited.edited = self._modules.edited
        self._globals.take(self._modules.texts, self.inherited if self._blank.python.run else None)

    def _sources(self) -> dict[str, ModuleSource]:
        assignments = self._globals.assignments
        return {
            name: source._replace(assignments=assignments.get(name, ()))
            for name, source in self._modules.sources.items()
        }

    def _describe(self, surroundings: Surroundings) -> None:
        packer, sources = self._packer, self._sources()
        self._script = ScriptSetup(
            os.urandom(8),
            [os.fsencode(str(word)) for word in sys.argv],
            script_globals().get("__package__"),
            list(sources),
            packer.value(sources, self._handles) if sources else None,
            packer.definitions(self._handles),
        )
        self._surroundings, self._warnings = surroundings, DriftWarnings()
        self._path = _absolute_path(surroundings.directory)
        self._sent = Imports(self._path, {})
        packer.set_imports(None)
        self._specs: dict[bytes | None, JobSpec] = {}
        """By the settings of logging, which a loop may switch to and fro."""
        self._choose_spec()

    def _send_new_imports(self) -> None:
        first, sources = set(self._script.module_names), self._sources()
        later = {name: source for name, source in sources.items() if name not in first}
        path = _absolute_path(directory_now() or self._surroundings.directory)
        if later.keys() != self._sent.modules.keys() or not set(path) <= set(self._sent.path):
            self._sent = Imports(path, later)
            self._packer.set_imports(self._sent)

    def _choose_spec(self) -> None:
        logging = client_settings() if self._folder else None
        if logging not in self._specs:
            path = list(map(os.fsencode, self._path))
            setup = WorkerSetup(path, self._initializer, self._folder, logging, self._script)
            assert self._blank.python is not None
            self._specs[logging] = replace(
                self._blank,
                directory=self._surroundings.directory,
                environment=self._surroundings.environment,
                python=replace(self._blank.python, setup=msgpack.encode(setup)),
            )
        self._spec = self._specs[logging]


def _absolute_path(directory: bytes) -> list[str]:
    entries = (os.path.join(os.fsdecode(directory), os.fsdecode(entry)) for entry in sys.path)
    return list(dict.fromkeys(map(os.path.normpath, entries)))
