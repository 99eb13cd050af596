import asyncio

import pytest

from matrix.replay.mesh import Mesh


async def test_only_a_caller_with_the_secret_is_heard_and_a_silent_one_delays_nobody():
    first, second = Mesh(0), Mesh(1)
    address = await first.listen("127.0.0.1", 8)
    await second.listen("127.0.0.1", 8)
    assert address.host == "127.0.0.1"
    _, silent = await asyncio.open_connection(address.host, address.port)
    answer, stranger = await asyncio.open_connection(address.host, address.port)
    stranger.write(bytes(len(address.secret)) + (1).to_bytes(4))
    assert await answer.read() == b""
    await asyncio.gather(first.connect({}, {1}), second.connect({0: address}, set()))
    size = 3_000_001
    assert await asyncio.gather(second.send(0, size), first.receive(1, size)) == [size, size]
    second.close()
    with pytest.raises(ConnectionError, match="rank 1 hung up"):
        await first.receive(1, 1)
    for each in (first, silent, stranger):
        each.close()
