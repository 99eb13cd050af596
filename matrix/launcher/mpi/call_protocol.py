"""What a launcher and the ranks of a function say to each other.

A rank connects to the launcher of its piece, which is the same however the rank was started.

    launcher   one byte that carries the piece's standard output and error, and a `RankCall`
    rank       its number; and a `RankAnswer`, when the function has returned or raised
    launcher   to rank 0 only, once all have returned: their answers, by rank
    rank 0     a `RankAnswer` for the whole task

The launcher hangs up when the rank may exit. It never does so to one that has raised, whose exit
would make other ranks fail before its exception is known.
"""

import os
import socket
import struct

from msgspec import Struct

from matrix.model.job import JobSpec
from matrix.model.launcher_messages import Attempt
from matrix.model.values import ValueFile

_CREDENTIALS = struct.Struct("iII")


class RankCall(Struct, frozen=True, array_like=True):
    spec: JobSpec
    attempt: Attempt


class RankAnswer(Struct, frozen=True, array_like=True, tag="answer"):
    rank: int
    succeeded: bool
    value: bytes
    value_file: ValueFile | None = None
    """Never that of an exception."""
    log: bytes | None = None
    path: bytes | None = None
    """Of a file that only rank 0 reads. The rank's launcher deletes it when the piece ends."""


def address_of(mark: bytes) -> bytes:
    """An abstract socket, which needs no file system."""
    return b"\0matrix-call-" + mark


def is_of_our_user(connection: socket.socket) -> bool:
    """Any user can connect to an abstract socket, or take a free address."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    uid: int = _CREDENTIALS.unpack(credentials)[1]
    return uid == os.geteuid()
