"""The size of a task's input, which is the total size of the files that it names."""

import math
import os
import stat
from functools import lru_cache

from matrix.formats.words import arguments_of
from matrix.model.job import JobSpec


class InputSizes:
    """Measures tasks' inputs. After `budget` directory entries, directories have no size."""

    def __init__(self, budget: float = math.inf) -> None:
        self._budget = budget
        self._cached_size = lru_cache(maxsize=4096)(self._size)

    def size(self, spec: JobSpec, index: int, values: list[bytes]) -> int | None:
        """Totals the files and directories among a task's values, or else files in its command.

        In a template only the words that values fill in count: `python sim.py {}` has no input.
        """
        directory = spec.directory
        if spec.cwd is not None:
            directory = os.path.join(directory, spec.cwd.fill(index, values))
        total = self._total(directory, set(values), descends=True)
        if total is None:
            names = arguments_of(spec.command.line(index, values))
            if values:
                names -= arguments_of(spec.command.line(0, [b""] * len(values)))
            total = self._total(directory, names.difference(values), descends=False)
        return total

    def _total(self, directory: bytes, names: set[bytes], *, descends: bool) -> int | None:
        sizes = [self._cached_size(directory, name, descends) for name in names if name]
        known = [size for size in sizes if size is not None]
        return sum(known) if known else None

    def _size(self, directory: bytes, name: bytes, descends: bool) -> int | None:
        path = name if name.startswith(b"/") else b"%b/%b" % (directory, name)
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return None
        if stat.S_ISDIR(status.st_mode) and descends:
            return self._tree(path)
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def _tree(self, top: bytes) -> int | None:
        """Links to directories are not followed, so there is no cycle."""
        total, directories = 0, [top]
        while directories:
            try:
                with os.scandir(directories.pop()) as entries:
                    for entry in entries:
                        self._budget -= 1
                        if self._budget < 0:
                            return None
                        if entry.is_dir(follow_symlinks=False):
                            directories.append(entry.path)
                        elif entry.is_file():
                            total += entry.stat().st_size
            except OSError:
                continue
        return total
