"""TCP connections between ranks, one for each direction in which a pair talks."""

import asyncio
import hmac
import os
import secrets
from collections import defaultdict
from typing import NamedTuple

BLOCK = memoryview(os.urandom(1 << 20))
"""What is sent and written. Nothing on the way can compress it."""
HANDSHAKE_S = 60.0
_SECRET_BYTES, _RANK_BYTES = 16, 4


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes
    """Only the ranks learn it, through PMI. Whoever connects must send it first."""

    def __str__(self) -> str:
        return f"{self.host},{self.port},{self.secret.hex()}"

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, port, secret = text.split(",")
        return cls(host, int(port), bytes.fromhex(secret))


class Mesh:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._secret = secrets.token_bytes(_SECRET_BYTES)
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._readers: defaultdict[int, asyncio.Future[asyncio.StreamReader]]
        self._readers = defaultdict(asyncio.Future)
        self._accepted: list[asyncio.StreamWriter] = []

    async def listen(self, host: str, backlog: int) -> Address:
        """Listen on `host` and no other address, and return where other ranks can connect."""
        self._server = await asyncio.start_server(
            self._accept, host, 0, backlog=backlog, limit=len(BLOCK)
        )
        host, port, *_ = self._server.sockets[0].getsockname()
        return Address(host, port, self._secret)

    async def connect(self, targets: dict[int, Address], sources: set[int]) -> None:
        """Connect to `targets`, wait for `sources` to connect, and then stop listening."""
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                for rank, address in targets.items():
                    _, writer = await asyncio.open_connection(address.host, address.port)
                    writer.write(address.secret + self._rank.to_bytes(_RANK_BYTES))
                    # So that `send` returns only when the kernel has taken every byte.
                    writer.transport.set_write_buffer_limits(0)
                    self._writers[rank] = writer
                for rank in sources:
                    await self._readers[rank]
        except TimeoutError:
            raise TimeoutError(f"the other ranks are not reached in {HANDSHAKE_S:g} s") from None
        finally:
            self._server.close()

    async def send(self, rank: int, size: int) -> int:
        writer, sent = self._writers[rank], 0
        while sent < size:
            writer.write(block := BLOCK[: size - sent])
            await writer.drain()
            sent += len(block)
        return sent

    async def receive(self, rank: int, size: int) -> int:
        reader, received = self._readers[rank].result(), 0
        while received < size:
            if not (block := await reader.read(size - received)):
                raise ConnectionError(f"rank {rank} hung up")
            received += len(block)
        return received

    def close(self) -> None:
        for writer in (*self._writers.values(), *self._accepted):
            writer.close()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                greeting = await reader.readexactly(_SECRET_BYTES + _RANK_BYTES)
        except (OSError, EOFError, asyncio.CancelledError):
            greeting = b""
        if hmac.compare_digest(greeting[:_SECRET_BYTES], self._secret):
            self._accepted.append(writer)
            self._readers[int.from_bytes(greeting[_SECRET_BYTES:])].set_result(reader)
        else:
            writer.close()
