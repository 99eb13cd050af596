"""The way back from a thread to the node that gave an order."""

import asyncio
from collections.abc import Callable
from functools import partial

from matrix.daemon.values.threads import post
from matrix.node.node import Node
from zht.net.shell import Shell


class Incarnation:
    """Any thread may answer it. Once it has ended, answers are dropped."""

    def __init__(self, node: Node, shell: Shell) -> None:
        self._node = node
        self._shell = shell
        self._loop = asyncio.get_running_loop()

    @property
    def has_lease(self) -> bool:
        return self._node.has_lease

    def on_persisted(self, order: int, errors: dict[str, str]) -> None:
        post(self._loop, self._tell, partial(self._node.on_persisted, order, errors))

    def on_repaired(self, view: int) -> None:
        post(self._loop, self._tell, partial(self._node.on_repaired, view))

    def fail(self, error: Exception) -> None:
        post(self._loop, self._shell.fail, error)

    def _tell(self, answer: Callable[[], None]) -> None:
        if self._shell.machine is self._node:
            self._shell.event(answer)
