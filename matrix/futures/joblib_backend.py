"""A joblib backend on an executor."""

import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future
from typing import Any

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from matrix.futures.submit import uploads
from matrix.futures.submit.abandoned import stop_now
from matrix.futures.sweeper import Handle
from matrix.futures.wire import joblib_batch


class _Arrays:
    """The arrays of one `Parallel` call, which are taken not to change during it, as loky does.

    Comparing each with its file for every batch may take longer than the batch.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Handle, object]] = {}

    def handle_of(self, owner: Any, fingerprint: Hashable, store: Callable[[], Handle]) -> Handle:
        if not hasattr(owner, "__array_interface__"):
            return store()
        # An array may be pickled by way of a new view each time, so its memory identifies it.
        key = owner.__array_interface__["data"][0], fingerprint
        if (known := self._known.get(key)) is None:
            base = owner.base if hasattr(owner.base, "__array_interface__") else owner
            known = store(), weakref.ref(base, lambda _: self._known.pop(key, None))
            self._known[key] = known
        return known[0]

    def clear(self) -> None:
        self._known.clear()


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(
        self, executor: Executor, slots: int, kill: Callable[[list[Future[Any]]], None]
    ) -> None:
        super().__init__(nesting_level=0)
        self._kill = kill
        self._executor = executor
        self._slots = slots
        self._unfinished: set[Future[Any]] = set()
        self._arrays = _Arrays()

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
        before = uploads.memo.set(self._arrays)
        try:
            future = self._executor.submit(joblib_batch, func)
        finally:
            uploads.memo.reset(before)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> object:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """Running batches are killed, as joblib's own backend kills its workers."""
        stop_now(self._kill, self._unfinished, "a joblib call that has ended early")

    def start_call(self) -> None:
        self._arrays.clear()

    def stop_call(self) -> None:
        self._arrays.clear()

    def terminate(self) -> None:
        self.reset_batch_stats()
