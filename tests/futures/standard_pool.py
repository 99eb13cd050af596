"""An executor with the constructor of the standard pool, and the insides that CPython looks at."""

import contextlib
from concurrent import futures
from types import SimpleNamespace

import psutil

import matrix
from tests.conftest import until


class WorkerProcess:
    def __init__(self, process):
        self._process = process

    def join(self):
        until(lambda: not self._process.is_running(), "a worker to end")


class WorkerProcesses:
    """A live view of one job's workers."""

    def __init__(self, cluster_dir, job):
        self._marks = {"MATRIX_DIR": str(cluster_dir), "MATRIX_JOB": str(job)}

    def values(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_worker = "matrix.futures.worker" in process.cmdline()
                if is_worker and self._marks.items() <= process.environ().items():
                    found.append(WorkerProcess(process))
        return found

    def __len__(self):
        return len(self.values())


class AdaptedPool(matrix.Executor):
    cluster_dir = None

    def __init__(self, max_workers=None, mp_context=None, **others):
        super().__init__(self.cluster_dir, max_workers=max_workers, **others)
        self._processes = WorkerProcesses(self.cluster_dir, self.job)
        self._executor_manager_thread = thread = self._job.callbacks.thread
        self._call_queue = SimpleNamespace(join_thread=thread.join)

    @property
    def _broken(self):
        try:
            self._job.callbacks.refuse_if_ended()
        except futures.BrokenExecutor:
            return True
        return False


def install(cluster_dir):
    """For the scripts that CPython's tests start, which import the pool by its class's name."""
    AdaptedPool.cluster_dir = cluster_dir
    futures.AdaptedPool = AdaptedPool
