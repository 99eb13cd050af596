"""A daemon that has a process to itself."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Callable

import uvloop

from matrix.daemon.daemon import Daemon
from matrix.daemon.epoch import Epoch
from matrix.execution.processes import adopt_orphans
from matrix.model.errors import ClusterError
from matrix.model.settings import NodeSettings
from novht import StoreError
from zht.view import Member, View

DESCRIPTORS = 16384
"""Enough for a store's tables, and for two sockets to each of a few thousand peers."""


def serve(epoch: Epoch, name: str, settings: NodeSettings, meet: Callable[[Member], View]) -> None:
    """Run until stopped. `meet` announces the node, and returns the view that it starts from."""

    async def main() -> None:
        daemon = Daemon(epoch, name, settings, owns_process=True)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, daemon.stop)
        try:
            view = meet(daemon.engine.member)
        except BaseException:
            daemon.close()
            raise
        gc.freeze()
        await daemon.run(view)

    logging.basicConfig(format="%(asctime)s matrix: %(message)s")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, DESCRIPTORS)), hard))
    adopt_orphans()
    try:
        uvloop.run(main())
    except (StoreError, OSError) as error:
        raise ClusterError(f"node {name} stopped: {error}") from error
