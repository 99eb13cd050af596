import pytest

from matrix.model.launcher_messages import Ended, Report
from matrix.model.outcome import Outcome
from matrix.node.local.exits import SIGNALLED_S, DelayedReports
from zht.clock import Clock


def report(reason, code, *, interrupted=False):
    return Report(ended=[Ended(1, Outcome(reason, code, 0, 60), interrupted)])


@pytest.mark.parametrize(
    ("first", "in_allocation", "is_delayed"),
    [
        (report("signal", 143), False, True),
        (report("exit", 143), False, True),
        (report("signal", 143, interrupted=True), True, False),
        (report("timeout", 143), False, False),
        (report(None, 0), False, False),
        (report(None, 0), True, True),
    ],
)
def test_an_end_that_a_signal_may_have_caused_waits_and_nothing_passes_it(
    first, in_allocation, is_delayed
):
    clock, heard = Clock(0), []
    delayed = DelayedReports(clock, heard.append, in_allocation=in_allocation)
    reports = [first, Report(freed=[1])]
    for one in reports:
        delayed.add(0, one)
    delayed.release_due()
    assert heard == ([] if is_delayed else reports)
    assert (clock.next_due() <= SIGNALLED_S) == is_delayed
    clock.advance(SIGNALLED_S)
    delayed.release_due()
    assert heard == reports


def test_another_launcher_s_reports_do_not_wait_and_a_dead_one_s_leave_at_once():
    heard = []
    delayed = DelayedReports(Clock(0), heard.append, in_allocation=False)
    delayed.add(0, signalled := report("signal", 143))
    delayed.add(1, other := Report(freed=[1]))
    assert heard == [other]
    delayed.release_all(0)
    assert heard == [other, signalled]
