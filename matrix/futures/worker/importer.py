"""Imports the user's modules from the sources that the client has sent, whatever is on disk."""

import linecache
import marshal
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from types import CodeType, ModuleType

from matrix.futures.wire import Imports, ModuleSource
from matrix.futures.worker.assignments import Assignments


class SentLoader(SourceFileLoader):
    def __init__(self, name: str, sent: ModuleSource) -> None:
        super().__init__(name, sent.file)
        self.sent = sent

    def exec_module(self, module: ModuleType) -> None:
        with finder.assignments.after_import(self.sent.assignments):
            super().exec_module(module)

    def get_source(self, fullname: str) -> str:
        return decode_source(zlib.decompress(self.sent.source))

    def get_code(self, fullname: str) -> CodeType:
        if self.sent.code is not None:
            code: CodeType = marshal.loads(self.sent.code)
            return code
        text = self.get_source(fullname)
        # With no time of modification, tracebacks never go back to the file for these lines.
        lines = [f"{line}\n" for line in text.split("\n")]
        linecache.cache[self.path] = len(text), None, lines, self.path
        return compile(text, self.path, "exec", dont_inherit=True)


class SentFinder:
    def __init__(self) -> None:
        self.later: Imports | None = None
        """What has come with calls. It goes on to the calls that this worker submits."""
        self.assignments = Assignments()
        self._names: set[str] = set()
        self._read: Callable[[], dict[str, ModuleSource]] | None = None
        self._reading = threading.RLock()
        self._sources: dict[str, ModuleSource] = {}

    def install(self, names: Iterable[str], read: Callable[[], dict[str, ModuleSource]]) -> None:
        """Nothing is read before one of these names is imported."""
        self._names, self._read = set(names), read
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
            os.register_at_fork(before=self._read_once)  # A child cannot use our connection.

    def add(self, later: Imports) -> None:
        self._sources |= later.modules
        for position, entry in enumerate(later.path):
            if entry not in sys.path:
                sys.path.insert(position, entry)
        known = self.later.modules if self.later else {}
        self.later = Imports(later.path, known | later.modules)

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name in self._names:
            self._read_once()
        if (sent := self._sources.get(name)) is None:
            return None
        path = sent.search_path and list(sent.search_path)
        loader = SentLoader(name, sent)
        return spec_from_file_location(
            name, sent.file, loader=loader, submodule_search_locations=path
        )

    def _read_once(self) -> None:
        with self._reading:
            if self._names and (read := self._read):
                self._read = None  # Reading may itself import.
                try:
                    self._sources |= read()
                except BaseException:
                    self._read = read
                    raise


finder = SentFinder()
