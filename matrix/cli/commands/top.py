"""`matrix top`."""

import curses
import math
import os
import sys
import textwrap
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import click
from msgspec.structs import asdict, replace

from matrix.cli.options import common as o
from matrix.cli.options import values as v
from matrix.cli.render.allocations import Allocations
from matrix.cli.render.terminal import STDOUT, line, say, show
from matrix.cli.render.top_samples import Sampler
from matrix.client import access
from matrix.client.session import Session
from matrix.client.tables import read_table
from matrix.cluster.diagnosis import Stopped
from matrix.cluster.directory import Directory
from matrix.daemon.epoch import Epoch
from matrix.formats.wording import printable
from matrix.model.errors import ClusterError
from matrix.report.live import ClusterSample, ScreenLine, screen

_CHECK_S = 0.5
_NOTICE_S = 30.0
"""How long the latest notice stays at the foot of the screen."""


@click.command("top")
@click.option(
    "--interval", type=v.POSITIVE_DURATION, default="1s", show_default=True, help="Between looks."
)
@o.common
def top_command(directory: Directory, as_json: bool, interval: float) -> None:
    """Watch nodes, queues, steals, rates and recent failures. Press q to leave.

    Without a terminal, or with --json, it prints what it saw in one interval, and returns.
    """
    # top does not announce itself as a client, or a forgotten window would keep a temporary cluster
    # up for ever.
    is_once, has_policy = as_json or not _has_screen(), directory.has_policy
    while True:
        # Reading them waits for a cluster that is starting.
        pending = read_table(directory, Allocations.read) if has_policy else None
        epoch = directory.newest()
        session = access.connect(directory, epoch) if epoch else None
        if session is None and pending is None:
            raise ClusterError(f"no cluster is up in {directory.path}. Start one with `matrix up`.")
        try:
            if session is None:
                assert pending is not None
                _show_pending(directory, epoch, pending, is_once=is_once, as_json=as_json)
            elif is_once:
                with session:
                    _print_once(session, interval, as_json=as_json)
            else:
                with session:
                    _show_screen(session, interval)
        except Stopped:
            if has_policy:
                continue
            say("the cluster has stopped")
        return


def _show_pending(
    directory: Directory, epoch: Epoch | None, pending: Allocations, *, is_once: bool, as_json: bool
) -> None:
    """Between a policy's clusters. Raises Stopped when the next one starts."""

    is_starting = epoch is not None and epoch.view() is None

    def check() -> None:
        if directory.newest() != epoch or (epoch and is_starting and epoch.view()):
            raise Stopped

    sample = ClusterSample((), allocations=pending.lines())
    if not is_once:
        curses.wrapper(_watch, lambda: sample, check, math.inf, str)
    elif not as_json:
        line("\n".join(text for text, _ in _screen(sample, sys.maxsize, sys.maxsize)))


def _has_screen() -> bool:
    with suppress(curses.error):
        curses.setupterm()
        return os.isatty(0) and os.isatty(STDOUT) and bool(curses.tigetstr("cup"))
    return False


def _print_once(session: Session, interval_s: float, *, as_json: bool) -> None:
    sampler = Sampler(session)
    sampler.sample()
    session.pause(interval_s)
    sample = sampler.sample()
    if as_json:
        show(map(asdict, sample.nodes), (), as_json=True)
    else:
        line("\n".join(text for text, _ in _screen(sample, sys.maxsize, sys.maxsize)))


def _screen(sample: ClusterSample, width: int, height: int) -> list[ScreenLine]:
    nodes = [replace(node, host=printable(node.host)) for node in sample.nodes]
    return screen(sample._replace(nodes=nodes), width, height)


def _show_screen(session: Session, interval_s: float) -> None:
    """A notice on standard error would be scattered over the screen."""
    notices = deque([(-math.inf, "")], maxlen=1)
    session.notices.tell = lambda notice: notices.append((time.monotonic(), notice))

    def notice() -> str:
        told_at, text = notices[0]
        return text if time.monotonic() - told_at < _NOTICE_S else ""

    curses.wrapper(_watch, Sampler(session).sample, session.check, interval_s, notice)


def _watch(
    window: curses.window,
    take_sample: Callable[[], ClusterSample],
    check: Callable[[], None],
    interval_s: float,
    notice: Callable[[], str],
) -> None:
    with suppress(curses.error):  # Some terminals can do neither.
        curses.curs_set(0)
        curses.use_default_colors()
    while True:
        sample, due = take_sample(), time.monotonic() + interval_s
        while (left_s := due - time.monotonic()) > 0:
            _draw(window, sample, notice())
            window.timeout(math.ceil(1000 * min(left_s, _CHECK_S)))
            if window.getch() in (ord("q"), ord("Q")):
                return
            check()


def _draw(window: curses.window, sample: ClusterSample, notice: str) -> None:
    height, width = window.getmaxyx()
    window.erase()
    foot = textwrap.wrap(printable(notice.replace("\n", " ")), width)[: height // 2]
    lines = [*_screen(sample, width, height - len(foot)), *((text, True) for text in foot)]
    for y, (text, is_heading) in enumerate(lines):
        # insstr cuts a line at the edge, by the width of its characters. addstr would wrap it.
        text = text.ljust(width).encode(window.encoding, "replace").decode(window.encoding)
        window.insstr(y, 0, text, curses.A_REVERSE if is_heading else curses.A_NORMAL)
    window.refresh()
