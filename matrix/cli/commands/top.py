"""`matrix top`."""

import curses
import math
import os
import sys
import time
from contextlib import suppress

import click
from msgspec.structs import asdict, replace

from matrix.cli.options import common as o
from matrix.cli.render.terminal import STDOUT, line, printable, say, show
from matrix.cli.render.top_samples import Sampler
from matrix.client import access
from matrix.cluster.diagnosis import Stopped
from matrix.cluster.directory import Directory
from matrix.model.errors import ClusterError
from matrix.report.live import ClusterSample, ScreenLine, screen

_LONGEST_WAIT_S = 60


@click.command("top")
@click.option(
    "--interval", type=o.POSITIVE_DURATION, default="1s", show_default=True, help="Between looks."
)
@o.common
def top_command(directory: Directory, as_json: bool, interval: float) -> None:
    """Watch nodes, queues, steals, rates and recent failures. Press q to leave.

    Without a terminal, or with --json, it prints what it saw in one interval, and returns.
    """
    # top does not announce itself as a client, or a forgotten window would keep a temporary cluster
    # up for ever.
    epoch = directory.newest()
    if epoch is None or (session := access.connect(directory, epoch)) is None:
        raise ClusterError(f"no cluster is up in {directory.path}. Start one with `matrix up`.")
    with session:
        sampler = Sampler(session)
        try:
            if as_json or not _has_screen():
                _print_once(sampler, interval, as_json=as_json)
            else:
                curses.wrapper(_watch, sampler, interval)
        except Stopped:
            say("the cluster has stopped")


def _has_screen() -> bool:
    with suppress(curses.error):
        curses.setupterm()
        return os.isatty(0) and os.isatty(STDOUT) and bool(curses.tigetstr("cup"))
    return False


def _print_once(sampler: Sampler, interval_s: float, *, as_json: bool) -> None:
    sampler.sample()
    time.sleep(interval_s)
    sample = sampler.sample()
    if as_json:
        show(map(asdict, sample.nodes), (), as_json=True)
    else:
        line("\n".join(text for text, _ in _screen(sample, sys.maxsize, sys.maxsize)))


def _screen(sample: ClusterSample, width: int, height: int) -> list[ScreenLine]:
    nodes = [replace(node, host=printable(node.host)) for node in sample.nodes]
    return screen(sample._replace(nodes=nodes), width, height)


def _watch(window: curses.window, sampler: Sampler, interval_s: float) -> None:
    with suppress(curses.error):  # Some terminals can do neither.
        curses.curs_set(0)
        curses.use_default_colors()
    while True:
        sample, due = sampler.sample(), time.monotonic() + interval_s
        while (left_s := due - time.monotonic()) > 0:
            _draw(window, sample)
            window.timeout(math.ceil(1000 * min(left_s, _LONGEST_WAIT_S)))
            if window.getch() in (ord("q"), ord("Q")):
                return


def _draw(window: curses.window, sample: ClusterSample) -> None:
    height, width = window.getmaxyx()
    window.erase()
    for y, (text, is_heading) in enumerate(_screen(sample, width, height)):
        # insstr cuts a line at the edge, by the width of its characters. addstr would wrap it.
        text = text.ljust(width).encode(window.encoding, "replace").decode(window.encoding)
        window.insstr(y, 0, text, curses.A_REVERSE if is_heading else curses.A_NORMAL)
    window.refresh()
