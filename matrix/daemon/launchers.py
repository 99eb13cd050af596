"""A node's launcher processes."""

import asyncio
import socket
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from matrix.daemon.interpreter import python
from matrix.launcher.framing import Frames, frame
from matrix.launcher.process import tree
from matrix.model.launcher_messages import LauncherOrder, Report

EXIT_S = 5.0
"""A launcher that has not exited this long after it was told to is killed."""
_READ_BYTES = 256 << 10


class _Started(NamedTuple):
    process: "subprocess.Popen[bytes]"
    socket: socket.socket


def _start(arguments: list[str]) -> _Started:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            python("matrix.launcher", theirs.fileno(), *arguments),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return _Started(process, ours)


class _Launcher:
    """Not on a transport of the loop, as the standby's thread sends leases too."""

    def __init__(
        self,
        started: _Started,
        on_report: Callable[[Report], None],
        on_exit: Callable[[Exception | None], None],
    ) -> None:
        self._on_report = on_report
        self._on_exit = on_exit
        self._frames = Frames(Report)
        self._unsent = bytearray()
        self._loop = asyncio.get_running_loop()
        self.process, self._socket = started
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
        self._replacing: set[asyncio.Task[None]] = set()
        self._one_at_a_time = asyncio.Lock()
        """A launcher that was starting while orphans were killed would be taken for one."""
        self._launchers = [self._connect(n, _start(self._arguments)) for n in range(count)]

    def send(self, launcher: int, orders: list[LauncherOrder]) -> None:
        self._launchers[launcher].send(b"".join(map(frame, orders)))

    def kill(self, launcher: int) -> None:
        """With its tasks: if one of its threads is stuck in the kernel, they stay its children."""
        if (process := self._launchers[launcher].process).returncode is None:
            tree.kill(tree.trees([process.pid]))

    async def close(self) -> None:
        self._is_closing = True
        await asyncio.gather(*self._replacing)
        await asyncio.gather(*(launcher.close() for launcher in self._launchers))
        await asyncio.to_thread(self._kill_orphans)

    def _connect(self, number: int, started: _Started) -> _Launcher:
        on_report = partial(self._on_report, number)
        return _Launcher(started, on_report, partial(self._on_exit, number))

    def _on_exit(self, number: int, bug: Exception | None) -> None:
        if self._is_closing:
            return
        if bug is not None:
            self._on_failure(bug)
        else:
            self._replacing.add(task := asyncio.create_task(self._replace(number)))
            task.add_done_callback(self._replacing.remove)

    async def _replace(self, number: int) -> None:
        try:
            async with self._one_at_a_time:
                started = await asyncio.to_thread(self._start_successor, number)
                self._launchers[number] = self._connect(number, started)
        except (RuntimeError, OSError) as error:
            self._on_failure(error)
        else:
            self._on_replaced(number)

    def _start_successor(self, number: int) -> _Started:
        """On a thread, as a process may wait for a file system as it dies, or as it starts."""
        # Only once it has been reaped are its tasks our children.
        status = self._launchers[number].process.wait()
        self._kill_orphans()
        if status > 0:
            raise RuntimeError(f"a launcher crashed with status {status}")
        return _start(self._arguments)

    def _kill_orphans(self) -> None:
        if self._adopts_orphans:
            processes = (launcher.process for launcher in self._launchers)
            tree.kill_descendants(spare={p.pid for p in processes if p.returncode is None})
