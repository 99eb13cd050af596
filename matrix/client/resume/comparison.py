"""How the tasks of earlier jobs are compared with a new job's, which depends on what that is."""

import os

from matrix.client.submit.identity import Identifier, TaskKey
from matrix.model.job import JobSpec
from matrix.model.pattern import INDEX, Pattern
from matrix.model.records import Job, Lineage


class Comparison:
    def __init__(self, spec: JobSpec, lineage: Lineage, resource_columns: frozenset[int]) -> None:
        self._directory, self._lineage = spec.directory, lineage
        used = _columns_used(spec)
        self.is_sheet = bool(spec.columns and used) and lineage.workflow is None
        # A value that a task never sees still tells it from the others, unless it is in a sheet.
        self._ignored = None if self.is_sheet or lineage.workflow else resource_columns - used

    def key(
        self, identifier: Identifier, index: int, values: list[bytes], name: str | None
    ) -> TaskKey:
        """Of a task of any job."""
        return identifier.key(index, values, self._ignored, name)

    def label(self, spec: JobSpec, index: int, values: list[bytes], name: str | None) -> bytes:
        if self._lineage.workflow is not None:
            return (name or "").encode()
        if not self.is_sheet:
            return b""
        files = [to for to in (spec.stdout, spec.stderr, *spec.outputs) if isinstance(to, Pattern)]
        return b"\0".join(pattern.fill(index, values) for pattern in files)

    def directory_of(self, job: Job) -> bytes:
        """Where an earlier job was submitted; or where that is now, if the project has moved."""
        then, now, ours = job.lineage.root, self._lineage.root, self._directory
        if then is None or now is None:
            return job.spec.directory
        is_moved = os.path.relpath(job.spec.directory, then) == os.path.relpath(ours, now)
        return ours if is_moved else job.spec.directory

    def is_version(self, job: Job) -> bool:
        """Whether it ran the same workflow file."""
        ours = self._lineage.workflow
        is_here = self.directory_of(job) == self._directory
        return ours is not None and job.lineage.workflow == ours and is_here


def _columns_used(spec: JobSpec) -> set[int]:
    command = spec.command
    used = [command.script, *command.words, spec.cwd, *spec.env.values(), spec.stdout, spec.stderr]
    patterns = (one for one in (*used, *spec.inputs, *spec.outputs) if isinstance(one, Pattern))
    return {one.column for pattern in patterns for one in pattern.placeholders()} - {INDEX}
