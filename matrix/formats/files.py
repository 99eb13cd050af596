"""The files in a directory, or that match a pattern."""

import glob
import os

from matrix.model.errors import InputError


def list_files(where: str) -> list[bytes]:
    """Regular files and links to them, in the order of their bytes whatever the locale."""
    path = os.fsencode(where)
    try:
        if os.path.isfile(path):
            return [path]
        # A name that exists is never a pattern, even if it holds brackets.
        if os.path.lexists(path) or glob.escape(path) == path:
            with os.scandir(path) as entries:
                return sorted(entry.path for entry in entries if entry.is_file())
    except OSError as error:
        raise InputError(f"cannot list {where}: {error.strerror}.") from None
    matches = glob.iglob(os.path.expanduser(path), recursive=True)
    return sorted(set(filter(os.path.isfile, matches)))
