"""A node's launcher processes."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from matrix.launcher.framing import Frames, frame
from matrix.launcher.process.tree import kill_descendants
from matrix.model.launcher_messages import LauncherOrder, Report

EXIT_S = 5.0
"""A launcher that has not exited this long after it was told to is killed."""
_READ_BYTES = 256 << 10


class _Launcher:
    """Not on a transport of the loop, as the standby's thread sends leases too."""

    def __init__(
        self,
        arguments: list[str],
        on_report: Callable[[Report], None],
        on_exit: Callable[[Exception | None], None],
    ) -> None:
        self._on_report = on_report
        self._on_exit = on_exit
        self._frames = Frames(Report)
        self._unsent = bytearray()
        self._loop = asyncio.get_running_loop()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "matrix.launcher", str(theirs.fileno()), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._socket.setblocking(False)
        self._is_open = True
        self._loop.add_reader(self._socket.fileno(), self._read)

    def send(self, data: bytes) -> None:
        if self._is_open:
            was_congested = bool(self._unsent)
            self._unsent += data
            self._write()
            if self._unsent and not was_congested:
                self._loop.call_soon_threadsafe(self._await_room)

    async def close(self) -> None:
        """On end of file a launcher kills its tasks, and exits when they are dead."""
        self._hang_up()
        too_late = self._loop.call_later(EXIT_S, self.process.kill)
        await asyncio.to_thread(self.process.wait)
        too_late.cancel()

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()

    def _await_room(self) -> None:
        if self._is_open:
            self._loop.add_writer(self._socket.fileno(), self._on_room)

    def _on_room(self) -> None:
        self._write()
        if not self._unsent:
            self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        bug = None
        try:
            for report in self._frames.feed(data):
                self._on_report(report)
        except Exception as error:
            bug = error
        if bug or not data:
            self._hang_up()
            self._on_exit(bug)

    def _hang_up(self) -> None:
        if self._is_open:
            self._is_open = False
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()


class LauncherPool:
    """A launcher that is killed is replaced. A crash is our bug, and goes to `on_failure`."""

    def __init__(
        self,
        count: int,
        node: str,
        cluster_dir: Path,
        boot_time: float,
        blocking: AbstractContextManager[None],
        *,
        adopts_orphans: bool,
        on_report: Callable[[int, Report], None],
        on_replaced: Callable[[int], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._arguments = [node, str(cluster_dir), str(cluster_dir / "output"), repr(boot_time)]
        self._blocking = blocking
        self._adopts_orphans = adopts_orphans
        self._on_report = on_report
        self._on_replaced = on_replaced
        self._on_failure = on_failure
        self._is_closing = False
        self._launchers = [self._start(number) for number in range(count)]

    def send(self, launcher: int, orders: list[LauncherOrder]) -> None:
        self._launchers[launcher].send(b"".join(map(frame, orders)))

    def kill(self, launcher: int) -> None:
        self._launchers[launcher].process.kill()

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
        try:
            # A process may be waiting for the file system as it dies, or as it starts.
            with self._blocking:
                # Only once it has been reaped are its tasks our children.
                status = self._launchers[number].process.wait()
                self._kill_orphans()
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
