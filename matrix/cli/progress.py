"""A job's progress on standard error: a bar on a terminal, plain lines in a log."""

import os
import sys
import time
from collections import deque
from typing import Protocol

from matrix.cli.terminal import duration, say
from matrix.model.records import Summary

RATE_WINDOW_S = 30.0
FIRST_LINE_S, MAX_LINE_S = 5.0, 300.0


class Display(Protocol):
    def update(self, summary: Summary) -> None: ...

    def hide(self) -> None:
        """Get out of the way of other output, until the next update."""


def display(job: int, done_before: int, *, quiet: bool) -> Display:
    if quiet:
        return _Nothing()
    is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return (_Bar if is_terminal else _Lines)(job, _Pace(done_before))


class _Pace:
    def __init__(self, done_before: int) -> None:
        self._samples = deque([(time.monotonic(), done_before)])

    def describe(self, summary: Summary) -> str:
        now, samples = time.monotonic(), self._samples
        if summary.done > samples[-1][1]:
            samples.append((now, summary.done))
        while len(samples) > 20 and now - samples[1][0] > RATE_WINDOW_S:
            samples.popleft()
        parts = [f"{summary.done:,}/{summary.total:,} done"]
        if summary.failed:
            parts.append(f"{summary.failed:,} failed")
        if (rate := (summary.done - samples[0][1]) / (now - samples[0][0])) > 0:
            parts.append(f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.2g}/s")
            parts.append(f"{duration((summary.total - summary.done) / rate)} left")
        return ", ".join(parts)


class _Nothing:
    def update(self, summary: Summary) -> None:
        pass

    def hide(self) -> None:
        pass


class _Lines(_Nothing):
    """Ever rarer, so that a job of days leaves a short log."""

    def __init__(self, job: int, pace: _Pace) -> None:
        self._job = job
        self._pace = pace
        self._interval_s = FIRST_LINE_S
        self._due = time.monotonic() + FIRST_LINE_S

    def update(self, summary: Summary) -> None:
        text = self._pace.describe(summary)
        if time.monotonic() >= self._due and not summary.is_finished:
            say(f"job {self._job}: {text}")
            self._interval_s = min(1.5 * self._interval_s, MAX_LINE_S)
            self._due = time.monotonic() + self._interval_s


class _Bar:
    def __init__(self, job: int, pace: _Pace) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        self._pace = pace
        self._progress = Progress(
            TextColumn(f"job {job}"),
            BarColumn(bar_width=30),
            TextColumn("{task.description}"),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._progress.add_task("")

    def update(self, summary: Summary) -> None:
        text = self._pace.describe(summary)
        self._progress.update(
            self._task, total=summary.total, completed=summary.done, description=text
        )
        self._progress.start()
        self._progress.refresh()

    def hide(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()
