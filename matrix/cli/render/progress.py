"""A job's progress on standard error: a bar on a terminal, plain lines in a log."""

import os
import stat
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from matrix.cli.render.terminal import ERASE, STDERR, STDOUT, end_line, say, write
from matrix.formats.wording import duration
from matrix.model.records import Summary

RATE_WINDOW_S = 30.0
FIRST_LINE_S, MAX_LINE_S = 5.0, 300.0
FIRST_BAR_S = 0.3
BAR_CELLS = 24

Forecast = Callable[[int], float | None]
"""Given the number of unfinished tasks, returns the seconds left, or None to go by their rate."""


class Display(Protocol):
    def update(self, summary: Summary) -> None: ...

    def hide(self) -> None:
        """Get out of the way of other output, until the next update."""


def display(
    job: int | str, done_before: int, *, quiet: bool, forecast: Forecast = lambda _: None
) -> Display:
    """`job` is an id, or a label for other work."""
    if quiet:
        return _NoDisplay()
    # What a pipeline prints reaches the terminal at any moment, and would land on the bar.
    is_piped = stat.S_ISFIFO(os.fstat(STDOUT).st_mode)
    has_bar = _can_redraw() and not is_piped
    label = job if isinstance(job, str) else f"job {job}"
    return (_Bar if has_bar else _Lines)(label, _RateMeter(done_before, forecast))


class _RateMeter:
    def __init__(self, done_before: int, forecast: Forecast) -> None:
        self._forecast = forecast
        self.began = time.monotonic()
        self._samples = deque([(self.began, done_before)])

    def describe(self, summary: Summary) -> str:
        now, samples = time.monotonic(), self._samples
        if summary.done > samples[-1][1]:
            samples.append((now, summary.done))
        while len(samples) > 20 and now - samples[1][0] > RATE_WINDOW_S:
            samples.popleft()
        parts = [f"{summary.done:,}/{summary.total:,} done"]
        if summary.failed:
            parts.append(f"{summary.failed:,} failed")
        unfinished = summary.total - summary.done
        left = self._forecast(unfinished) if unfinished and now - self.began > FIRST_BAR_S else None
        if (rate := (summary.done - samples[0][1]) / (now - samples[0][0])) > 0:
            parts.append(_rate(rate))
            left = left or unfinished / rate
        parts.append(f"{duration(left)} left" if left else f"{duration(now - self.began)} so far")
        return ", ".join(parts)


def _rate(per_second: float) -> str:
    unit = "s" if per_second >= 1 else "min" if per_second * 60 >= 1 else "h"
    rate = per_second * {"s": 1, "min": 60, "h": 3600}[unit]
    return f"{rate:,.0f}/{unit}" if rate >= 10 else f"{rate:.1f}/{unit}"


class _NoDisplay:
    def update(self, summary: Summary) -> None:
        pass

    def hide(self) -> None:
        pass


class _Lines(_NoDisplay):
    """Prints plain lines at growing intervals, so that a job of days leaves a short log."""

    def __init__(self, label: str, meter: _RateMeter) -> None:
        self._label = label
        self._meter = meter
        self._interval_s = FIRST_LINE_S
        self._due = time.monotonic() + FIRST_LINE_S

    def update(self, summary: Summary) -> None:
        text = self._meter.describe(summary)
        if time.monotonic() >= self._due and not summary.is_finished:
            say(f"{self._label}: {text}")
            self._interval_s = min(1.5 * self._interval_s, MAX_LINE_S)
            self._due = time.monotonic() + self._interval_s


class _Bar:
    def __init__(self, label: str, meter: _RateMeter) -> None:
        self._label = label
        self._meter = meter
        self._line = StatusLine()

    def update(self, summary: Summary) -> None:
        text = self._meter.describe(summary)
        if time.monotonic() - self._meter.began < FIRST_BAR_S or summary.is_finished:
            return
        cells = min(BAR_CELLS, _columns() - len(f"{self._label} [] {text}"))
        full = cells * summary.done // max(summary.total, 1)
        bar = f" [{'#' * full:.<{cells}}]" if cells >= 5 else ":"
        self._line.draw(f"{self._label}{bar} {text}")

    def hide(self) -> None:
        self._line.hide()


class StatusLine:
    """A line that is redrawn in place. It sets no terminal mode, so a kill needs no clean-up."""

    def __init__(self) -> None:
        self._is_shown = False

    def draw(self, text: str) -> None:
        if columns := _columns():
            end_line()
            self._is_shown = True
            write(ERASE + text[:columns].encode(), err=True, is_transient=True)

    def hide(self) -> None:
        if self._is_shown and _columns():
            write(ERASE, err=True, is_transient=True)
        self._is_shown = False


def _can_redraw() -> bool:
    return os.isatty(STDERR) and os.environ.get("TERM") != "dumb"


def _columns() -> int:
    """Returns the columns to draw in. In the background it is 0, to spare the shell's prompt."""
    try:
        if not _can_redraw() or os.tcgetpgrp(STDERR) != os.getpgrp():
            return 0
        # A line that wraps cannot be erased, and Ctrl-C echoes two more characters.
        return max(0, (os.get_terminal_size(STDERR).columns or 80) - 3)
    except OSError:
        return 0
