"""Servers that are lost, restart and join."""

import asyncio
import shutil
import socket

import pytest

import zht
from novht import StoreError
from tests.conftest import PATIENCE_S
from tests.zht.servers import settled

KEYS = [b"%d" % number for number in range(100)]
UNENCRYPTED_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x01NULL").ljust(64, b"\0")
"""What another program's ZeroMQ socket says first."""


def append_to_all(client, value):
    return [client.pipelined.append(key, value) for key in KEYS]


def wait_for(futures):
    return [future.result() for future in futures]


def values(client):
    return set(wait_for([client.pipelined.lookup(key) for key in KEYS]))


@pytest.mark.parametrize("lost", [0, 2])
def test_losing_a_server_and_its_disk_neither_loses_nor_repeats_a_write(servers, lost):
    servers.bootstrap(3)
    client = servers.client()
    wait_for(append_to_all(client, b"a"))
    in_flight = append_to_all(client, b"b")
    servers.stop(lost)
    shutil.rmtree(servers.directory / str(lost))
    wait_for(in_flight + append_to_all(client, b"c"))
    settled(client, 2)
    assert values(client) == {b"abc"}


def test_a_server_restarts_on_its_old_address_and_catches_up(servers):
    first = servers.bootstrap(3)
    # Names are random, and so is placement: some servers are primary of no partition.
    primary = first.members.index(first.primary(0))
    client = servers.client()
    wait_for(append_to_all(client, b"a"))
    servers.stop(primary)
    wait_for(append_to_all(client, b"b"))
    settled(client, 2)
    servers.start(primary)
    assert settled(client, 3).copies == first.copies
    assert values(client) == {b"ab"}


def test_all_servers_restart_and_a_waiting_client_goes_on(servers):
    servers.bootstrap(3)
    client = servers.client()
    wait_for(append_to_all(client, b"a"))
    servers.stop(0, 1, 2)
    waiting = append_to_all(client, b"b")
    for number in range(3):
        servers.start(number)
    wait_for(waiting)
    assert values(servers.client()) == {b"ab"}


def test_bootstrapping_again_on_the_same_stores_keeps_the_data(servers):
    servers.bootstrap(1)
    wait_for(append_to_all(servers.client(), b"a"))
    servers.stop(0)
    servers.bootstrap(1, others=[zht.Member("other", 1, "", "host")])
    client = servers.client()
    assert values(client) == {b"a"}
    assert "other" not in repr(client.view)


def test_servers_join_with_a_clients_view_and_can_then_replace_the_first_server(servers):
    servers.bootstrap(1)
    client = servers.client()
    wait_for(append_to_all(client, b"a"))
    servers.start(1, client.view)
    in_flight = append_to_all(client, b"b")
    servers.start(2, client.view)
    wait_for(in_flight)
    settled(client, 3)
    servers.stop(0)
    assert values(client) == {b"ab"}


def test_a_client_reconnects_after_something_else_answered_on_its_servers_port(servers):
    servers.bootstrap(1)
    client = servers.client()
    servers.stop(0)
    port = int(servers.addresses[0].rpartition(":")[2])
    with socket.create_server(("127.0.0.1", port)) as other, other.accept()[0] as connection:
        connection.sendall(UNENCRYPTED_GREETING)
        while connection.recv(100):
            pass
    servers.start(0)
    assert client.lookup(b"k") is None


async def test_a_new_store_needs_a_view(tmp_path):
    key = zht.Key.generate()
    with pytest.raises(ValueError, match="first_view"):
        await zht.Server(tmp_path, key).serve()


async def test_a_view_of_another_table_is_refused(servers):
    servers.bootstrap(1, partitions=8)
    servers.client().insert(b"k", b"v")
    servers.stop(0)
    server = zht.Server(servers.directory / "0", servers.key)
    with pytest.raises(ValueError, match="8 partitions, not 16"):
        await server.serve(zht.first_view([server.member], partitions=16))


async def test_a_store_or_port_in_use_is_refused_until_its_server_closes(servers, tmp_path):
    port = servers.reserve_port()
    first = zht.Server(tmp_path / "a", servers.key, host="localhost", port=port)
    with pytest.raises(StoreError, match="lock"):
        zht.Server(tmp_path / "a", servers.key)
    with pytest.raises(OSError, match=f"cannot listen on 127.0.0.1:{port}"):
        zht.Server(tmp_path / "b", servers.key, port=port)
    first.close()
    zht.Server(tmp_path / "b", servers.key, port=port).close()
    with pytest.raises(ValueError, match="serves once"):
        await first.serve()


async def test_closing_a_server_ends_its_serving(servers, tmp_path):
    server = zht.Server(tmp_path, servers.key, port=servers.reserve_port())
    serving = asyncio.create_task(server.serve(zht.first_view([server.member], partitions=1)))
    client = await asyncio.to_thread(zht.Client, server.address, servers.key, timeout=PATIENCE_S)
    client.close()
    server.close()
    await asyncio.wait([serving])
    assert serving.cancelled()
    zht.Server(tmp_path, servers.key).close()


@pytest.mark.parametrize(
    "options", [{"host": "0.0.0.0"}, {"host": "*"}, {"port": -1}, {"lease": 0}]
)
async def test_options_that_cannot_work_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        zht.Server(tmp_path, zht.Key.generate(), **options)
