"""A rank's side of matrix.launcher.mpi.call_protocol."""

import io
import os
import socket
import sys
from collections.abc import Iterator

from matrix.futures.ranks import world
from matrix.futures.ranks.handler import RankHandler
from matrix.futures.worker.redirects import flush_output
from matrix.launcher.framing import Frames, Message, frame
from matrix.launcher.mpi.call_protocol import RankAnswer, RankCall, address_of, is_of_our_user

_READ_BYTES = 64 * 1024


def main() -> None:
    launcher, pid = _connect(), os.getpid()
    call = next(_messages(launcher, Frames(RankCall)))
    rank, size = world.enter(call)
    launcher.sendall(frame(rank))
    handler = RankHandler(call.spec, rank, size)
    answer = handler.answer(call.attempt)
    flush_output()
    if os.getpid() != pid:  # The function has forked, and its child has returned too.
        os._exit(0 if answer.succeeded else 1)
    launcher.sendall(frame(answer))
    if answer.succeeded:
        # Before any wait, as messages that this rank has sent move only while it is in MPI.
        world.finalize()
    for answers in _messages(launcher, Frames(list[RankAnswer])):
        launcher.sendall(frame(handler.gather(answers)))
    if not answer.succeeded:
        os._exit(1)


def _connect() -> socket.socket:
    launcher = socket.socket(socket.AF_UNIX)
    try:
        launcher.connect(address_of(world.mark()))
        if not is_of_our_user(launcher):
            raise ConnectionRefusedError("another user has its address")
        _, (stdout, stderr), _, _ = socket.recv_fds(launcher, 1, 2)
    except (OSError, ValueError) as error:
        sys.exit(f"matrix: this rank cannot reach the launcher of its node: {error}")
    # Past mpirun, which would lose what it has yet to forward when a rank's exception ends it.
    for stream, fd in enumerate((stdout, stderr), 1):
        os.dup2(fd, stream)
        os.close(fd)
    for text in (sys.stdout, sys.stderr):
        assert isinstance(text, io.TextIOWrapper)
        # The ranks of a node share a pipe, so a line is one write, even with PYTHONUNBUFFERED.
        text.reconfigure(line_buffering=True, write_through=False)
    # A child's copy would hide this rank's death from the launcher.
    os.register_at_fork(after_in_child=launcher.close)
    return launcher


def _messages(launcher: socket.socket, frames: Frames[Message]) -> Iterator[Message]:
    while data := launcher.recv(_READ_BYTES):
        yield from frames.feed(data)
