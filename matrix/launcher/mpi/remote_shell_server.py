"""The launcher's end of the remote shell: a socket that takes calls from agent.py."""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

from matrix.launcher.errors import start_error, stderr_line
from matrix.launcher.loop import Loop
from matrix.launcher.mpi import agent
from matrix.launcher.mpi.piece_messages import Execute, Executed
from matrix.launcher.threads import waiting_to

REQUEST_BYTES = 512 * 1024
"""Keeps the message that carries a request under 1 MiB."""

_AGENT = os.fsencode(os.path.abspath(agent.__file__))
_SHELL = b"remote-shell"


def install_shell(directory: bytes) -> bytes:
    """Link the remote shell into `directory`, and return the link's path.

    It is a link because /tmp may forbid execution, and mpirun splits a path at its spaces.
    """
    path = os.path.join(directory, _SHELL)
    try:
        os.symlink(os.path.join(os.path.dirname(_AGENT), _SHELL), path)
    except OSError as error:
        raise start_error(error, "create", path) from error
    return path


def shell_variables(shell: bytes) -> dict[bytes, bytes]:
    return {
        b"MATRIX_REMOTE_SHELL": shell,
        b"MATRIX_PYTHON": os.fsencode(sys.executable),
        b"MATRIX_PYTHON_LIBRARIES": os.environb.get(b"LD_LIBRARY_PATH", b""),
        b"MATRIX_AGENT": _AGENT,
    }


class RemoteShellServer:
    """Serves at most `capacity` calls. Further callers wait to be accepted."""

    def __init__(
        self,
        loop: Loop,
        listener: socket.socket,
        capacity: int,
        on_call: Callable[[bytes, Execute], None],
    ) -> None:
        """The caller closes `listener`. `on_call` is given the host that was asked for."""
        self._loop = loop
        self._capacity = capacity
        self._on_call = on_call
        self._numbers = count()
        self._callers: dict[int, socket.socket] = {}
        self._requests: dict[int, bytearray] = {}
        """The requests that are still being read. Only their sockets are watched."""
        self._listener = listener
        loop.watch(self._listener.fileno(), self._accept)

    def answer(self, result: Executed) -> None:
        # The caller may have been killed.
        with suppress(ConnectionError):
            self._callers[result.call].send(bytes([result.exit_code]) + result.remark)
        self._hang_up(result.call)

    def refuse(self, call: int, why: str) -> None:
        self.answer(
            Executed(call, agent.UNREACHABLE, stderr_line(f"the remote shell failed: {why}"))
        )

    def close(self) -> None:
        for call in list(self._callers):
            self._hang_up(call)
        self._loop.forget(self._listener.fileno())

    def _accept(self) -> None:
        try:
            caller, _ = self._listener.accept()
        except OSError:
            # The caller gave up, or stays queued while the node is short of memory.
            return
        caller.setblocking(False)
        call = next(self._numbers)
        self._callers[call], self._requests[call] = caller, bytearray()
        self._loop.watch(caller.fileno(), partial(self._read, call))
        if len(self._callers) == self._capacity:
            self._loop.forget(self._listener.fileno())

    def _read(self, call: int) -> None:
        try:
            data = self._callers[call].recv(64 * 1024)
        except BlockingIOError:
            return
        except ConnectionError:
            self._hang_up(call)
            return
        self._requests[call] += data
        if len(self._requests[call]) > REQUEST_BYTES:
            self.refuse(call, f"its command and environment exceed {REQUEST_BYTES} bytes")
        elif not data:
            self._loop.forget(self._callers[call].fileno())
            self._dispatch(call, bytes(self._requests.pop(call)))

    def _dispatch(self, call: int, request: bytes) -> None:
        match request.split(b"\0"):
            case [host, script, directory, *entries, b""]:
                pairs = (entry.partition(b"=") for entry in entries)
                variables = {name: value for name, sign, value in pairs if name and sign}
                self._on_call(host, Execute(call, script, directory, variables))
            case _:
                self.refuse(call, "its request is malformed")

    def _hang_up(self, call: int) -> None:
        if len(self._callers) == self._capacity:
            self._loop.watch(self._listener.fileno(), self._accept)
        caller = self._callers.pop(call)
        if self._requests.pop(call, None) is not None:
            self._loop.forget(caller.fileno())
        caller.close()


def listen(directory: bytes) -> socket.socket:
    """Open the socket in a directory that only the user can enter."""
    waiting_to("open a socket in", directory)
    try:
        fd = os.open(directory, os.O_PATH)
        try:
            # The whole path may be too long for a socket's address.
            path = f"/proc/self/fd/{fd}/{agent.SOCKET}"
            listener = socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        finally:
            os.close(fd)
    except OSError as error:
        raise start_error(error, "open a socket in", directory) from error
    listener.setblocking(False)
    return listener
