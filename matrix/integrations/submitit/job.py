"""A submitit job: one task of a MATRIX job. What submitit calls its tasks are that task's ranks."""

import atexit
import shlex
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Self, TypeVar

from submitit import Job
from submitit.core.utils import JobPaths, UncompletedJobError

from matrix.integrations.submitit import cancelling, files
from matrix.integrations.submitit.watcher import UNFINISHED, MatrixInfoWatcher, watcher_of

R_co = TypeVar("R_co", covariant=True)

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.01, 0.25
FIRST_CHECK_S, CHECK_S, LOOK_S = 3.0, 60.0, 1.0
"""When a wait looks whether anything is going to run its job, and for how long."""
_FILE_DELAY_S = {"COMPLETED": 15, "FAILED": 1}
"""How long a network file system may hide the result of a job that has ended so."""


class MatrixJob(Job[R_co]):
    """Any process can make one from the executor's folder and a `job_id`."""

    _cancel_at_deletion = False

    def __init__(self, folder: Path | str, job_id: str, tasks: Sequence[int] | None = None) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._receipt = files.Receipt.load(JobPaths(folder, str(job_id)))
        super().__init__(folder, str(job_id), tasks or range(self._receipt.ranks))

    @property
    def watcher(self) -> MatrixInfoWatcher:  # type: ignore[override]
        watcher = watcher_of(self._receipt.dir)
        watcher.add(files.array_id(self.job_id), self._receipt.job)
        return watcher

    def _register_in_watcher(self) -> None:
        self.watcher.add(files.array_id(self.job_id), self._receipt.job)

    @property
    def state(self) -> str:
        return self._state("standard")

    def get_info(self, mode: str = "force") -> dict[str, str]:
        return self.watcher.get_info(self.job_id, "cache") | {"State": self._state(mode)}

    def done(self, force_check: bool = False) -> bool:
        return self._state("force" if force_check else "standard") not in UNFINISHED

    def _state(self, mode: str) -> str:
        """Results are in the folder before MATRIX has recorded them, and after it forgets them."""
        if (known := self.watcher.get_state(self.job_id, "cache")) == "COMPLETED":
            return known
        files.refresh(self.paths.folder)
        if final := self._final_state():
            return known if (known, final) == ("CANCELLED", "FAILED") else final
        state = self.watcher.get_state(self.job_id, mode)
        return state if state in UNFINISHED else self._final_state() or state

    def _final_state(self) -> str | None:
        ranks = (JobPaths(self._folder, self.job_id, rank) for rank in range(self._receipt.ranks))
        outcome = files.final_outcome(ranks)
        return outcome and ("COMPLETED" if outcome == "success" else "FAILED")

    def wait(self) -> None:
        """Ctrl-C cancels the job and the rest of its array, if this process has submitted them."""
        pause_s, check_at = FIRST_PAUSE_S, time.monotonic() + FIRST_CHECK_S
        try:
            while not self.done():
                if time.monotonic() >= check_at and self.state != "RUNNING":
                    self._warn_if_stuck()
                    check_at = time.monotonic() + CHECK_S
                time.sleep(pause_s)
                pause_s = min(1.2 * pause_s, LONGEST_PAUSE_S)
        except KeyboardInterrupt:
            cancelling.interrupt([files.array_id(self.job_id)])
            raise

    def _warn_if_stuck(self) -> None:
        """A policy that has lost all its allocations also takes this as a cue to ask again."""
        try:
            with suppress(TimeoutError):
                if job := self.watcher.unfinished_job(self.job_id):
                    job.wait(timeout=LOOK_S)
        except ConnectionError as error:
            self.watcher.warn(f"still waiting, although {error}")

    def cancel(self, check: bool = True) -> None:
        """Returns when the job's processes are dead. Raises ConnectionError only if `check`."""
        if not self._final_state():
            cancelling.cancel(self._receipt.dir, self.job_id, check=check)

    def cancel_at_deletion(self, value: bool = True) -> Self:
        super().cancel_at_deletion(value)
        _cancelled_at_exit().add(self)
        return self

    def __del__(self) -> None:
        # No client can run once Python is finalizing, so `_cancelled_at_exit` acts before that.
        if self._cancel_at_deletion and not sys.is_finalizing() and not self._final_state():
            # The collector may have interrupted a call of the client, which is not re-entrant.
            cancel = partial(cancelling.cancel, self._receipt.dir, self.job_id, check=False)
            threading.Thread(target=cancel, name="matrix-cancel", daemon=False).start()

    def _get_outcome_and_result(self) -> tuple[str, Any]:
        state = self.state
        self._results_timeout_s = _FILE_DELAY_S.get(state, 0)
        try:
            return super()._get_outcome_and_result()
        except UncompletedJobError as error:
            raise UncompletedJobError(f"{error}\n{self._account(state)}") from None

    def _account(self, state: str) -> str:
        """What MATRIX knows of a job that has left no result."""
        dir, id, index = self._receipt.dir, self._receipt.job, files.task_index(self.job_id)
        if state == "FORGOTTEN":
            return f"The cluster directory {dir} no longer has this job. Submit it again."
        said = ""
        with suppress(ValueError, OSError):
            said = self.watcher.client.job(id).logs(index).stderr or ""
        return f"{said}For more, type `matrix explain --dir {shlex.quote(dir)} {id} {index}`."


@cache
def _cancelled_at_exit() -> "weakref.WeakSet[MatrixJob[Any]]":
    jobs = weakref.WeakSet[MatrixJob[Any]]()

    @atexit.register
    def cancel() -> None:
        for job in list(jobs):
            if job._cancel_at_deletion:
                job._cancel_at_deletion = False
                job.cancel(check=False)

    return jobs
