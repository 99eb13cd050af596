import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from zht.client.futures import AnswerFuture


@pytest.mark.parametrize("is_watched", [False, True])
def test_it_behaves_as_a_running_future_whether_or_not_anybody_looked(is_watched):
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
