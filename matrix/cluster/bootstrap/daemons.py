"""The daemons that are being started, each with a channel for its handshake."""

import math
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from matrix.cluster.bootstrap.process import ChildProcess, NodeHost
from matrix.cluster.liveness import START_S
from matrix.daemon.handshake import Channel, ChannelClosed
from matrix.model.errors import ClusterError

T = TypeVar("T")

_CHECK_S = 5.0


class DidNotStart(ClusterError):
    """A daemon ended, or fell silent, before it had its view."""


@dataclass(frozen=True, eq=False)
class StartingDaemon:
    name: str
    host: NodeHost
    process: ChildProcess
    channel: Channel

    def __str__(self) -> str:
        return (
            self.name if self.host.start_method == "local" else f"{self.name} on {self.host.name}"
        )

    def failure(self, what: str) -> DidNotStart:
        output = self.process.output_on(self.host.name).strip()[-2000:]
        return DidNotStart(f"node {self} {what}:\n{output or 'it said nothing'}")


class StartingDaemons:
    def __init__(self, daemons: list[StartingDaemon], threads: ThreadPoolExecutor) -> None:
        self._daemons = daemons
        self._threads = threads

    def __iter__(self) -> Iterator[StartingDaemon]:
        return iter(self._daemons)

    def among(self, names: Container[str]) -> "StartingDaemons":
        return StartingDaemons([one for one in self._daemons if one.name in names], self._threads)

    def ask(
        self, step: Callable[[StartingDaemon], T], within_s: float | None = START_S
    ) -> dict[str, T]:
        """Run `step` with all daemons at once, and return the results by name.

        The first daemon that fails ends the wait for the others.
        """
        steps = {one: self._threads.submit(step, one) for one in self._daemons}
        # Waits are counted, not timed, so time in which the file system stalls is not held
        # against daemons that are waiting for it.
        left_s = math.inf if within_s is None else within_s
        while left_s > 0:
            done, pending = wait(steps.values(), min(left_s, _CHECK_S), FIRST_EXCEPTION)
            if not pending or any(future.exception() for future in done):
                break
            self._daemons[0].process.await_file_system()
            left_s -= _CHECK_S
        for daemon, future in steps.items():
            if future.done() and (error := future.exception()):
                if not isinstance(error, ChannelClosed):
                    raise error
                daemon.process.await_exit()  # The channel may close before the error is logged.
                raise daemon.failure("did not start")
        for daemon, future in steps.items():
            if not future.done():
                raise daemon.failure(f"did not start within {within_s:.0f}s")
        return {daemon.name: future.result() for daemon, future in steps.items()}


@contextmanager
def starting_daemons(spawned: Iterable[StartingDaemon], size: int) -> Iterator[StartingDaemons]:
    """If the block fails, every daemon that has not got its view is stopped."""
    daemons: list[StartingDaemon] = []
    with ExitStack() as pipes, ThreadPoolExecutor(size) as threads:
        try:
            for daemon in spawned:
                daemons.append(daemon)
                pipes.callback(daemon.process.close)
            yield StartingDaemons(daemons, threads)
        except BaseException:
            with ThreadPoolExecutor(size) as others:
                others.map(ChildProcess.terminate, {daemon.process for daemon in daemons})
            raise
