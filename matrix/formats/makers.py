"""Which task of a workflow makes each file that another reads."""

import os
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from itertools import accumulate

from matrix.formats.globs import NameIndex
from matrix.model.paths import covers, literal


class Makers:
    """All paths are absolute globs. A task is known by its place in the workflow."""

    def __init__(self, outputs: Mapping[bytes, int], inputs: set[bytes]) -> None:
        self._outputs = outputs
        self._above = cache(self._makers_above)
        self._folders: set[bytes] = set()
        for path in outputs:
            while (path := path.rpartition(b"/")[0]) and path not in self._folders:
                self._folders.add(path)
        self._by_glob: dict[bytes, list[int]] = {}
        """By input, the tasks that have a wildcard in an output that covers it."""
        if globs := [path for path in outputs if literal(path) is None]:
            wanted = NameIndex(inputs)
            for glob in globs:
                for path in [one for one in wanted.candidates(glob) if covers(glob, one)]:
                    self._by_glob.setdefault(path, []).append(outputs[glob])
        self.of = cache(self._of)

    @cached_property
    def _index(self) -> NameIndex:
        return NameIndex([*self._outputs, *self._folders])

    def _of(self, path: bytes) -> list[int]:
        """The tasks whose outputs are this input, are part of it, or hold it."""
        is_glob = literal(path) is None
        if path in self._outputs and not (is_glob or path in self._folders):
            return [self._outputs[path]]
        found = [*self._above(os.path.dirname(path)), *self._by_glob.get(path, ())]
        named = [path]
        if is_glob:
            named += (one for one in self._index.candidates(path) if covers(path, one))
        return sorted({*found, *(place for one in named for place in self._within(one))})

    def _makers_above(self, folder: bytes) -> list[int]:
        folders = accumulate(folder.split(b"/"), lambda above, name: above + b"/" + name)
        return [self._outputs[one] for one in folders if one in self._outputs]

    def _within(self, path: bytes) -> Iterator[int]:
        inside = self._index.starting_with(path + b"/") if path in self._folders else ()
        return (self._outputs[one] for one in (path, *inside) if one in self._outputs)
