"""Whatever a peer with the key sends, a server goes on."""

import socket
from contextlib import closing
from random import Random

import pytest
import zmq
from msgspec import Raw, msgpack
from msgspec.structs import replace

import zht
from tests.conftest import PATIENCE_S, until
from tests.zht.fuzz import MessageFuzzer
from tests.zht.servers import Servers
from tests.zht.sockets import CLIENT, RawSocket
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


def reply_to(raw, request):
    raw.send(request)
    return until(lambda: raw.receive(Reply), "a reply")


def assert_serves(servers):
    servers.check()
    with servers.client() as client:
        for number in range(20):
            client.pipelined.insert(b"%d" % number, b"v")
        assert [client.lookup(b"%d" % number) for number in range(20)] == [b"v"] * 20


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    with closing(Servers(tmp_path_factory.mktemp("single"))) as servers:
        servers.bootstrap(1, lease=PATIENCE_S)
        yield servers


def test_messages_are_bundled_and_come_back_whole():
    messages = [Request(1, number, 0, TABLE, bytes(300_000)) for number in range(10)]
    frames = [wire.unpack(7, frame) for frame in wire.pack(7, CLIENT, messages)]
    assert [len(bundle) for _, bundle in frames] == [4, 4, 2]
    assert [message for _, bundle in frames for message in bundle] == messages


def test_frames_for_another_cluster_or_wire_version_are_dropped():
    assert wire.unpack(0, msgpack.encode([WIRE, 0, CLIENT, []])) == (CLIENT, [])
    assert wire.unpack(0, msgpack.encode([WIRE, 1, CLIENT, []])) is None
    assert wire.unpack(0, msgpack.encode([WIRE + 1, 0, CLIENT, []])) is None


@pytest.mark.parametrize("bad", BAD_BYTES)
def test_bad_bytes_are_dropped_as_a_frame_or_message_and_refused_as_a_request(single, bad):
    data = BAD_BYTES[bad]
    for frame in [data, msgpack.encode([WIRE, 0, CLIENT, [Raw(data)]])]:
        assert wire.unpack(0, frame) is None
    with RawSocket.with_key(single) as raw:
        assert "malformed" in reply_to(raw, Request(1, 1, 0, TABLE, data)).refusal


def test_truncated_and_corrupted_frames_do_not_stop_a_server(single, caplog):
    random = Random(1)
    request = Request(1, 1, 0, TABLE, msgpack.encode([Insert(b"key", b"value")]), floor=1)
    (whole,) = wire.pack(0, CLIENT, [request])
    with RawSocket.with_key(single) as raw:
        for at in range(len(whole)):
            raw.socket.send(whole[:at])
            raw.socket.send_multipart([b"", whole[at:]])
            for _ in range(10):
                raw.socket.send(whole[:at] + random.randbytes(1) + whole[at + 1 :])
        raw.ask_for_view(single)
    assert_serves(single)
    assert not caplog.records


def test_an_oversized_request_is_refused(single):
    body = msgpack.encode([Insert(bytes(MAX_BODY_BYTES), b"")])
    with RawSocket.with_key(single) as raw:
        assert "a request may have" in reply_to(raw, Request(1, 1, 0, TABLE, body)).refusal


def test_an_oversized_frame_ends_only_its_connection(servers, monkeypatch):
    monkeypatch.setattr("zht.net.transport.MAX_FRAME_BYTES", 1 << 20)
    servers.bootstrap(1)
    with RawSocket.with_key(servers) as raw:
        assert raw.next_event() == zmq.EVENT_HANDSHAKE_SUCCEEDED
        raw.socket.send(bytes(2 << 20))
        assert raw.next_event() == zmq.EVENT_DISCONNECTED
    assert_serves(servers)


def test_bytes_that_are_not_zeromq_do_not_stop_a_server(single):
    port = int(single.addresses[0].rpartition(":")[2])
    for data in [b"GET / HTTP/1.0\r\n\r\n", b"\xff" * 100, Random(1).randbytes(1000)]:
        with socket.create_connection(("127.0.0.1", port)) as plain:
            plain.sendall(data)
    assert_serves(single)


def test_a_server_disconnects_from_non_members_when_there_are_too_many(single):
    with socket.create_server(("127.0.0.1", 0)) as first, RawSocket.with_key(single) as raw:
        first.settimeout(PATIENCE_S)
        ports = [first.getsockname()[1], *(single.reserve_port() for _ in range(70))]
        non_members = [Origin("stranger", 1, f"tcp://127.0.0.1:{port}") for port in ports]
        raw.send(AskView(0), sender=non_members[0])
        with first.accept()[0] as connection:
            for non_member in non_members[1:]:
                raw.send(AskView(0), sender=non_member)
            # Shorter than ZeroMQ's own handshake timeout, which would also disconnect.
            connection.settimeout(25)
            while connection.recv(100):
                pass


@pytest.mark.parametrize("bad", ["fewer partitions", "the last view", "the last round"])
def test_a_silent_member_is_evicted_even_after_it_said_what_cannot_be_followed(servers, bad):
    peer = zht.Member("peer", 1, f"tcp://127.0.0.1:{servers.reserve_port()}", "host")
    view = servers.bootstrap(1, partitions=3, others=[peer])
    smaller = replace(zht.first_view(view.members, partitions=1), number=2)
    messages = {
        "fewer partitions": Accept(1, (5, "peer", 1), smaller),
        "the last view": Decided(1, replace(view, number=2**64 - 1)),
        "the last round": Prepare(1, (2**64 - 1, "peer", 1)),
    }
    with RawSocket.with_key(servers) as raw:
        raw.send(messages[bad], sender=Origin("peer", 1, peer.address))
        until(lambda: "peer" not in raw.ask_for_view(servers).by_name, "the eviction")
        assert raw.ask_for_view(servers).partitions == 3


@pytest.mark.parametrize("seed", range(3))
def test_fuzzed_messages_from_non_members_leave_the_table_serving(servers, seed, caplog):
    view = servers.bootstrap(2, partitions=3, lease=5.0)
    servers.client().insert(b"kept", b"v")
    fuzzer = MessageFuzzer(seed, view, [f"tcp://127.0.0.1:{servers.reserve_port()}"])
    with RawSocket.with_key(servers) as raw:
        for _ in range(900):
            message = fuzzer.message()
            # A peer with the key may announce a view or ask to join, and is believed.
            if not (isinstance(message, Decided) or getattr(message, "joining", None)):
                raw.send(message, sender=fuzzer.non_member())
        raw.ask_for_view(servers)
    assert servers.client().lookup(b"kept") == b"v"
    assert_serves(servers)
    assert not caplog.records


@pytest.mark.parametrize("seed", range(12))
def test_fuzzed_messages_in_the_name_of_members_do_not_stop_a_server(servers, seed, caplog):
    peer = zht.Member("peer", 1, f"tcp://127.0.0.1:{servers.reserve_port()}", "host")
    view = servers.bootstrap(1, partitions=3, others=[peer])
    fuzzer = MessageFuzzer(seed, view, [peer.address, servers.addresses[0]])
    with RawSocket.with_key(servers) as raw:
        for _ in range(15):
            for _ in range(20):
                member = fuzzer.random.choice(fuzzer.view.members)
                sender = Origin(member.name, member.incarnation, member.address)
                sender = fuzzer.random.choice([sender, sender, fuzzer.non_member()])
                raw.send(fuzzer.message(), sender=sender)
            fuzzer.view = raw.ask_for_view(servers)
    assert not caplog.records
