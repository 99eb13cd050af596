"""The sources of the user's own modules, as this process has loaded them."""

import contextlib
import marshal
import os
import sys
import time
import zlib
from collections.abc import Iterator
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import cache_from_source
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from matrix.client.log import log
from matrix.futures.namespace import OUR_PACKAGES
from matrix.futures.script.libraries import library_of
from matrix.futures.script.parsing import parse_source
from matrix.futures.script.pycache import cached_code
from matrix.futures.script.writes import Text
from matrix.futures.wire import ModuleSource
from matrix.futures.worker.importer import SentLoader

MAX_SOURCE_BYTES = 16 << 20
"""Of all the sources together, compressed."""
_OURS = {*OUR_PACKAGES, "__main__", "__mp_main__"}
_CLOCK_SKEW_S = 60
"""How far a file server's clock may be behind ours."""


class _ImportCounter:
    """A finder that finds nothing. Every import and reload asks it first."""

    def __init__(self) -> None:
        self.count = 0
        self._shell: object = None

    def find_spec(self, *_: object, **__: object) -> None:
        self.count += 1

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        # IPython's autoreload may patch a module's functions before a cell, and import nothing.
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        if shell is not None and shell is not self._shell:
            self._shell = shell
            shell.events.register("pre_run_cell", self.find_spec)


imports = _ImportCounter()


class _Loaded(NamedTuple):
    spec: ModuleSpec
    """A reload gives the module another."""
    codes: list[tuple[FunctionType, CodeType]]
    """Its functions, and the code that each had."""
    source: ModuleSource | None
    imported: bytes | None
    """The compressed source that it was loaded from. None if that has been lost to an edit."""


class UserModules:
    def __init__(self) -> None:
        imports.install()
        self._loaded: dict[str, _Loaded] = {}
        self._others: set[str] = set()
        self._bytes = 0

    @property
    def sources(self) -> dict[str, ModuleSource]:
        return {name: one.source for name, one in self._loaded.items() if one.source}

    @property
    def texts(self) -> dict[str, Text]:
        return {
            name: Text(
                parse_source(zlib.decompress(one.imported or one.source.source)),
                scope,
                is_edited=not one.imported or one.source.code is not None,
            )
            for name, one in self._loaded.items()
            if one.source and (scope := _scope_of(sys.modules.get(name)))
        }

    @property
    def edited(self) -> dict[str, bytes]:
        """The sources that are not what this process has loaded."""
        sent = self.sources.items()
        return {name: one.source for name, one in sent if one.source != self._loaded[name].imported}

    def update(self, *, from_disk: bool = False) -> bool:
        """Take in the modules that are new. Returns whether a known one has been reloaded."""
        is_reloaded = False
        for name in sorted(sys.modules.keys() - self._others):
            scope = _scope_of(sys.modules.get(name))
            spec = scope.get("__spec__")
            if not (isinstance(spec, ModuleSpec) and _is_sent(name, spec)):
                self._others.add(name)
                continue
            known = self._loaded.get(name)
            is_unchanged = known is not None and not _has_changed(known, spec)
            if is_unchanged and not from_disk:
                continue
            is_reloaded |= known is not None
            self._bytes -= len(known.source.source) if known and known.source else 0
            # A module that was patched in place has the code of the file, at other lines.
            is_patched = known is not None and known.spec is spec
            source, is_loaded = self._read(spec, scope, verify=not (from_disk or is_patched))
            imported = source.source if source and is_loaded else None
            if known and is_unchanged:  # Only the file may differ from what was loaded.
                imported = None if known.source and known.source.code else known.imported
            codes = [(one, one.__code__) for one in _functions_in(scope, spec.origin)]
            self._loaded[name] = _Loaded(spec, codes, source, imported)
        return is_reloaded

    def _read(
        self, spec: ModuleSpec, scope: dict[str, Any], *, verify: bool
    ) -> tuple[ModuleSource | None, bool]:
        """The source to send, and whether workers will then run the code that this process has."""
        if isinstance(spec.loader, SentLoader):
            return spec.loader.sent._replace(assignments=()), True
        assert spec.origin is not None
        try:
            with open(spec.origin, "rb") as file:
                text, changed = file.read(), os.fstat(file.fileno()).st_ctime
        except OSError as error:
            return _leave_out(spec, f"cannot be read ({error.strerror})")
        if self._bytes + len(source := zlib.compress(text, 1)) > MAX_SOURCE_BYTES:
            return _leave_out(spec, f"does not fit in the {MAX_SOURCE_BYTES >> 20} MiB of sources")
        self._bytes += len(source)
        code, is_loaded, age = None, True, _started() - changed
        if verify and age < _CLOCK_SKEW_S and type(spec.loader) is SourceFileLoader:
            code, is_loaded = _code_if_edited(spec, scope, text, is_recent=age <= 0)
        path = [os.path.abspath(one) for one in scope["__path__"]] if "__path__" in scope else None
        return ModuleSource(os.path.abspath(spec.origin), path, source, code), is_loaded


