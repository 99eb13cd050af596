"""The cluster's one time, which each process tells by its own host's boot clock.

Wall clocks step, and differ between hosts. A boot clock never steps, so its distance from the
cluster's time need be found only once.
"""

import time
from collections.abc import Callable
from typing import NamedTuple, Self

from zht.net.shell import now

NOTEWORTHY_S = 3.0
"""A clock that is corrected by more is named to the user."""
_READINGS = 5


class ClusterClock(NamedTuple):
    boot_time: float
    """As in `NodeSettings`, for this host."""

    @classmethod
    def of_wall_clock(cls) -> Self:
        """The clock that agrees with this host's wall clock at this moment."""
        # A pause between the two calls can only make their difference smaller.
        return cls(max(time.time() - now() for _ in range(_READINGS)))

    @classmethod
    def showing(cls, unix_time: float) -> Self:
        return cls(unix_time - now())

    @property
    def now(self) -> float:
        return self.boot_time + now()


def measure_lead(read: Callable[[], float], expected_s: float) -> float:
    """How far the clock that `read` asks for is ahead of this host's boot clock.

    An answer was true at some moment between question and answer, which bounds the lead on both
    sides. This returns the value within all the bounds that is nearest to `expected_s`. So a right
    expectation stays exact however slow the answers are, and a wrong one is corrected to within the
    quickest round trip.
    """
    lead_s = expected_s
    for _ in range(_READINGS):
        asked, shown, answered = now(), read(), now()
        lead_s = min(max(lead_s, shown - answered), shown - asked)
    return lead_s
