"""A job's figures for each kind of its tasks, as for each function, or each rule of a workflow."""

import statistics
from array import array
from collections import defaultdict
from typing import NamedTuple


class KindFigures(NamedTuple):
    kind: str | None
    """None for the commands that were given none."""
    tasks: int
    failed: int
    median_seconds: float
    maximum_seconds: float
    core_seconds: float
    max_rss_bytes: int | None


class _KindTally:
    def __init__(self) -> None:
        self.seconds = array("d")
        self.core_s = 0.0
        self.failed = self.rss_bytes = 0


class ByKind:
    def __init__(self) -> None:
        self._tallies = defaultdict[str | None, _KindTally](_KindTally)

    def add(
        self, kind: str | None, seconds: float, cores: int, rss_bytes: int, *, has_failed: bool
    ) -> None:
        tally = self._tallies[kind]
        tally.seconds.append(seconds)
        tally.core_s += cores * seconds
        tally.failed += has_failed
        tally.rss_bytes = max(tally.rss_bytes, rss_bytes)

    def figures(self) -> list[KindFigures]:
        """The costliest first. Empty if no task has a kind."""
        if not any(self._tallies):
            return []
        found = (_figures(kind, tally) for kind, tally in self._tallies.items())
        return sorted(found, key=lambda one: -one.core_seconds)


def _figures(kind: str | None, tally: _KindTally) -> KindFigures:
    times = statistics.median(tally.seconds), max(tally.seconds), tally.core_s
    return KindFigures(kind, len(tally.seconds), tally.failed, *times, tally.rss_bytes or None)
