"""The loan of a slot's cores, between a real worker and its launcher."""

import os

import pytest

from matrix.model.launcher_messages import Feed, Kill, Slot
from tests.launcher.harness import eventually

SETUP = "from matrix.futures.waiting import waiting, watch"
WAITS = "with waiting(): wait_for('go')\n"


@pytest.fixture
def group(calls):
    return calls.define(SETUP, takes_spec=True)


def lent(daemon, count=1):
    daemon.until(lambda: len(daemon.lent) >= count)
    return daemon.lent[-1][0]


def resume(daemon, group, cpu_ids=()):
    daemon.until(lambda: daemon.reclaimed)
    daemon.send(Feed(group, [], [], (Slot(daemon.reclaimed.pop(), 1, cpu_ids),)))


def test_a_call_goes_on_only_when_resumed_and_on_its_new_cpus(calls, daemon, group):
    source = WAITS + "result = os.path.exists('resumed'), os.sched_getaffinity(0)"
    waiter, behind = calls.feed(group, source, "")
    assert (lent(daemon), waiter) == daemon.lent[0]
    assert daemon.returned == [behind]
    calls.touch("go")
    daemon.until(lambda: daemon.reclaimed)
    calls.touch("resumed")
    resume(daemon, group, (cpu := max(os.sched_getaffinity(0)),))
    assert daemon.end(waiter).outcome.value == str((True, {cpu})).encode()


def test_the_rest_of_a_batch_is_returned_when_a_call_waits(calls, daemon, group):
    _, waiter, *rest = calls.batch(group, "", WAITS, "", "")
    daemon.until(lambda: set(rest) <= set(daemon.returned))
    daemon.until(lambda: daemon.lent or waiter in daemon.returned)
    assert [attempt for _, attempt in daemon.lent] == [waiter] * (waiter not in daemon.returned)


def test_a_call_that_times_out_may_end_without_its_cores(calls, daemon, group):
    pid = calls.worker(group).pid
    assert calls.call(group, "with waiting(5): raise TimeoutError").reason == "exit"
    slot = lent(daemon)
    daemon.until(lambda: slot in daemon.freed)
    daemon.send(Feed(group, [], [], (Slot(slot, 1),)))
    assert calls.worker(group).pid == pid


def test_taking_the_cores_back_does_not_outlast_the_timeout(calls, daemon, group):
    assert calls.call(group, "with waiting(0.01): pass").reason is None
    assert daemon.reclaimed == [lent(daemon)]


def test_a_call_is_killed_while_it_waits(calls, daemon, group):
    [waiter] = calls.feed(group, WAITS)
    slot = lent(daemon)
    daemon.send(Kill([waiter]))
    assert daemon.end(waiter).interrupted
    daemon.until(lambda: slot in daemon.freed)


@pytest.mark.slow
def test_the_timeout_of_a_call_runs_on_while_it_waits(calls, daemon):
    outcome = calls.call(calls.define(SETUP, takes_spec=True, timeout_s=0.1), WAITS)
    assert outcome.reason == "timeout"


@pytest.mark.slow
def test_a_call_that_polls_lends_and_is_paused_once_it_computes(calls, daemon, group):
    source = """
import threading
def spy(main=threading.get_ident()):
    wait_for('go')
    while not any(f.f_code.co_name == '_pause' for f, _ in walk_stack(sys._current_frames()[main])):
        time.sleep(0.01)
    note('paused')
from traceback import walk_stack
threading.Thread(target=spy).start()
end = watch(lambda: True)
wait_for('go')
while not os.path.exists('paused'): pass
end()
"""
    [poller] = calls.feed(group, source)
    lent(daemon)
    calls.touch("go")
    daemon.until(lambda: daemon.reclaimed)
    eventually(lambda: calls.notes("paused"))
    resume(daemon, group)
    assert daemon.end(poller).outcome.reason is None


@pytest.mark.slow
def test_a_thread_that_waits_lends_only_when_the_others_rest(calls, daemon, group):
    source = """
import threading
def wait():
    with waiting(): wait_for('go')
thread = threading.Thread(target=wait)
thread.start()
while time.thread_time() < began + 0.2: pass
note('rests')
thread.join()
"""
    [waiter] = calls.feed(group, "began = time.thread_time()" + source)
    lent(daemon)
    assert calls.notes("rests")
    calls.touch("go")
    resume(daemon, group)
    assert daemon.end(waiter).outcome.reason is None


def test_a_worker_that_was_given_no_spec_lends_nothing(calls, daemon):
    assert calls.call(calls.define(SETUP), "with waiting(): pass").reason is None
    assert not daemon.lent
