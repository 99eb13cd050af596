"""A node's term: the time for which a batch system lets it run."""

import math
from typing import NamedTuple

from matrix.model.job import Estimate, JobSpec

FRESH = 0.9
"""So much of a term is still left when a new allocation starts its first tasks."""


class Term(NamedTuple):
    end: float = math.inf
    whole_s: float = math.inf

    def dooms(self, now: float, spec: JobSpec, estimate: Estimate | None = None) -> bool:
        """Whether a task should be left for the next term.

        One that is predicted to outlast any term is tried anyway: the prediction may be wrong.
        """
        if spec.restartable:
            return False
        seconds = longest_s(spec, estimate)
        if seconds > FRESH * self.whole_s:
            return spec.timeout_s is not None and now + seconds > self.end
        return now + seconds > self.end


def longest_s(spec: JobSpec, estimate: Estimate | None) -> float:
    """How long an attempt should take at most; infinity if nothing says."""
    return min(spec.timeout_s or math.inf, (estimate and estimate.upper_s) or math.inf)
