"""A daemon that has a process to itself."""

import asyncio
import contextlib
import gc
import logging
import os
import threading
from collections.abc import Callable

import uvloop

from matrix.daemon import heap
from matrix.daemon.daemon import Daemon
from matrix.daemon.epoch import Epoch
from matrix.daemon.files import allow_descriptors
from matrix.daemon.signals import StopSignals
from matrix.launcher.process.tree import adopt_orphans
from matrix.model.errors import ClusterError
from matrix.model.settings import NodeSettings
from novht import StoreError
from zht.view import Member, View

_LOG_FORMAT = "%(asctime)s matrix: %(message)s"


def serve_in_foreground(epoch: Epoch, name: str, settings: NodeSettings, view: View) -> None:
    """Writes to standard error and to the log file, where clients look for the cause of a stop."""
    log = logging.FileHandler(epoch.log(name))
    logging.basicConfig(format=_LOG_FORMAT, handlers=[logging.StreamHandler(), log])
    try:
        serve(epoch, name, settings, lambda _: view)
    except ClusterError as error:
        with contextlib.suppress(OSError), epoch.log(name).open("a") as file:
            print(f"matrix: {error}", file=file)
        raise


def serve(epoch: Epoch, name: str, settings: NodeSettings, meet: Callable[[Member], View]) -> None:
    """Run until stopped. `meet` announces the node, and returns the view that it starts from."""

    async def main() -> None:
        heap.keep_small()
        signals = StopSignals()
        daemon = Daemon(
            epoch, name, settings, owns_process=True, has_signal=signals.take, exit_in=_exit_in
        )
        asyncio.get_running_loop().add_reader(signals.fd, daemon.check_signals)
        try:
            view = meet(daemon.engine.member)
        except BaseException:
            daemon.close()
            raise
        gc.freeze()
        await daemon.run(view)

    logging.basicConfig(format=_LOG_FORMAT)
    logging.getLogger("matrix").setLevel(logging.INFO)
    allow_descriptors()
    adopt_orphans()
    try:
        uvloop.run(main())
    except (StoreError, OSError) as error:
        raise ClusterError(f"node {name} stopped: {error}") from error


def _exit_in(seconds: float) -> None:
    timer = threading.Timer(seconds, os._exit, [1])
    timer.daemon = True
    timer.start()
