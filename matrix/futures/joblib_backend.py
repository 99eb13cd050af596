"""A joblib backend on an executor."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, executor: Executor, slots: int) -> None:
        super().__init__(nesting_level=0)
        self._executor = executor
        self._slots = slots
        self._unfinished: set[Future[Any]] = set()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        # Given 1, joblib would run everything in this process.
        return max(2, self._slots + 1 + (n_jobs or -1))

    def submit(
        self, func: Callable[[], object], callback: Callable[[Future[Any]], object] | None = None
    ) -> Future[Any]:
        future = self._executor.submit(func)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> object:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in list(self._unfinished):
            future.cancel()

    def terminate(self) -> None:
        self.reset_batch_stats()
