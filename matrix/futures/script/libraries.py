"""Tells a library's files from the user's own.

The user's modules travel to workers as source, and count in a call's identity by their code. A
library is imported by each worker, and counts by its version. If the two disagreed about a module,
a result could be stored under the identity of code that did not make it.
"""

import glob
import os
import re
from functools import cache

STANDARD = "the standard library"

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/[^/]+", re.DOTALL)
_STANDARD_FOLDERS = tuple(
    os.path.dirname(path) + "/" for path in (os.__file__, os.path.realpath(os.__file__))
)


def library_of(path: str) -> str | None:
    """The entry of site-packages that has this path, or STANDARD. None if it is the user's own."""
    if installed := _INSTALLED.match(path):
        return _unless_editable(installed[0])
    is_standard = (
        path.startswith(_STANDARD_FOLDERS)
        or os.path.dirname(path).endswith("/lib-dynload")
        or os.path.realpath(path).startswith(_STANDARD_FOLDERS)
    )
    return STANDARD if is_standard else None


@cache
def _unless_editable(entry: str) -> str | None:
    """A link is an editable install, unless it leads into an installer's cache of wheels."""
    if not os.path.islink(entry):
        return entry
    target = os.path.realpath(entry)
    is_of_wheel = glob.glob("*.dist-info", root_dir=os.path.dirname(target))
    return library_of(target) or (entry if is_of_wheel else None)
