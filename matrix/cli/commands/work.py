"""`matrix work`."""

import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from msgspec import structs

from matrix.cli.options import common as o
from matrix.cli.options import nodes
from matrix.cli.options.shape import (
    idle_option,
    nodes_option,
)
from matrix.cli.render.rows import node_rows
from matrix.cli.render.terminal import say, show
from matrix.cli.temporary import size_of
from matrix.client import access
from matrix.client.queue.agent import writing
from matrix.client.queue.work import Shift
from matrix.client.startup import Startup
from matrix.cluster.directory import Directory
from matrix.formats.wording import duration
from matrix.model.errors import ClusterError, OutOfTime

_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_TASKS_REMAIN = "the allocation is ending, and tasks remain. They stay queued for the next."


class _Signals:
    """Until daemons are spawned, a signal ends the command. Later, `work` must see them off."""

    def __init__(self) -> None:
        self.first: int | None = None
        self._has_daemons = False
        for number in _ENDING:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._on_signal)

    def on_starting(self) -> None:
        if self.first is not None:  # It has ended an earlier try.
            raise KeyboardInterrupt
        self._has_daemons = True

    def _on_signal(self, number: int, _: object) -> None:
        is_impatient = number == self.first == signal.SIGINT
        self.first = self.first or number
        if is_impatient or not self._has_daemons:
            raise KeyboardInterrupt


@click.command("work")
@idle_option
@nodes_option
@nodes.node_options
@nodes.life_options
@click.option("--batch-job", hidden=True)  # A policy's script gives its job's name.
@o.common
def work_command(
    directory: Directory,
    as_json: bool,
    idle: float,
    local_nodes: int | None,
    margin: float | None,
    stores: Path | None,
    lease: float,
    batch_job: str | None,
    **node: Any,
) -> None:
    """Run queued jobs on this allocation's nodes, or else on this host.

    It joins the directory's cluster, or starts it, and leaves when it is idle or out of time. Any
    number of allocations may work on one directory.

    \b
      matrix submit --queue --file commands.txt
      sbatch --array 1-20 --wrap 'matrix work'
    """
    settings = structs.replace(nodes.settings_from(lease, stores), idle_s=idle, batch_job=batch_job)
    shape = replace(nodes.shape_of(**node), nodes=local_nodes)
    signals = _Signals()
    startup = Startup(shape, settings, margin_s=margin, say=say, on_starting=signals.on_starting)
    try:
        with access.require(directory, startup) as session:
            say(f"working: the cluster in {directory.path} has {size_of(session.view)}")
            if session.has_joined and (ignored := nodes.ignored_on_joining()):
                say(f"it keeps its own {' and '.join(ignored)}")
            shift = Shift(session)
            end = shift.serve(lambda: signals.first is not None)
            if as_json:
                rows = node_rows(session.epoch, session.view, is_up=False)
                show((row for row in rows if row["name"] in shift.nodes), (), as_json=True)
    except (KeyboardInterrupt, ClusterError) as error:
        if signals.first in (None, signal.SIGINT):
            raise
        raise OutOfTime(_TASKS_REMAIN) from error  # The signal has reached the daemons too.
    if signals.first == signal.SIGINT:
        raise KeyboardInterrupt
    match end:
        case "idle":
            say(f"leaving, with nothing to run for {duration(idle)}")
        case "cut-off" if shift.has_work:
            if batch_job is None and directory.has_policy:
                # The policies had left these tasks to us, and must now ask for allocations.
                with suppress(ClusterError), writing(directory):
                    pass
            raise OutOfTime(_TASKS_REMAIN)
        case "cut-off":
            say("leaving, as the allocation is ending. No task is left.")
        case "stopped":
            raise ClusterError("`matrix down` has stopped the cluster.")
