"""Where `--fill` can be used: it needs an end to plan for."""

import math

from matrix.client.access import refuse_other_release
from matrix.client.session import Session
from matrix.client.submit.fit import Supply
from matrix.model.errors import InputError


def refuse_unfillable(session: Session, window_s: float) -> None:
    refuse_other_release(session, "it has no --fill")
    if session.eligibility.is_queued:
        if window_s < math.inf:
            raise InputError(
                "a window opens at submission, and a queued job may wait for longer than that.\n"
                "Give --fill alone, and it fills each allocation that runs the job."
            )
    elif window_s == math.inf and not any(one.pilot.walltime for one in Supply(session).pilots):
        raise InputError("these nodes have no time limit to fill. Give a window, as in --fill 2h.")
