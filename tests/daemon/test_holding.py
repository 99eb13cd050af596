import asyncio

import pytest

from matrix.daemon.holding import Holding
from matrix.model.launcher_messages import Ended, Report
from matrix.model.outcome import Outcome


def report(reason, code, *, interrupted=False):
    return Report(ended=[Ended(1, Outcome(reason, code, 0, 60), interrupted)])


@pytest.mark.parametrize(
    ("first", "in_allocation", "is_held"),
    [
        (report("signal", 143), False, True),
        (report("exit", 143), False, True),
        (report("signal", 143, interrupted=True), True, False),
        (report("timeout", 143), False, False),
        (report(None, 0), False, False),
        (report(None, 0), True, True),
    ],
)
async def test_an_end_that_a_signal_may_have_caused_waits_and_nothing_passes_it(
    first, in_allocation, is_held
):
    heard = asyncio.Queue()
    holding = Holding(heard.put_nowait, in_allocation=in_allocation)
    reports = [first, Report(freed=[1])]
    for one in reports:
        holding.add(one)
    assert heard.qsize() == (0 if is_held else 2)
    assert [await heard.get(), await heard.get()] == reports
