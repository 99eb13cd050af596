"""The executor that `cluster="matrix"` chooses."""

import os
import shlex
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from submitit import Executor, Job
from submitit.core.utils import FailedSubmissionError, JobPaths
from submitit.helpers import DelayedSubmission

import matrix
from matrix.integrations.submitit import cancelling
from matrix.integrations.submitit.files import Receipt, array_id, claim_ids
from matrix.integrations.submitit.job import MatrixJob
from matrix.integrations.submitit.parameters import OwnNames, Parameters
from matrix.integrations.submitit.script import script_text
from matrix.integrations.submitit.watcher import watcher_of

_ADVICE = {
    "add queue=True": "call update_parameters(matrix_queue=True)",
    "--timeout": "timeout_min",
    "add --restartable": "make it a submitit.helpers.Checkpointable",
    "--ranks ": "nodes=",
    "use --local-nodes": "type matrix up --local-nodes",
}
"""What MATRIX's errors say to type, and what a user of submitit types for that."""


class MatrixExecutor(Executor):
    """Runs submitit's jobs on the cluster in `dir`, by default `$MATRIX_DIR` or `./.matrix`.

    `max_num_timeout` and `python`, a command of bash, are as for submitit's SlurmExecutor.
    """

    job_class = MatrixJob

    def __init__(
        self,
        folder: str | Path,
        dir: str | os.PathLike[str] | None = None,
        max_num_timeout: int = 3,
        python: str | None = None,
    ) -> None:
        super().__init__(folder)
        if not isinstance(max_num_timeout, int) or max_num_timeout < 0:
            raise ValueError(
                f"max_num_timeout must be a whole number from 0, not {max_num_timeout!r}"
            )
        if "%t" in str(self.folder):
            raise ValueError("a job's tasks share its files, so the folder cannot contain %t")
        self._dir = str(matrix.Client(dir).dir)
        self.max_num_timeout = max_num_timeout
        self.python = shlex.quote(sys.executable) if python is None else python

    @classmethod
    def affinity(cls) -> int:
        """AutoExecutor takes it only if it is asked to."""
        return 0

    @classmethod
    def _valid_parameters(cls) -> set[str]:
        return OwnNames()

    def _internal_update_parameters(self, **kwargs: Any) -> None:
        Parameters.checked(kwargs)
        super()._internal_update_parameters(**kwargs)

    def _internal_process_submissions(
        self, delayed_submissions: list[DelayedSubmission]
    ) -> list[Job[Any]]:
        parameters = Parameters.checked(self.parameters)
        ids = claim_ids(self.folder, len(delayed_submissions))
        of_jobs = [JobPaths(self.folder, one) for one in ids]
        with ExitStack() as unless_submitted:
            unless_submitted.callback(self._remove, of_jobs)
            self._write(of_jobs, delayed_submissions, parameters)
            job = self._submit(of_jobs, delayed_submissions, parameters)
            unless_submitted.pop_all()
        watcher_of(self._dir).add(array_id(ids[0]), job)
        if not parameters.detach:
            cancelling.on_interrupt(self._dir, array_id(ids[0]))
        Receipt(self._dir, job, len(ids), parameters.ranks).save(of_jobs)
        return [MatrixJob(self.folder, one) for one in ids]

    def _write(
        self, of_jobs: list[JobPaths], calls: list[DelayedSubmission], parameters: Parameters
    ) -> None:
        script = script_text(self.folder, parameters, self.python, is_array=len(calls) > 1)
        of_jobs[0].submission_file.write_bytes(os.fsencode(script))
        for paths, call in zip(of_jobs, calls, strict=True):
            paths.folder.mkdir(parents=True, exist_ok=True)
            call.set_timeout(parameters.timeout_min, self.max_num_timeout)  # type: ignore[arg-type]
            call.dump(paths.submitted_pickle)

    def _submit(
        self, of_jobs: list[JobPaths], calls: list[DelayedSubmission], parameters: Parameters
    ) -> int:
        script = of_jobs[0].submission_file
        commands = [["bash", str(script), str(paths.job_id)] for paths in of_jobs]
        options = parameters.options(calls, self.max_num_timeout)
        options.setdefault("name", f"submitit-{array_id(str(of_jobs[0].job_id))}")
        try:
            return watcher_of(self._dir).client.submit(commands, **options).id
        except (ValueError, ConnectionError) as error:
            message = str(error)
            for ours, theirs in _ADVICE.items():
                message = message.replace(ours, theirs)
            if "matrix_queue" in message:
                message += (
                    " To have MATRIX ask for allocations, type `matrix alloc add slurm --time 1h "
                    "--max-nodes 8`. For another directory, give AutoExecutor matrix_dir=DIR."
                )
            raise FailedSubmissionError(message) from None

    def _remove(self, of_jobs: list[JobPaths]) -> None:
        of_jobs[0].submission_file.unlink(missing_ok=True)
        for paths in of_jobs:
            paths.submitted_pickle.unlink(missing_ok=True)
            if paths.folder != self.folder:
                with suppress(OSError):
                    paths.folder.rmdir()
