"""Only peers that have the key are served."""

import stat
from contextlib import suppress

import pytest
import zmq

import zht
from tests.zht.sockets import ASK_VIEW, REFUSED, RawSocket


def test_a_saved_key_is_private_and_never_overwritten(tmp_path):
    key = zht.Key.generate()
    key.save(tmp_path / "key")
    assert stat.S_IMODE((tmp_path / "key").stat().st_mode) == 0o600
    with pytest.raises(FileExistsError):
        zht.Key.generate().save(tmp_path / "key")
    assert zht.Key.load(tmp_path / "key") == key
    assert repr(key) == "Key()"


@pytest.mark.parametrize("content", [b"", b"short", b"a" * 45, b"\xff" * 40, b"#" * 40, b"," * 40])
def test_a_file_that_contains_no_key_is_named(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(ValueError, match="key does not hold a key"):
        zht.Key.load(tmp_path / "key")


def test_the_key_is_admitted(table):
    with RawSocket.with_key(table) as raw:
        assert raw.next_event() == zmq.EVENT_HANDSHAKE_SUCCEEDED
        assert len(raw.ask_for_view(table).members) == 3


@pytest.mark.parametrize("has", ["no key", "another key", "the public key", "it as its own"])
def test_whoever_lacks_the_secret_is_turned_away(table, has):
    ours, theirs = table.key, zht.Key.generate()
    keys = {
        "no key": (),
        "another key": (theirs.public, theirs.public, theirs.secret),
        "the public key": (ours.public, theirs.public, theirs.secret),
        "it as its own": (ours.public, ours.public, theirs.secret),
    }
    with RawSocket(table.addresses[0], *keys[has]) as raw:
        with suppress(zmq.Again):  # It may have been turned away already.
            raw.socket.send(ASK_VIEW, zmq.NOBLOCK)
        assert raw.next_event() & REFUSED
        assert not raw.socket.poll(0)
    assert table.client().lookup(b"k") is None


def test_a_client_with_another_key_is_told_so(table):
    with pytest.raises(zht.Unreachable, match="no server with this key"):
        zht.Client(table.addresses[0], zht.Key.generate(), timeout=0.2)
