"""In a worker: the loan of its slot's cores to the node, while its call waits for other tasks."""

import contextlib
import os
import select
import socket
import threading
from enum import Enum, auto

from matrix.launcher.workers.protocol import FORGO, LEND, RECLAIM


class LoanState(Enum):
    HELD = auto()
    LENT = auto()
    RECLAIMING = auto()
    FORGONE = auto()
    """The call has ended without its cores, and the launcher has yet to take note."""


class CoreLoan:
    """Any thread may use it. It has the launcher's socket to itself while a call is in progress.

    Whoever lends must see to it that one thread calls `receive` while the loan `is_unanswered`.
    """

    def __init__(self, launcher: socket.socket) -> None:
        self.state = LoanState.HELD
        self.changed = threading.Condition()
        self.is_in_call = False
        self.was_used = False
        """If not, a call may end without the lock, by clearing `is_in_call` before it looks."""
        self._launcher = launcher
        self._answers = select.poll()
        self._answers.register(launcher, select.POLLIN)

    @property
    def is_unanswered(self) -> bool:
        return self.state in (LoanState.RECLAIMING, LoanState.FORGONE)

    def lend(self) -> None:
        with self.changed:
            self.was_used = True
            if self.is_in_call and self.state is LoanState.HELD:
                self._enter(LoanState.LENT, LEND)

    def reclaim(self) -> None:
        with self.changed:
            if self.state is LoanState.LENT:
                self._enter(LoanState.RECLAIMING, RECLAIM)

    def await_answer(self, timeout_s: float | None = None) -> None:
        with self.changed:
            self.changed.wait_for(lambda: not self.is_unanswered, timeout_s)

    def end_call(self) -> None:
        """Returns once the socket is the main thread's again."""
        with self.changed:
            if self.state is not LoanState.HELD:
                self._enter(LoanState.FORGONE, FORGO)
                self.await_answer()

    def receive(self, timeout_s: float) -> None:
        """A launcher that hangs up is ending the call, which needs no cores for that."""
        if self._answers.poll(timeout_s * 1000):
            with self.changed:
                with contextlib.suppress(ConnectionError):
                    self._launcher.recv(1)
                self.state = LoanState.HELD
                self.changed.notify_all()

    def _enter(self, state: LoanState, byte: bytes) -> None:
        self.state = state
        with contextlib.suppress(ConnectionError):
            self._launcher.send(byte, socket.MSG_NOSIGNAL)
        self.changed.notify_all()


current: CoreLoan | None = None
"""None outside a worker, in a child that it has forked, and under a first release's launcher."""


def _forget() -> None:
    global current
    current = None


os.register_at_fork(after_in_child=_forget)
