"""The states of all the submitit jobs in one cluster directory, in Slurm's words."""

import logging
import os
import threading
import time
from functools import cache

from submitit.core.core import InfoWatcher

import matrix
from matrix.integrations.submitit.files import array_id, task_index

POLL_S = 0.5
ASKING_SHARE = 0.1
"""At most this much of the time goes on asking, however slow the answers are."""
UNFINISHED = ("UNKNOWN", "PENDING", "RUNNING")

_STATES = {
    "waiting": "PENDING",
    "ready": "PENDING",
    "running": "RUNNING",
    "succeeded": "COMPLETED",
    "failed": "FAILED",
    "cancelled": "CANCELLED",
    "skipped": "CANCELLED",
}
_FAILURES = {"timeout": "TIMEOUT", "memory": "OUT_OF_MEMORY", "node-lost": "NODE_FAIL"}


def say(message: str) -> None:
    """Not through submitit's logger, which also prints to the program's standard output."""
    logging.getLogger("matrix.client").warning("matrix: %s", message)


class MatrixInfoWatcher(InfoWatcher):
    def __init__(self, dir: str) -> None:
        super().__init__()
        self.client = matrix.Client(dir)
        self._lock = threading.RLock()
        self._jobs: dict[str, int] = {}
        """MATRIX's id, by submitit's id of the array."""
        self._unfinished: dict[str, matrix.JobStatus | None] = {}
        """The arrays to ask about, each with the counts that its states were read for."""
        self._states: dict[str, dict[int, str]] = {}
        """By array, and then by task index."""
        self._due = 0.0
        self._trouble = ""

    def add(self, array: str, job: int) -> None:
        with self._lock:
            if array not in self._jobs:
                self._jobs[array], self._unfinished[array] = job, None

    def clear(self) -> None:
        with self._lock:
            self._unfinished, self._states = dict.fromkeys(self._jobs), {}

    def expire(self) -> None:
        with self._lock:
            self._due = 0.0

    def get_state(self, job_id: str, mode: str = "standard") -> str:
        array = array_id(job_id)
        with self._lock:
            is_due = array not in self._states or time.monotonic() >= self._due
            if array in self._unfinished and (mode == "force" or (mode == "standard" and is_due)):
                self.update()
            return self._states.get(array, {}).get(task_index(job_id), self._default(array))

    def get_info(self, job_id: str, mode: str = "standard") -> dict[str, str]:
        return {
            "JobID": job_id,
            "State": self.get_state(job_id, mode),
            "MatrixJob": str(self._jobs[array_id(job_id)]),
            "MatrixTask": str(task_index(job_id)),
        }

    def update(self) -> None:
        with self._lock:
            began = time.monotonic()
            self._num_calls += 1
            try:
                self._ask()
            except ConnectionError as error:
                self.warn(str(error))
            for array in self._unfinished:
                self._states.setdefault(array, {})
            self._due = began + max(POLL_S, (time.monotonic() - began) / ASKING_SHARE)

    def warn(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            say(trouble)

    def unfinished_job(self, job_id: str) -> "matrix.Job | None":
        """Asks anew: by now its id may be that of another job, in a directory made afresh."""
        array = array_id(job_id)
        if array not in self._unfinished:
            return None
        try:
            job = self.client.job(self._jobs[array])
            status = job.status()
        except ValueError:
            return None
        return job if status.unfinished and _is_of(array, status) else None

    def _default(self, array: str) -> str:
        return "UNKNOWN" if array in self._unfinished else "FORGOTTEN"

    def _ask(self) -> None:
        statuses = {status.job: status for status in self._statuses()}
        for array, before in list(self._unfinished.items()):
            status = statuses.get(self._jobs[array])
            if status is None or not _is_of(array, status):
                known = self._states.get(array, {}).items()
                self._states[array] = {i: state for i, state in known if state not in UNFINISHED}
                del self._unfinished[array]
            elif status != before:
                self._states[array] = self._task_states(status)
                self._unfinished[array] = status
                if not any(state in UNFINISHED for state in self._states[array].values()):
                    del self._unfinished[array]

    def _statuses(self) -> "list[matrix.JobStatus]":
        if not self.client.dir.is_dir():
            return []
        try:
            return self.client.jobs([self._jobs[array] for array in self._unfinished])
        except ValueError:  # One of them has been forgotten.
            return self.client.jobs()

    def _task_states(self, status: "matrix.JobStatus") -> dict[int, str]:
        """Lists a job's tasks only if its counts do not tell."""
        for ours, theirs in _STATES.items():
            if getattr(status, ours) == status.total and not status.failed:
                return dict.fromkeys(range(1, status.total + 1), theirs)
        try:
            tasks = self.client.job(status.job).tasks()
        except ValueError:  # It has been forgotten meanwhile.
            return {}
        return {
            task.index: _FAILURES.get(str(task.reason), "FAILED")
            if task.state == "failed"
            else _STATES[task.state]
            for task in tasks
        }


def _is_of(array: str, status: "matrix.JobStatus") -> bool:
    return f"/{array}_submission.sh" in (status.command or "")


def watcher_of(dir: str) -> MatrixInfoWatcher:
    # A forked child has its own, as another thread may have held the lock of its parent's.
    return _watcher(dir, os.getpid())


@cache
def _watcher(dir: str, pid: int) -> MatrixInfoWatcher:
    return MatrixInfoWatcher(dir)
