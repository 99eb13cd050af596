import threading
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait

import pytest

from matrix.futures.condition import LazyCondition


@pytest.fixture
def future():
    future = Future()
    future._condition = LazyCondition()
    return future


def test_a_notification_wakes_every_thread_that_waits():
    condition, arrived = LazyCondition(), threading.Semaphore(0)

    def sleeper():
        with condition, condition:  # Waiting lets go of the lock however often it is held.
            arrived.release()
            return condition.wait(30)

    with ThreadPoolExecutor(3) as threads:
        sleepers = [threads.submit(sleeper) for _ in range(3)]
        assert all(arrived.acquire(timeout=30) for _ in sleepers)
        with condition:
            condition.notify_all()
        assert [one.result() for one in sleepers] == [True] * 3


def test_a_notification_is_not_kept_for_a_later_wait():
    with (condition := LazyCondition()):
        condition.notify_all()
        assert not condition.wait(0)


def test_a_future_that_timed_out_still_gets_its_result(future):
    with pytest.raises(TimeoutError):
        future.result(0)
    future.set_result(7)
    assert future.result(0) == 7


def test_the_standard_helpers_see_a_future_end(future):
    assert wait([future], 0).not_done == {future}
    threading.Thread(target=future.set_result, args=[7]).start()
    assert list(as_completed([future], 30)) == [future]
