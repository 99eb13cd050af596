"""One set of an executor's options, and the specs that its job has stored for them."""

import os
from typing import NamedTuple

from matrix.futures.errors import as_standard_errors
from matrix.futures.job import OpenJob
from matrix.futures.options import Options, function_spec, specify
from matrix.futures.submit.specs import shell_spec
from matrix.model.job import Limits


class CommandSpec(NamedTuple):
    spec_id: int
    values: list[bytes]
    """Those after its script."""
    limits: Limits | None


class TaskOptions:
    def __init__(self, job: OpenJob, options: Options) -> None:
        self._job = job
        self.given = options
        self._base = job.script.spec()
        """The script's spec when `spec` was made from it."""
        self.spec = specify(self._base, options) if options else self._base
        self._function_id: int | None = None
        self._commands: dict[bool, CommandSpec] = {}
        """By whether the command starts MPI itself."""

    def adding(self, options: Options) -> "TaskOptions":
        """Raises ValueError if no node could run such a task."""
        with as_standard_errors():
            other = TaskOptions(self._job, self.given | options)
            self._job.specs.refuse_misfit(other.spec.demand)
        return other

    def with_one_hash_seed(self) -> "TaskOptions":
        """Dask's bags group by `hash`, which must therefore be the same in every worker."""
        env = dict(self.given.get("env") or {})
        inherited = os.fsdecode(self.spec.environment.get(b"PYTHONHASHSEED", b""))
        if str(env.get("PYTHONHASHSEED", inherited)).isdigit():
            return self
        return self.adding({"env": env | {"PYTHONHASHSEED": "1"}})

    def for_function(self) -> int:
        """The id of the spec."""
        job = self._job
        if job.script.spec() is not self._base:
            self._follow_script()
        if self._function_id is None:
            job.callbacks.refuse_if_ended()
            job.script.freeze()
            if job.script.spec() is not self._base:
                self._follow_script()
            spec = function_spec(self.spec, self.given)
            with as_standard_errors():
                spec_id = job.specs.id_of(spec)
            job.estimates.add_spec(spec_id, spec)
            self._function_id = spec_id
        return self._function_id

    def for_command(self, *, starts_mpi: bool) -> CommandSpec:
        job = self._job
        if job.script.spec() is not self._base:
            self._follow_script()
        if starts_mpi not in self._commands:
            job.callbacks.refuse_if_ended()
            own = specify(self._base, self.given, starts_mpi=True) if starts_mpi else self.spec
            shared, values = shell_spec(own, self._base)
            with as_standard_errors():
                spec_id, spec, limits = job.specs.for_command(shared)
            job.estimates.add_spec(spec_id, spec)
            self._commands[starts_mpi] = CommandSpec(spec_id, values, limits)
        return self._commands[starts_mpi]

    def _follow_script(self) -> None:
        base = self._job.script.spec()
        self.spec, self._function_id, self._commands = specify(base, self.given), None, {}
        self._base = base
