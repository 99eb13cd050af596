"""Starts, adds and crashes daemons that share one process."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from matrix.client import access
from matrix.cluster.bootstrap.join import unused_names
from matrix.cluster.bootstrap.new_epoch import Contended, begin_epoch
from matrix.cluster.bootstrap.shape import Shape
from matrix.cluster.directory import Directory
from matrix.cluster.liveness import POLL_S, living, stays_silent
from matrix.daemon.daemon import Daemon
from matrix.daemon.epoch import Epoch
from matrix.model.errors import ClusterError, InputError
from matrix.model.resources import Demand
from matrix.model.settings import ClusterSettings
from matrix.testing import jobs
from zht.view import View

T = TypeVar("T")

_CALLS_AT_ONCE = 64


class Cluster:
    """Stores, sockets, launchers and tasks are real, and `matrix --dir` can use the cluster too.

    The daemons run only while the loop does, so call blocking code with `asyncio.to_thread`.
    An exception that stops a daemon is raised by whichever method is waiting, and on leaving.
    """

    def __init__(self, directory: Directory, epoch: Epoch, cores: int) -> None:
        self._directory = directory
        self._epoch = epoch
        self._cores = cores
        self._running: dict[str, tuple[Daemon, asyncio.Task[None]]] = {}
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        # Not the loop's own threads: daemons need those to stop, and our calls wait for that.
        self._threads = ThreadPoolExecutor(_CALLS_AT_ONCE, "matrix-testing")

    @classmethod
    @asynccontextmanager
    async def start(
        cls, dir: str | os.PathLike[str], *, nodes: int = 3, cores: int = 1, lease_s: float = 5.0
    ) -> AsyncIterator[Self]:
        """Nodes are called n0, n1, ... The directory's unfinished jobs continue."""
        if nodes < 1 or cores < 1:
            raise InputError("a cluster needs at least one node and one core.")
        directory = Directory(Path(dir).absolute())
        last = directory.newest()
        seen = living(last) if last else {}
        settings = ClusterSettings(lease_s=lease_s)
        async with AsyncExitStack() as running:
            try:
                if last and not stays_silent(last, seen):
                    raise Contended
                with begin_epoch(directory, last, seen, nodes, settings) as new_epoch:
                    new_epoch.inherit(dict.fromkeys(new_epoch.names, socket.gethostname()))
                    cluster = cls(directory, new_epoch.epoch, cores)
                    running.push_async_callback(cluster._close)
                    with ExitStack() as unstarted:
                        daemons = {name: cluster._open(name, cores) for name in new_epoch.names}
                        for daemon in daemons.values():
                            unstarted.callback(daemon.close)
                        view = new_epoch.complete([d.engine.member for d in daemons.values()])
                        unstarted.pop_all()
            except Contended:
                raise ClusterError(f"a cluster is already up in {directory.path}") from None
            await asyncio.gather(*(cluster._run(*named, view) for named in daemons.items()))
            yield cluster

    @property
    def dir(self) -> Path:
        return self._directory.path

    @property
    def nodes(self) -> list[str]:
        """The names of those that are running."""
        return list(self._running)

    async def add_node(self, *, cores: int | None = None) -> str:
        """Returns its name, once it can run tasks."""
        if not self._running:
            raise ClusterError("no node is left for a new one to join")
        name = next(unused_names(self._epoch))
        await self._run(name, self._open(name, cores or self._cores), self._view())
        return name

    async def crash(self, node: str) -> None:
        """End a node without a word to its peers. Its tasks die, and its store stays."""
        if node not in self._running:
            raise InputError(f"there is no running node {node}.")
        _, run = self._running[node]
        run.cancel()
        await asyncio.wait([run])

    async def recovered(self) -> None:
        """Wait until crashed nodes are evicted and every partition has its copies again.

        Raises ClusterError if the cluster cannot go on.
        """

        def is_recovered() -> bool:
            view = self._view()
            is_whole = not (view.stranded or view.is_failover) and view.is_protected
            return is_whole and view.by_name.keys() == set(self._running)

        def wait() -> None:
            with access.require(self._directory) as session:
                while not is_recovered():
                    session.pause(POLL_S)

        await self._call(wait)

    async def submit(
        self, commands: Sequence[str], *, cpus: int = 1, ranks: int | None = None, retries: int = 0
    ) -> int:
        """One task for each line of bash, in this directory and environment. Returns the job."""
        if isinstance(commands, str) or not commands:
            raise InputError("submit takes a list of one or more commands.")
        demand = Demand(cpus=cpus, ranks=ranks)
        return await self._call(partial(jobs.submit, self._directory, commands, demand, retries))

    async def results(self, job: int) -> list[jobs.TaskResult]:
        """Wait for the job to finish, and return its tasks in order."""
        return await self._call(partial(jobs.results, self._directory, job))

    def _view(self) -> View:
        if (view := self._epoch.view()) is None:
            raise ClusterError(f"{self.dir} was deleted, or has a newer cluster")
        return view

    def _open(self, name: str, cores: int) -> Daemon:
        [settings] = Shape(cores=cores, gpus=0, pin=False).divide()
        return Daemon(self._epoch, name, settings, owns_process=False)

    async def _run(self, name: str, daemon: Daemon, view: View) -> None:
        run = asyncio.create_task(daemon.run(view))
        self._running[name] = (daemon, run)
        run.add_done_callback(partial(self._on_ended, name))
        await self._until(lambda: run.done() or daemon.has_lease)

    def _on_ended(self, name: str, run: asyncio.Task[None]) -> None:
        del self._running[name]
        if not run.cancelled() and (error := run.exception()) and not self._failure.done():
            self._failure.set_result(error)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (self._failure.done() or condition()):
            await asyncio.sleep(POLL_S)
        self._raise_failure()

    async def _call(self, blocking: Callable[[], T]) -> T:
        call = asyncio.get_running_loop().run_in_executor(self._threads, blocking)
        endings: list[asyncio.Future[Any]] = [call, self._failure]
        try:
            await asyncio.wait(endings, return_when="FIRST_COMPLETED")
            self._raise_failure()
            return call.result()
        finally:
            call.cancel()

    def _raise_failure(self) -> None:
        if self._failure.done():
            raise self._failure.result()

    async def _close(self) -> None:
        for daemon, _ in self._running.values():
            daemon.stop()
        if self._running:
            await asyncio.wait([run for _, run in self._running.values()])
        # A call that is still waiting finds that the cluster has stopped.
        await asyncio.to_thread(self._threads.shutdown)
        self._raise_failure()