def _scope_of(module: object) -> dict[str, Any]:
    """A lazy module would be loaded by any ordinary look at it."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def _is_sent(name: str, spec: ModuleSpec) -> bool:
    """Whether it is the user's own, and has a source file to send."""
    file = spec.origin or ""
    return (
        spec.name == name
        and name.partition(".")[0] not in _OURS
        and file.endswith(".py")
        and library_of(file) is None
        and not hasattr(spec.loader, "archive")
    )


@cache
def _started() -> float:
    """When this process began."""
    with open("/proc/self/stat", "rb") as file:
        ticks = int(file.read().rpartition(b")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age


def _has_changed(known: _Loaded, spec: ModuleSpec) -> bool:
    return known.spec is not spec or any(one.__code__ is not code for one, code in known.codes)


def _leave_out(spec: ModuleSpec, why: str) -> tuple[None, bool]:
    log.warning("matrix: %s %s, so each worker imports whatever it finds there.", spec.origin, why)
    return None, False


def _code_if_edited(
    spec: ModuleSpec, scope: dict[str, Any], text: bytes, *, is_recent: bool
) -> tuple[bytes | None, bool]:
    """The module's code from Python's cache, if that is what was loaded and the file is not.

    Also returns whether one of the two is what was loaded.
    """
    assert spec.origin is not None
    live = {one.__code__ for one in _functions_in(scope, spec.origin)}
    current = None
    with contextlib.suppress(SyntaxError, ValueError):
        current = compile(text, spec.origin, "exec", dont_inherit=True)
    is_current = _agrees(live, current)
    cached = _last_imported(spec.origin) if is_recent or not is_current else None
    if cached is not None and cached != current and _agrees(live, cached):
        return marshal.dumps(cached), True
    if not is_current:
        log.warning(
            "matrix: %s has changed since it was imported. Tasks run the "
            "file as it is now. To do the same here, call importlib.reload(%s).",
            spec.origin,
            spec.name,
        )
    return None, is_current


def _agrees(live: set[CodeType], module: CodeType | None) -> bool:
    """A function that the module does not define at all may be left over from before a reload."""
    if module is None:
        return False
    codes = list(_codes_in(module))
    names, meanings = {one.co_qualname for one in codes}, set(map(_meaning, codes))
    return all(one.co_qualname not in names or _meaning(one) in meanings for one in live)


def _meaning(code: CodeType) -> object:
    """Without its lines, which differ in a function that IPython has patched."""
    constants = (_meaning(one) if isinstance(one, CodeType) else one for one in code.co_consts)
    return code.co_name, code.co_code, code.co_names, tuple(constants)


def _last_imported(file: str) -> CodeType | None:
    """None unless an import would have brought the cache up to date."""
    with contextlib.suppress(ValueError, NotImplementedError):
        path = cache_from_source(file)
        if os.access(os.path.dirname(path), os.W_OK):
            return cached_code(path)
    return None


def _functions_in(scope: dict[str, Any], file: str | None) -> Iterator[FunctionType]:
    things = list(scope.values())
    members = [one for cls in things if issubclass(type(cls), type) for one in vars(cls).values()]
    for thing in (*things, *members):
        if type(thing) in (staticmethod, classmethod, property):
            thing = thing.fget if type(thing) is property else thing.__func__
        if type(thing) is FunctionType and type(vars(thing).get("__wrapped__")) is FunctionType:
            thing = vars(thing)["__wrapped__"]
        if type(thing) is FunctionType and thing.__code__.co_filename == file:
            yield thing


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)
