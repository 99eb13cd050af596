"""A node's launcher processes."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from matrix.launcher.framing import Frames, frame
from matrix.launcher.process.tree import kill_descendants
from matrix.model.launcher_messages import LauncherOrder, Report


class _Launcher(asyncio.Protocol):
    def __init__(
        self,
        arguments: list[str],
        on_report: Callable[[Report], None],
        on_exit: Callable[[Exception | None], None],
    ) -> None:
        self._on_report = on_report
        self._on_exit = on_exit
        self._frames = Frames(Report)
        self._unsent: list[bytes] = []
        self._transport: asyncio.Transport | None = None
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "matrix.launcher", str(theirs.fileno()), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._connecting = loop.create_task(loop.create_unix_connection(lambda: self, sock=ours))

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        transport.write(b"".join(self._unsent))

    def send(self, data: bytes) -> None:
        if self._transport is None:
            self._unsent.append(data)
        elif not self._transport.is_closing():
            self._transport.write(data)

    def data_received(self, data: bytes) -> None:
        for report in self._frames.feed(data):
            self._on_report(report)

    def connection_lost(self, exc: Exception | None) -> None:
        # Anything but the socket's own errors came out of `data_received`.
        self._on_exit(None if isinstance(exc, OSError) else exc)

    async def close(self) -> None:
        """On end of file a launcher kills its tasks, and exits when they are dead."""
        transport, _ = await self._connecting
        transport.abort()
        await asyncio.to_thread(self.process.wait)


class LauncherPool:
    """A launcher that is killed is replaced. A crash is our bug, and goes to `on_failure`."""

    def __init__(
        self,
        count: int,
        node: str,
        cluster_dir: Path,
        boot_time: float,
        *,
        adopts_orphans: bool,
        on_report: Callable[[int, Report], None],
        on_replaced: Callable[[int], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._arguments = [node, str(cluster_dir), str(cluster_dir / "output"), repr(boot_time)]
        self._adopts_orphans = adopts_orphans
        self._on_report = on_report
        self._on_replaced = on_replaced
        self._on_failure = on_failure
        self._is_closing = False
        self._launchers = [self._start(number) for number in range(count)]

    def send(self, launcher: int, orders: list[LauncherOrder]) -> None:
        self._launchers[launcher].send(b"".join(map(frame, orders)))

    async def close(self) -> None:
        self._is_closing = True
        await asyncio.gather(*(launcher.close() for launcher in self._launchers))
        self._kill_orphans()

    def _start(self, number: int) -> _Launcher:
        on_report = partial(self._on_report, number)
        return _Launcher(self._arguments, on_report, partial(self._on_exit, number))

    def _on_exit(self, number: int, bug: Exception | None) -> None:
        if self._is_closing:
            return
        if bug is not None:
            self._on_failure(bug)
            return
        # Only once it has been reaped are its tasks our children.
        status = self._launchers[number].process.wait()
        self._kill_orphans()
        try:
            if status > 0:
                raise RuntimeError(f"a launcher crashed with status {status}")
            self._launchers[number] = self._start(number)
        except (RuntimeError, OSError) as error:
            self._on_failure(error)
        else:
            self._on_replaced(number)

    def _kill_orphans(self) -> None:
        if self._adopts_orphans:
            processes = (launcher.process for launcher in self._launchers)
            kill_descendants(spare={p.pid for p in processes if p.returncode is None})
