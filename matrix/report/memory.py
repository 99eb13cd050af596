"""The memory that a job's tasks used, against what they asked for. Both are for each rank."""

import math
import statistics
from array import array
from collections.abc import Callable
from typing import NamedTuple

from matrix.formats.wording import plural, size

MARGIN = 1.25
"""A peak comes from samples, and the next input may be larger."""
TIGHT, LOOSE = 0.9, 0.5
"""Shares of --mem beyond which it is worth changing."""
WORTH_BYTES = 1 << 30
"""Less than this is worth neither asking for nor giving back."""


class Range(NamedTuple):
    minimum: float
    median: float
    maximum: float


class TaskFigures:
    """One figure for each of some tasks."""

    def __init__(self) -> None:
        self._values = array("d")
        self.maximum = 0.0
        self.largest = 0
        """The task that has the maximum."""

    def __len__(self) -> int:
        return len(self._values)

    def add(self, task: int, value: float) -> None:
        if value > self.maximum or not self._values:
            self.maximum, self.largest = value, task
        self._values.append(value)

    def range(self) -> Range | None:
        values = self._values
        return Range(min(values), statistics.median(values), self.maximum) if values else None


class MemoryUse:
    """Tasks are numbered as in `TimedAttempt`."""

    def __init__(self) -> None:
        self.used, self.asked, self.shares = TaskFigures(), TaskFigures(), TaskFigures()
        self._killed_at = TaskFigures()
        self._has_auto = False
        self._too_large = 0

    def add(
        self,
        task: int,
        used: int | None,
        asked: int | None,
        *,
        was_killed: bool,
        is_auto: bool = False,
    ) -> None:
        self._has_auto |= is_auto
        self._too_large += is_auto and was_killed
        if used:
            self.used.add(task, used)
        if asked:
            self.asked.add(task, asked)
        if used and asked:
            self.shares.add(task, used / asked)
        if was_killed and asked:
            self._killed_at.add(task, max(asked, used or 0))

    def advice(self, index_of: Callable[[int], int], *, has_succeeded: bool) -> str | None:
        """Only a job whose tasks have all succeeded has shown how little would do."""
        used, asked, share = self.used, self.asked.range(), self.shares.maximum
        is_uniform = asked is None or asked.minimum == asked.maximum
        enough = f"try `--mem {_rounded_up(MARGIN * used.maximum)}`"
        if self._too_large:
            return (
                f"{plural(self._too_large, 'task')} of `--mem auto` needed more memory than a "
                "whole node had: try nodes with more."
            )
        if killed := self._killed_at:
            twice = f"`--mem {_rounded_up(2 * killed.maximum)}`" if is_uniform else "twice as much"
            return (
                f"{plural(len(killed), 'task')} ran out of memory, and may need far more than was "
                f"measured: try {twice}."
            )
        if share > TIGHT:
            remedy = enough if is_uniform else "give it a quarter more than it used"
            return (
                f"Task {index_of(self.shares.largest)} used {share:.0%} of its `--mem`: {remedy}."
            )
        if asked is None and not self._has_auto and used.maximum >= WORTH_BYTES:
            return (
                f"Tasks used up to {size(used.maximum)}, and nothing kept their nodes from running "
                f"out of memory: {enough}."
            )
        if asked and has_succeeded and 0 < share < LOOSE and asked.maximum >= WORTH_BYTES:
            return (
                f"No task used over {math.ceil(100 * share)}% of its `--mem`. With less, more "
                "tasks may fit on a node" + (f": {enough}." if is_uniform else ".")
            )
        return None


def _rounded_up(count: float) -> str:
    """To a round size, which `size` spells exactly."""
    step = 32 << 20 if count < 1 << 30 else 1 << 29 if count < 8 << 30 else 1 << 30
    return size(step * math.ceil(count / step)).replace(".0", "")
