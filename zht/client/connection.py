"""Runs a `ClientMachine` on a thread of its own, so that blocking code can call the cluster."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from random import Random
from typing import TypeVarTuple

from zht.client.machine import ClientMachine
from zht.keys import Key
from zht.messages import Message
from zht.net.calls import Caller
from zht.net.loop import ClientLoop
from zht.net.shell import Shell, now
from zht.view import View

Arguments = TypeVarTuple("Arguments")


class ConnectionClosed(ValueError):
    """The connection is closed, or belongs to the process that this one was forked from.

    Programs that use `zht.Client` know it as a ValueError, which is what a closed file raises.
    """


class Connection:
    def __init__(
        self,
        key: Key,
        *,
        cluster: int = 0,
        view: View | None = None,
        seeds: Sequence[str] = (),
        before_sending: Callable[[Caller], None] = lambda caller: None,
    ) -> None:
        self.machine = ClientMachine(
            os.urandom(8).hex(), now(), Random(), view, seeds, before_sending=before_sending
        )
        """Only the connection's thread may change it: use `post`."""
        self._before_sending = before_sending
        self._posted: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self._posting = threading.Lock()
        """Orders each post with closing: an action that is accepted always runs."""
        self._is_woken = False
        """A wake-up of the thread is on its way, and later posts share it."""
        self.is_closed = False
        self._pid = os.getpid()
        self._loop = ClientLoop()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._loop.close)
            self._shell = Shell(self._loop, key, cluster)
            on_failure.pop_all()
        self._shell.drive(self.machine, self._perform)
        self._thread = threading.Thread(target=self._run, name="zht-client", daemon=True)
        try:
            self._thread.start()
        except BaseException:  # Ctrl-C may come once the thread is running.
            self._stop()
            raise

    @property
    def is_own_thread(self) -> bool:
        """True in a future's callback, where waiting for an answer would wait for ever."""
        return threading.get_ident() == self._thread.ident

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            try:
                self._loop.run_until_complete(self._shell.failure)
            finally:
                with self._posting:
                    self.is_closed = True
                self._shell.close()
                self._run_posted()
                self._before_sending(self.machine.caller)
                self.machine.caller.abandon("the client was closed")

    def _perform(self, messages: list[tuple[str, Message]]) -> None:
        self._shell.send(messages)
        if (view := self.machine.caller.view) is not None:
            self._shell.follow(view)

    def post(self, action: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        """Call `action` on the connection's thread, or raise ConnectionClosed."""
        if os.getpid() != self._pid:
            raise ConnectionClosed("a client does not survive a fork: make one in each process")
        with self._posting:
            if self.is_closed:
                raise ConnectionClosed("the client is closed")
            self._posted.append((action, arguments))
            if not self._is_woken:
                self._is_woken = True
                try:
                    self._loop.call_soon_threadsafe(self._shell.event, self._run_posted)
                except BaseException:  # After Ctrl-C here, no later post would wake the thread.
                    self._is_woken = False
                    raise

    def _run_posted(self) -> None:
        self._is_woken = False
        for _ in range(len(self._posted)):
            action, arguments = self._posted.popleft()
            action(*arguments)

    def close(self) -> None:
        """Calls that are still unanswered fail with Unreachable."""
        if os.getpid() == self._pid:
            self._stop()
            if not self.is_own_thread:
                self._thread.join()

    def _stop(self) -> None:
        with self._posting:
            if not self.is_closed:
                self.is_closed = True
                self._loop.call_soon_threadsafe(self._shell.stop)
