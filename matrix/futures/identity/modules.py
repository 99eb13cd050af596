"""Where a module is, whether it is a library or the user's own, and whether workers import it."""

import sys
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cloudpickle

from matrix.futures.identity.bytecode import hashed
from matrix.futures.namespace import OUR_PACKAGES
from matrix.futures.script.libraries import STANDARD, library_of

MAIN = "__main__"
PYTHON = f"python {sys.version_info.major}.{sys.version_info.minor}"


def module_name(name: object) -> str:
    """The script has one name, also in a child of multiprocessing."""
    return MAIN if name == "__mp_main__" else str(name)


def locate(name: str) -> ModuleSpec | None:
    """Finds a module without running it or its packages."""
    package, _, last = name.rpartition(".")
    if not package or name in sys.modules:
        with suppress(ImportError, ValueError):
            return find_spec(name)
        return None
    parent = locate(package)
    if parent is None or not parent.submodule_search_locations:
        return None
    return PathFinder.find_spec(last, list(parent.submodule_search_locations))


def library_version(name: str) -> str | None:
    """None if the module is the user's own. Importing a module does not change the answer."""
    if name == MAIN:
        return None
    if name in sys.builtin_module_names:
        return PYTHON
    if name.partition(".")[0] in OUR_PACKAGES:
        return "matrix"
    if path := _path_of(name):
        return _version_at(path)
    if package := name.rpartition(".")[0]:
        return library_version(package)
    return PYTHON if name in sys.stdlib_module_names else None


def _path_of(name: str) -> str | None:
    if isinstance(path := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"), str):
        return path
    if (spec := locate(name)) is None:
        return None
    return (
        spec.origin
        if spec.has_location
        else next(iter(spec.submodule_search_locations or ()), None)
    )


@cache
def _version_at(location: str) -> str | None:
    if (library := library_of(location)) is None:
        return None
    return PYTHON if library == STANDARD else _installed_version(Path(library))


@cache
def _installed_version(package: Path) -> str:
    """Of a folder or file directly in site-packages. importlib.metadata takes a second for this."""
    name = package.name.partition(".")[0].lower()
    known = sorted(package.parent.glob("*.*-info"))
    owners = [info for info in known if info.name.lower().startswith(f"{name}-")]
    entries = f"\n{package.name}/".encode(), f"\n{package.name},".encode()
    owners = owners or [info for info in known if any(map(_record(info).__contains__, entries))]
    if not owners:
        return hashed(_read(package) or _read(package / "__init__.py")).hex()
    return " ".join(map(_release, owners))


def _release(info: Path) -> str:
    """What was installed from a folder or a repository changes without a new version number."""
    is_direct = (info / "direct_url.json").exists()
    return info.stem + (hashed(_record(info)).hex() if is_direct else "")


def _record(info: Path) -> bytes:
    return b"\n" + _read(info / "RECORD")


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def is_imported_by_workers(name: str) -> bool:
    """If not, what a function uses of the module is shipped with the function."""
    by_value = cloudpickle.list_registry_pickle_by_value()
    if module_name(name) == MAIN or any(f"{name}.".startswith(f"{each}.") for each in by_value):
        return False
    return name in sys.modules


def is_found_by_name(thing: Any) -> bool:
    """Whether a function or class is what its module has under its qualified name."""
    return look_up(thing.__module__, thing.__qualname__) is thing


def look_up(module: str, qualified_name: str) -> object:
    found: object = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found
