"""What this process would pass on to a child, and so passes on to its tasks."""

import os

from matrix.launcher.process.state import own_state as process_state

__all__ = ["environment", "process_state"]

_LOCALE = b"LC_CTYPE"
_COERCED = (b"C.UTF-8", b"C.utf8", b"UTF-8")
"""In the C locale, Python sets LC_CTYPE to one of these as it starts."""


def environment() -> dict[bytes, bytes]:
    """The variables that the command was started with."""
    variables = dict(os.environb)
    if variables.get(_LOCALE) in _COERCED:
        del variables[_LOCALE]
        with open("/proc/self/environ", "rb") as file:
            entries = (entry.partition(b"=") for entry in file.read().split(b"\0"))
        variables |= {name: value for name, _, value in entries if name == _LOCALE}
    return variables
