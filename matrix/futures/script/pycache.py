"""Reads Python's cache of compiled modules, which outlasts an edit of their sources."""

import marshal
import sys
from contextlib import suppress
from importlib.util import MAGIC_NUMBER
from types import CodeType

_HEADER_BYTES = 16


def cached_code(path: str) -> CodeType | None:
    """What the module was when it was last imported, if Python has kept that at this path."""
    if not sys.dont_write_bytecode:
        with suppress(OSError, ValueError, EOFError), open(path, "rb") as file:
            if file.read(_HEADER_BYTES).startswith(MAGIC_NUMBER):
                code: CodeType = marshal.load(file)
                return code
    return None
