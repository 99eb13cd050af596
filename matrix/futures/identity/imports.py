"""Encodes the modules that code imports when it runs, by their sources. None of them is run."""

import sys
from collections.abc import Iterator
from importlib.abc import InspectLoader
from importlib.machinery import ModuleSpec
from importlib.util import decode_source, resolve_name
from pathlib import Path

from matrix.futures.identity.bytecode import CodeSummary, hashed, summarize
from matrix.futures.identity.callables import named
from matrix.futures.identity.encoder import Encoder
from matrix.futures.identity.modules import MAIN, library_version, locate
from matrix.futures.identity.unstable import Unstable
from matrix.futures.script.pycache import cached_code


def code_and_imports(
    encoder: Encoder, summary: CodeSummary, name: str, package: str | None
) -> bytes:
    if summary.computes_imports:
        raise Unstable(f"the module that {name} imports by a computed name")
    encoder.reads_environment |= summary.reads_environment
    encoder.variables.update(
        word for word in summary.words if summary.reads_environment or word.isupper()
    )
    imports = [_import(encoder, module) for module in _imported_modules(summary, package)]
    return encoder.tagged(b"code", summary.digest, *imports)


def _import(encoder: Encoder, module: str) -> bytes:
    """The script has no file to go by. Any other module may not have been imported yet."""
    return encoder.encode(sys.modules[MAIN]) if module == MAIN else named(encoder, module, "")


def _imported_modules(summary: CodeSummary, package: str | None) -> Iterator[str]:
    for relative, names in summary.imports:
        try:
            module = resolve_name(relative, package)
        except ImportError:
            continue
        parts = module.split(".")
        yield from (".".join(parts[: length + 1]) for length in range(len(parts)))
        if not library_version(module):
            yield from (f"{module}.{name}" for name in names if locate(f"{module}.{name}"))


def source(encoder: Encoder, module: str) -> bytes:
    """Encodes a module's file. Only an import or a reload affects workers, and has it read anew."""
    loaded = getattr(encoder.guards.entry(sys.modules, module), "__dict__", {})
    encoder.guards.entry(loaded, "__spec__")
    spec = None if module == MAIN else locate(module)
    if spec is None or not spec.has_location:
        return encoder.tagged(b"no source")
    try:
        text = _text(spec)
        if text is None:
            return encoder.tagged(b"compiled", hashed(Path(str(spec.origin)).read_bytes()))
        codes = [compile(text, module, "exec", dont_inherit=True)]
    except (ImportError, OSError, SyntaxError, ValueError) as error:
        raise Unstable(f"the module {module}, which cannot be read: {error}") from None
    # If the file was edited after its import, tasks may run either version.
    if loaded and spec.cached and (cached := cached_code(spec.cached)):
        codes.append(cached)
    summaries = dict.fromkeys(map(summarize, codes))
    package = module if spec.submodule_search_locations else module.rpartition(".")[0]
    return b"".join([code_and_imports(encoder, each, module, package) for each in summaries])


def _text(spec: ModuleSpec) -> str | None:
    """In a worker, the loader has what the client sent."""
    if isinstance(spec.loader, InspectLoader):
        return spec.loader.get_source(spec.name)
    path = Path(str(spec.origin))
    return decode_source(path.read_bytes()) if path.suffix == ".py" else None
