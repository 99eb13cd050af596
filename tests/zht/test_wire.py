"""Whatever a holder of the key sends, a server goes on."""

import socket
from contextlib import closing
from random import Random

import pytest
import zmq
from msgspec import Raw, msgpack
from msgspec.structs import replace

import zht
from tests.conftest import PATIENCE_S, until
from tests.zht.nonsense import Nonsense
from tests.zht.servers import Servers
from tests.zht.sockets import MACHINE, Bare
from zht.messages import (
    MAX_BODY_BYTES,
    WIRE,
    Accept,
    AskView,
    Decided,
    Origin,
    Prepare,
    Reply,
    Request,
)
from zht.net import wire
from zht.table import TABLE, Insert

DEEP = b"\x91" * 1_000_000 + b"\x00"
"""From Python 3.14 on, only the size of the stack limits the depth."""
BAD_BYTES = {
    "empty": b"",
    "unused code": b"\xc1",
    "not a list": b"\x80",
    "deeply nested": DEEP,
    "deeply nested in an extra field": b"\x91\x93\xa6Lookup\xc4\x00" + DEEP,
    "deeply nested in a message": b"\x93\xa7AskView\x00" + DEEP,
    "a huge list that is not there": b"\xdd\xff\xff\xff\xff\x00",
    "huge bytes that are not there": b"\x91\x92\xa6Lookup\xc6\xff\xff\xff\xff",
    "not UTF-8": b"\x91\x92\xa2\xff\xfe\xc4\x00",
}


def reply_to(bare, request):
    bare.send(request)
    return until(lambda: bare.receive(Reply), "a reply")


def assert_serves(servers):
    servers.check()
    with servers.client() as client:
        for number in range(20):
            client.pipelined.insert(b"%d" % number, b"v")
        assert [client.lookup(b"%d" % number) for number in range(20)] == [b"v"] * 20


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    with closing(Servers(tmp_path_factory.mktemp("lone"))) as servers:
        servers.found(1, lease=PATIENCE_S)
        yield servers


def test_messages_are_bundled_and_come_back_whole():
    messages = [Request(1, number, 0, TABLE, bytes(300_000)) for number in range(10)]
    frames = [wire.unpack(7, frame) for frame in wire.pack(7, MACHINE, messages)]
    assert [len(bundle) for _, bundle in frames] == [4, 4, 2]
    assert [message for _, bundle in frames for message in bundle] == messages


def test_frames_for_another_cluster_or_wire_version_are_dropped():
    assert wire.unpack(0, msgpack.encode([WIRE, 0, MACHINE, []])) == (MACHINE, [])
    assert wire.unpack(0, msgpack.encode([WIRE, 1, MACHINE, []])) is None
    assert wire.unpack(0, msgpack.encode([WIRE + 1, 0, MACHINE, []])) is None


@pytest.mark.parametrize("bad", BAD_BYTES)
def test_bad_bytes_are_dropped_as_a_frame_or_message_and_refused_as_a_request(lone, bad):
    data = BAD_BYTES[bad]
    for frame in [data, msgpack.encode([WIRE, 0, MACHINE, [Raw(data)]])]:
        assert wire.unpack(0, frame) is None
    with Bare.with_key(lone) as bare:
        assert "malformed" in reply_to(bare, Request(1, 1, 0, TABLE, data)).refusal


def test_truncated_and_corrupted_frames_do_not_stop_a_server(lone, caplog):
    random = Random(1)
    request = Request(1, 1, 0, TABLE, msgpack.encode([Insert(b"key", b"value")]), floor=1)
    (whole,) = wire.pack(0, MACHINE, [request])
    with Bare.with_key(lone) as bare:
        for at in range(len(whole)):
            bare.socket.send(whole[:at])
            bare.socket.send_multipart([b"", whole[at:]])
            for _ in range(10):
                bare.socket.send(whole[:at] + random.randbytes(1) + whole[at + 1 :])
        bare.ask_for_view(lone)
    assert_serves(lone)
    assert not caplog.records


def test_an_oversized_request_is_refused(lone):
    body = msgpack.encode([Insert(bytes(MAX_BODY_BYTES), b"")])
    with Bare.with_key(lone) as bare:
        assert "a request may have" in reply_to(bare, Request(1, 1, 0, TABLE, body)).refusal


