"""Where the copies of one epoch's value files are."""

import itertools
from dataclasses import dataclass, field

from matrix.model.values import ValueFile
from matrix.simulation.fabric.world import Violation

DIRECTORY = "the directory"
"""In place of a node's name: a synced file in a shared directory outlives every node."""


@dataclass(eq=False)
class StoredFile:
    job: int
    name: str
    size: int
    cached: list[str]
    """The nodes that can read it until they crash."""
    synced: list[str] = field(default_factory=list)
    is_to_persist: bool = False
    is_persisted: bool = False
    has_failed_to_persist: bool = False
    was_refused: bool = False
    """By a node that was to keep a copy, and is not asked again until the members change."""
    is_removed: bool = False
    """By its executor."""
    is_needed: bool = False
    """It is recorded, and its executor has not deleted it."""

    @property
    def reference(self) -> ValueFile:
        return ValueFile(self.name, self.size)

    @property
    def hidden(self) -> ValueFile:
        """It tells neither the writer nor the size."""
        return ValueFile(f"hidden-{self.name.rpartition('-')[2]}", 0)

    @property
    def exists(self) -> bool:
        return bool(self.cached or self.synced)

    def is_on(self, node: str) -> bool:
        return node in self.cached or node in self.synced


class ValueDisks:
    def __init__(self) -> None:
        self._files: dict[str, StoredFile] = {}
        """By the number in their names."""
        self._numbers = itertools.count(1)

    def __getitem__(self, file: ValueFile) -> StoredFile:
        return self._files[file.name.rpartition("-")[2]]

    def at_risk(self) -> list[StoredFile]:
        """The persisted files that would be lost with one node's disk."""
        single = (file for file in self.existing() if file.is_persisted and len(file.synced) < 2)
        return [file for file in single if DIRECTORY not in file.synced]

    def write(self, node: str, job: int, size: int) -> StoredFile:
        number = f"{next(self._numbers):x}"
        file = self._files[number] = StoredFile(job, f"{node}-{number}", size, cached=[node])
        return file

    def existing(self) -> list[StoredFile]:
        return [file for file in self._files.values() if file.exists]

    def delete(self, file: StoredFile) -> None:
        file.cached, file.synced, file.is_needed = [], [], False

    def on_crash(self, node: str) -> None:
        for file in self._files.values():
            if node in file.cached:
                file.cached.remove(node)

    def on_disk_gone(self, node: str) -> None:
        for file in self._files.values():
            if node in file.synced:
                file.synced.remove(node)
                if file.is_needed and not file.synced:
                    raise Violation(f"{node} took the last copy of a value of job {file.job} away")
