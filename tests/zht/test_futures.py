import asyncio
import threading
import time
import weakref
from concurrent.futures import (
    CancelledError,
    Future,
    InvalidStateError,
    ThreadPoolExecutor,
    as_completed,
    wait,
)

import pytest

from zht.client.futures import AnswerFuture, LazyFuture


@pytest.fixture(params=[LazyFuture, AnswerFuture])
def future(request):
    return request.param()


def until_blocked(future, threads):
    while len(getattr(future._condition, "_waiters", ())) < threads:
        time.sleep(0.001)


def test_a_result_wakes_every_thread_that_blocks_on_it(future):
    with ThreadPoolExecutor(3) as threads:
        readers = [threads.submit(f, 60) for f in (future.result, future.result, future.exception)]
        until_blocked(future, 3)
        future.set_result(7)
        assert [reader.result(30) for reader in readers] == [7, 7, None]


def test_a_cancel_wakes_a_thread_that_blocks():
    future = LazyFuture()
    with ThreadPoolExecutor(1) as threads:
        reader = threads.submit(future.result, 60)
        until_blocked(future, 1)
        assert future.cancel()
        assert isinstance(reader.exception(30), CancelledError)


def test_a_future_that_timed_out_still_gets_its_result(future):
    for read in (future.result, future.exception):
        with pytest.raises(TimeoutError):
            read(0)
    future.set_result(7)
    assert future.result(0) == 7


def test_a_second_result_is_refused(future):
    future.set_result(7)
    with pytest.raises(InvalidStateError):
        future.set_result(8)
    assert future.result() == 7


def test_the_standard_helpers_and_a_callback_see_it_end(future):
    called, standard = Future(), Future()
    future.add_done_callback(called.set_result)
    assert wait([future, standard], 0).not_done == {future, standard}
    threading.Thread(target=future.set_result, args=[7]).start()
    assert next(as_completed([future, standard], 30)) is called.result(30) is future


def test_an_event_loop_can_await_it(future):
    async def main():
        wrapped = asyncio.wrap_future(future)
        threading.Thread(target=future.set_result, args=[7]).start()
        return await wrapped, await asyncio.wrap_future(future)

    assert asyncio.run(main()) == (7, 7)


def test_a_failed_future_that_was_read_is_freed_without_the_garbage_collector():
    (future := LazyFuture()).set_exception(OSError())
    with pytest.raises(OSError):
        future.result()
    reference, future = weakref.ref(future), None
    assert reference() is None


@pytest.mark.parametrize("is_watched", [False, True])
def test_an_answer_behaves_as_a_running_future_whether_or_not_anybody_looked(is_watched):
    good, bad, called = AnswerFuture(), AnswerFuture(), []
    if is_watched:
        assert not (good.cancel() or good.done() or wait([good, bad], 0).done)
        with pytest.raises(TimeoutError):
            good.result(0)
    good.resolve(b"value")
    bad.resolve(error := OSError())
    good.add_done_callback(called.append)
    assert (good.result(), good.exception(), called) == (b"value", None, [good])
    assert wait([good, bad]).done == {good, bad} and bad.exception() is error
    with pytest.raises(OSError):
        bad.result()


def test_no_answer_is_missed_by_threads_that_begin_to_wait_as_it_comes():
    futures = [AnswerFuture() for _ in range(20_000)]
    together = threading.Barrier(3)

    def read(take):
        together.wait()
        return [take(future) for future in futures]

    with ThreadPoolExecutor(2) as threads:
        results = threads.submit(read, lambda future: future.result(60))
        waits = threads.submit(read, lambda future: len(wait([future], 60).done))
        together.wait()
        for number, future in enumerate(futures):
            future.resolve(number)
    assert results.result() == list(range(20_000))
    assert set(waits.result()) == {1}
