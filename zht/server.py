"""One node of a table: what users of zht run."""

import asyncio
import math
import os
import socket
from typing import Any

from zht.effects import Timing
from zht.engine import Engine
from zht.keys import Key
from zht.view import Member, View


class Server:
    """Opens its store and listens at once, on the running event loop; `serve` does the rest.

    By default it listens on the port that its store last had, where the others look for it; a new
    store takes a free one. A server that is silent for `lease` seconds is replaced.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        key: Key,
        *,
        host: str = "127.0.0.1",
        port: int | None = None,
        lease: float = 5.0,
    ) -> None:
        if host == "*" or (host := socket.gethostbyname(host)) == "0.0.0.0":
            raise ValueError("host must be the one address at which others reach this server")
        if not 0 < lease < math.inf:
            raise ValueError(f"lease must be a positive number of seconds, not {lease}")
        self._path = path
        timing = Timing(lease, resend_s=min(Timing().resend_s, lease / 5))
        self._engine = Engine(path, key, host=host, port=port, timing=timing)
        self._serving: asyncio.Task[Any] | None = None
        self._is_closed = False

    @property
    def member(self) -> Member:
        """What `first_view` needs to know of this server."""
        return self._engine.member

    @property
    def address(self) -> str:
        return self.member.address

    async def serve(self, view: View | None = None) -> None:
        """Serve until cancelled, then close. A server that `view` does not list joins the table.

        A server that has served before needs no view: it continues from the one in its store.
        """
        if self._is_closed or self._serving is not None:
            raise ValueError("a Server serves once: make another on the same store")
        self._serving = asyncio.current_task()
        try:
            view = self._starting_view(view)
            while True:
                replica = self._engine.replica(view)
                await self._engine.run(replica, replica.start, self._engine.perform)
                view = replica.view
                await self._engine.reincarnate()
        finally:
            self._serving = None
            self.close()

    def close(self) -> None:
        """Release the store and the port. While serving, cancel `serve`, which releases them."""
        if self._serving is not None:
            self._serving.cancel()
        elif not self._is_closed:
            self._is_closed = True
            self._engine.close()

    def _starting_view(self, given: View | None) -> View:
        stored = self._engine.stored_view()
        if given is None or stored is None:
            if view := given or stored:
                return view
            raise ValueError(
                f"{self._path} is a new store: give it first_view() or a Client's view"
            )
        if given.partitions != stored.partitions:
            raise ValueError(
                f"{self._path} belongs to a table of {stored.partitions} partitions, "
                f"not {given.partitions}"
            )
        # A first view that was computed anew must not replace the one that the data follows.
        return given if given.number > stored.number else stored
