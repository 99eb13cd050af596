"""The handshake between a starter and a new daemon, however the daemon was started.

    starter         daemon
    Greeting    ->
                <-  Hello
    Endpoints   ->                  only if the Greeting had RemoteChecks
                <-  those that it cannot reach, with the reasons
    NodeSetup   ->
    files       ->                  only if it is to keep a private part
                <-  Member
    View        ->                  or None, if it can read the first view in the directory
                <-  None

Each message is a line of JSON behind a prefix, since login scripts print to the same stream.
A message may take minutes, so no clock is compared here: the starter reads it at an Endpoint.
"""

import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from msgspec import Struct, field, json

from matrix.daemon.files import sync
from matrix.daemon.machine import Machine
from matrix.model.settings import NodeSettings

T = TypeVar("T")

_PREFIX = b"\x1ematrix "
_BLOCK_BYTES = 1 << 20
_POLL_S, SLOWEST_POLL_S = 0.02, 1.0


class RemoteChecks(Struct, frozen=True):
    """What a daemon on another host is to find out."""

    mark: str
    """The name of a file in the epoch. A daemon that sees it shares the starter's file system."""
    listen: str | None


class Greeting(Struct, frozen=True):
    name: str
    variables: dict[str, str]
    """The batch job's variables, to replace those of the step that the daemon runs in."""
    checks: RemoteChecks | None = field(name="search")


class Endpoint(Struct, frozen=True):
    address: str
    port: int
    token: str = field(name="word")
    """What the right host answers a connection with."""


class Hello(Struct, frozen=True):
    machine: Machine
    own_boot_time: float
    """When the host's boot clock read zero, by its own wall clock."""
    sees_mark: bool = True
    endpoints: tuple[Endpoint, ...] = field(default=(), name="targets")


class NodeSetup(Struct, frozen=True):
    settings: NodeSettings
    part: str | None = None
    """Where to keep a private part, if the daemon does not see the cluster directory."""


class _Block(Struct, frozen=True):
    file: str
    data: bytes


class ChannelClosed(Exception):
    """The other side has gone."""


class Channel:
    def __init__(self, read: Callable[[], bytes], write: Callable[[bytes], object]) -> None:
        """`read` gives the next line, or less at the end."""
        self._read = read
        self._write = write

    @classmethod
    def over_pipes(cls, incoming: IO[bytes], outgoing: IO[bytes]) -> Self:
        def write(data: bytes) -> None:
            try:
                outgoing.write(data)
                outgoing.flush()
            except (BrokenPipeError, ValueError) as error:
                raise ChannelClosed from error

        return cls(incoming.readline, write)

    @classmethod
    def over_standard_streams(cls) -> Self:
        return cls.over_pipes(sys.stdin.buffer, sys.stdout.buffer)

    @classmethod
    def over_files(cls, incoming: Path, outgoing: Path, is_there: Callable[[], bool]) -> Self:
        """Each file is opened anew every time, as NFS shows another host's writes only then."""
        position = 0

        def read() -> bytes:
            nonlocal position
            began = time.monotonic()
            while True:
                was_there = is_there()
                with incoming.open("rb") as file:
                    file.seek(position)
                    line = file.readline()
                if line.endswith(b"\n") or not was_there:
                    position += len(line)
                    return line
                # A large cluster takes long to start, and so its many daemons poll seldom.
                time.sleep(min(_POLL_S + (time.monotonic() - began) / 10, SLOWEST_POLL_S))

        def write(data: bytes) -> None:
            with outgoing.open("ab") as file:
                file.write(data)

        return cls(read, write)

    def send(self, message: object) -> None:
        self._write(_PREFIX + json.encode(message) + b"\n")

    def receive(self, message_type: type[T]) -> T:
        while (line := self._read()).endswith(b"\n"):
            if _PREFIX in line:
                return json.decode(line.partition(_PREFIX)[2], type=message_type)
        raise ChannelClosed

    def send_files(self, root: Path, files: Iterable[Path]) -> None:
        for path in files:
            name = str(path.relative_to(root))
            with path.open("rb") as file:
                self.send(_Block(name, file.read(_BLOCK_BYTES)))
                while data := file.read(_BLOCK_BYTES):
                    self.send(_Block(name, data))
        self.send(None)

    def receive_files(self, root: Path) -> list[Path]:
        """`root` must be empty. The files are synced, and only their owner can read them."""
        files: dict[Path, None] = {}
        block_or_end: Any = _Block | None
        while block := self.receive(block_or_end):
            if not (path := root / block.file).resolve().is_relative_to(root.resolve()):
                raise ChannelClosed
            if path not in files:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(0o600, exist_ok=False)
                files[path] = None
            with path.open("ab") as file:
                file.write(block.data)
        for path in (*files, *root.glob("**/")):
            sync(path)
        return list(files)
