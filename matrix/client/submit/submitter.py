"""What the submitter's shell gave this command, and so gives its tasks."""

import os
from functools import cache

from matrix.launcher.process.state import own_state
from matrix.model.process import ProcessState

_LOCALE = b"LC_CTYPE"
_COERCED = (b"C.UTF-8", b"C.utf8", b"UTF-8")
"""In the C locale, Python sets LC_CTYPE to one of these as it starts."""


def environment() -> dict[bytes, bytes]:
    variables = dict(os.environb)
    if variables.get(_LOCALE) in _COERCED:
        del variables[_LOCALE]
        variables |= _initial_locale()
    return variables


@cache
def process_state() -> ProcessState:
    """As at the first call. The command may go on to raise its own limit on open files."""
    return own_state()


@cache
def _initial_locale() -> dict[bytes, bytes]:
    with open("/proc/self/environ", "rb") as file:
        entries = (entry.partition(b"=") for entry in file.read().split(b"\0"))
    return {name: value for name, _, value in entries if name == _LOCALE}