def test_an_oversized_frame_ends_only_its_connection(servers, monkeypatch):
    monkeypatch.setattr("zht.net.transport.MAX_FRAME_BYTES", 1 << 20)
    servers.found(1)
    with Bare.with_key(servers) as bare:
        assert bare.next_event() == zmq.EVENT_HANDSHAKE_SUCCEEDED
        bare.socket.send(bytes(2 << 20))
        assert bare.next_event() == zmq.EVENT_DISCONNECTED
    assert_serves(servers)


def test_bytes_that_are_not_zeromq_do_not_stop_a_server(lone):
    port = int(lone.addresses[0].rpartition(":")[2])
    for data in [b"GET / HTTP/1.0\r\n\r\n", b"\xff" * 100, Random(1).randbytes(1000)]:
        with socket.create_connection(("127.0.0.1", port)) as plain:
            plain.sendall(data)
    assert_serves(lone)


def test_a_server_hangs_up_on_strangers_when_they_grow_many(lone):
    with socket.create_server(("127.0.0.1", 0)) as first, Bare.with_key(lone) as bare:
        first.settimeout(PATIENCE_S)
        ports = [first.getsockname()[1], *(lone.hold_port() for _ in range(70))]
        strangers = [Origin("stranger", 1, f"tcp://127.0.0.1:{port}") for port in ports]
        bare.send(AskView(0), sender=strangers[0])
        with first.accept()[0] as connection:
            for stranger in strangers[1:]:
                bare.send(AskView(0), sender=stranger)
            # Shorter than ZeroMQ's own patience with a handshake, which would also hang up.
            connection.settimeout(25)
            while connection.recv(100):
                pass


@pytest.mark.parametrize("lie", ["fewer partitions", "the last view", "the last round"])
def test_a_silent_member_is_evicted_even_after_it_said_what_cannot_be_followed(servers, lie):
    peer = zht.Member("peer", 1, f"tcp://127.0.0.1:{servers.hold_port()}", "host")
    view = servers.found(1, partitions=3, others=[peer])
    smaller = replace(zht.first_view(view.members, partitions=1), number=2)
    lies = {
        "fewer partitions": Accept(1, (5, "peer", 1), smaller),
        "the last view": Decided(1, replace(view, number=2**64 - 1)),
        "the last round": Prepare(1, (2**64 - 1, "peer", 1)),
    }
    with Bare.with_key(servers) as bare:
        bare.send(lies[lie], sender=Origin("peer", 1, peer.address))
        until(lambda: "peer" not in bare.ask_for_view(servers).by_name, "the eviction")
        assert bare.ask_for_view(servers).partitions == 3


@pytest.mark.parametrize("seed", range(3))
def test_nonsense_from_strangers_leaves_the_table_serving(servers, seed, caplog):
    view = servers.found(2, partitions=3, lease=5.0)
    servers.client().insert(b"kept", b"v")
    nonsense = Nonsense(seed, view, [f"tcp://127.0.0.1:{servers.hold_port()}"])
    with Bare.with_key(servers) as bare:
        for _ in range(900):
            message = nonsense.message()
            # A holder of the key may announce a view or ask to join, and is believed.
            if not (isinstance(message, Decided) or getattr(message, "joining", None)):
                bare.send(message, sender=nonsense.stranger())
        bare.ask_for_view(servers)
    assert servers.client().lookup(b"kept") == b"v"
    assert_serves(servers)
    assert not caplog.records


@pytest.mark.parametrize("seed", range(12))
def test_nonsense_in_the_name_of_members_does_not_stop_a_server(servers, seed, caplog):
    peer = zht.Member("peer", 1, f"tcp://127.0.0.1:{servers.hold_port()}", "host")
    view = servers.found(1, partitions=3, others=[peer])
    nonsense = Nonsense(seed, view, [peer.address, servers.addresses[0]])
    with Bare.with_key(servers) as bare:
        for _ in range(15):
            for _ in range(20):
                member = nonsense.random.choice(nonsense.view.members)
                sender = Origin(member.name, member.incarnation, member.address)
                sender = nonsense.random.choice([sender, sender, nonsense.stranger()])
                bare.send(nonsense.message(), sender=sender)
            nonsense.view = bare.ask_for_view(servers)
    assert not caplog.records
