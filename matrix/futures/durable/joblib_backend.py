"""A joblib backend that makes a call of each item, so that a rerun finds it in any batch."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from matrix.futures.job import OpenJob
from matrix.futures.joblib_backend import Backend


class ItemBackend(Backend):
    def __init__(self, executor: Executor, slots: int, job: OpenJob) -> None:
        super().__init__(executor, slots, job.kill)
        self._job = job

    def submit(
        self, func: Any, callback: Callable[[Future[Any]], object] | None = None
    ) -> Future[Any]:
        """The batch's result is its items' futures, once all of them are done."""
        submit = self._executor.submit
        futures = [submit(function, *args, **kwargs) for function, args, kwargs in func.items]
        self._unfinished.update(futures)
        batch: Future[list[Future[Any]]] = Future()
        awaited = set(futures)

        def on_done(future: Future[Any]) -> None:
            awaited.remove(future)
            self._unfinished.discard(future)
            if not awaited:
                batch.set_result(futures)

        if callback is not None:
            batch.add_done_callback(callback)
        for future in futures:
            # On one thread, and never within this call: joblib's callback submits the next batch.
            future.add_done_callback(lambda done: self._job.callbacks.post(lambda: on_done(done)))
        return batch

    def retrieve_result_callback(self, out: Future[Any]) -> object:
        return [future.result() for future in out.result()]

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if not self._job.is_durable:
            super().abort_everything(ensure_ready)
