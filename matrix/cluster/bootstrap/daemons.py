"""The daemons that are being started, each at the end of a line."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from matrix.cluster.bootstrap.process import Host, Launch
from matrix.daemon.handshake import Channel, ChannelClosed
from matrix.model.errors import ClusterError

T = TypeVar("T")

START_S = 120.0


@dataclass(frozen=True, eq=False)
class StartingDaemon:
    name: str
    host: Host
    launch: Launch
    line: Channel

    def __str__(self) -> str:
        return self.name if self.host.launcher == "local" else f"{self.name} on {self.host.name}"

    def failure(self, what: str) -> ClusterError:
        said = self.launch.said_on(self.host.name).strip()[-2000:]
        return ClusterError(f"node {self} {what}:\n{said or 'it said nothing'}")


class StartingDaemons:
    def __init__(self, recruits: list[StartingDaemon], threads: ThreadPoolExecutor) -> None:
        self.recruits = recruits
        self._threads = threads

    def ask(
        self, talk: Callable[[StartingDaemon], T], within_s: float | None = START_S
    ) -> dict[str, T]:
        """With all of them at once. The first that fails ends the wait for the others."""
        talks = {one: self._threads.submit(talk, one) for one in self.recruits}
        wait(talks.values(), within_s, FIRST_EXCEPTION)
        for recruit, future in talks.items():
            if future.done() and (error := future.exception()):
                if not isinstance(error, ChannelClosed):
                    raise error
                recruit.launch.await_exit()  # Its line may end before its last words are logged.
                raise recruit.failure("did not start")
        for recruit, future in talks.items():
            if not future.done():
                raise recruit.failure(f"did not start within {within_s:.0f}s")
        return {recruit.name: future.result() for recruit, future in talks.items()}


@contextmanager
def assemble(coming: Iterable[StartingDaemon], size: int) -> Iterator[StartingDaemons]:
    """If the block fails, no daemon that it has not given a view stays."""
    recruits: list[StartingDaemon] = []
    with ExitStack() as pipes, ThreadPoolExecutor(size) as threads:
        try:
            for recruit in coming:
                recruits.append(recruit)
                pipes.callback(recruit.launch.close)
            yield StartingDaemons(recruits, threads)
        except BaseException:
            with ThreadPoolExecutor(size) as others:
                others.map(Launch.dismiss, {recruit.launch for recruit in recruits})
            raise
