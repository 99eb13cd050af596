"""Real servers on loopback, on an event loop of their own."""

import asyncio
import socket
import threading
from contextlib import ExitStack

import zht
from tests.conftest import PATIENCE_S, until

LEASE_S = 0.6


class Servers:
    """Each server has a number, which names its store."""

    def __init__(self, directory):
        self.directory = directory
        self.key = zht.Key.generate()
        self.addresses = {}
        self._tasks = {}
        self._cleanup = ExitStack()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def bootstrap(self, count, *, partitions=8, lease=LEASE_S, others=()):
        servers = [self._run(self._open(number, lease)) for number in range(count)]
        members = [*(server.member for server in servers), *others]
        view = zht.first_view(members, partitions=partitions)
        for number, server in enumerate(servers):
            self._run(self._serve(number, server, view))
        return view

    def start(self, number, view=None):
        server = self._run(self._open(number, LEASE_S))
        self._run(self._serve(number, server, view))
        return server.member

    def stop(self, *numbers):
        """Raises whatever had stopped one of them earlier."""
        self._run(self._stop([self._tasks.pop(number) for number in numbers]))

    def client(self, timeout=PATIENCE_S):
        addresses = [self.addresses[number] for number in self._tasks]
        return self._cleanup.enter_context(zht.Client(addresses, self.key, timeout=timeout))

    def reserve_port(self):
        """A port that no other process can get, though a server may listen on it."""
        reserving = self._cleanup.enter_context(socket.socket())
        reserving.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserving.bind(("127.0.0.1", 0))
        return reserving.getsockname()[1]

    def check(self):
        for task in self._tasks.values():
            assert not task.done(), task.result()

    def close(self):
        with self._cleanup:
            try:
                self.stop(*self._tasks)
            finally:
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE_S)

    async def _open(self, number, lease):
        port = None if number in self.addresses else self.reserve_port()
        server = zht.Server(self.directory / str(number), self.key, port=port, lease=lease)
        assert self.addresses.setdefault(number, server.address) == server.address
        return server

    async def _serve(self, number, server, view):
        self._tasks[number] = asyncio.create_task(server.serve(view))

    async def _stop(self, tasks):
        for task in tasks:
            task.cancel()
        for ending in await asyncio.gather(*tasks, return_exceptions=True):
            if not isinstance(ending, asyncio.CancelledError):
                raise ending


def settled(client, members):
    """Wait for a view of so many members, in which every partition is where it belongs."""

    def view():
        client.lookup(b"")
        seen = client.view
        is_settled = len(seen.members) == members and seen.is_protected and not any(seen.learners)
        return is_settled and seen

    return until(view, f"{members} servers with all their copies")
