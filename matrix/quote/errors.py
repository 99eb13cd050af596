"""By how much run times differ from their predictions, and how unsure a few runs leave that.

A prediction is a median, and a sum of medians is too low. So a quote multiplies each prediction by
an *error*: an earlier run's time over what is predicted for that run.
"""

import math
from bisect import bisect
from collections.abc import Iterable, Sequence
from itertools import accumulate
from random import Random
from statistics import fmean
from typing import NamedTuple

TAIL_SHAPES = (0.0, 0.4)
"""The range of the generalised Pareto shape. A few runs cannot tell it, so it is drawn."""
DOUBT = 0.8
"""The standard deviation of the log of the mean that one run leaves. It falls with each run."""
DRIFT = 0.05
"""The same, for what changes from one job to the next however many runs there are."""


class RunError(NamedTuple):
    ratio: float
    weight: float
    """In seconds, so that the errors of short runs are not taken for those of long ones."""


def log_spread(errors: Sequence[RunError]) -> float:
    """The weighted standard deviation of the ratios' logs."""
    logs, weights = [math.log(one.ratio) for one in errors], [one.weight for one in errors]
    mean = fmean(logs, weights)
    return math.sqrt(fmean([(one - mean) ** 2 for one in logs], weights))


class ErrorDistribution:
    def __init__(self, errors: Iterable[RunError], doubt: float | None = None) -> None:
        """Needs one error or more. `doubt` replaces what their number would leave."""
        self._errors = sorted(errors)
        count = len(self._errors)
        self._doubt = math.hypot(DRIFT, DOUBT / count if doubt is None else doubt)
        self._tail = min(count - 1, math.isqrt(count))

    def draw(self, count: int, random: Random) -> list[float]:
        """Errors for `count` tasks, from one distribution that could have given the runs.

        The runs get random weights, as in the Bayesian bootstrap. The highest give way to a
        Pareto tail, since a job has longer tasks than its sample.
        """
        errors, body = self._errors, len(self._errors) - self._tail
        weights = [one.weight * random.expovariate(1) for one in errors]
        sums = list(accumulate(weights))
        level = random.lognormvariate(0, self._doubt)
        threshold, tail = errors[body - 1].ratio, sums[-1] - sums[body - 1]
        excess = sum(
            (one.ratio - threshold) * weight
            for one, weight in zip(errors[body:], weights[body:], strict=True)
        )
        shape = random.uniform(*TAIL_SHAPES) or 1e-9
        scale = excess / tail * (1 - shape) if tail else 0.0
        scale *= self._tail / random.gammavariate(self._tail, 1) if self._tail > 2 else 1

        def at(share: float) -> float:
            if (place := bisect(sums, share * sums[-1])) < body or not tail:
                return level * errors[min(place, body - 1)].ratio
            beyond = max((1 - share) * sums[-1] / tail, 1e-9)
            return level * (threshold + scale * (math.pow(beyond, -shape) - 1) / shape)

        uniform = random.random
        return [at(uniform()) for _ in range(count)]
