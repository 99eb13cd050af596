"""The wire and the stored records are still those of each release.

format-1.txt has the bytes that the first release wrote for each value in samples.py. Later formats
have the values beside their bytes, as records.py prints them. If you rename a class or a field,
rename it in those values too, and never touch the bytes. The reference `msgpack` package decodes
both sides, so msgspec is not its own judge.
"""

import json
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import get_args

import msgpack
import msgspec
import pytest

from matrix.daemon.epoch import FORMAT
from matrix.daemon.values.messages import ValueAnswer, ValueRequest
from matrix.futures.wire import Reference
from matrix.launcher.mpi.piece_messages import PieceMessage
from matrix.model.events import Event
from matrix.model.node_requests import NodeRequest
from matrix.model.peer_messages import AnyPeerMessage
from matrix.model.requests import HomeRequest
from tests.released.records import described
from tests.released.samples import IN_JSON, IN_MESSAGEPACK
from zht.messages import Message
from zht.net import wire

RELEASED = {
    (encoding, name): bytes.fromhex(data)
    for line in Path(__file__).with_name("format-1.txt").read_text().splitlines()
    for encoding, name, data in [line.split()]
}
unpack = partial(
    msgpack.unpackb,
    strict_map_key=False,
    # A key may be a list.
    object_pairs_hook=lambda pairs: {repr(key): value for key, value in pairs},
)
ENCODINGS = {
    "msgpack": (IN_MESSAGEPACK, msgspec.msgpack, unpack),
    "json": (IN_JSON, msgspec.json, json.loads),
}
UNIONS = (Message, AnyPeerMessage, HomeRequest, NodeRequest, PieceMessage, Event, Reference)
UNION_OF = {one: union for union in (*UNIONS, ValueRequest, ValueAnswer) for one in get_args(union)}
each_sample = pytest.mark.parametrize(
    ("encoding", "name"), [key for key in RELEASED if key[0] in ENCODINGS]
)


def as_far_as_released(now, released):
    """Without the fields that were added at the end of a record, which the release skips."""
    if isinstance(now, list) and isinstance(released, list):
        return list(map(as_far_as_released, now, released))
    if isinstance(now, dict) and isinstance(released, dict):
        return {key: as_far_as_released(now[key], released[key]) for key in released if key in now}
    return now


@each_sample
def test_we_read_what_the_release_wrote(encoding, name):
    samples, codec, _ = ENCODINGS[encoding]
    expected = type(samples[name])
    read = codec.decode(RELEASED[encoding, name], type=UNION_OF.get(expected, expected))
    assert read == samples[name]


@each_sample
def test_we_write_what_the_release_wrote(encoding, name):
    samples, codec, reference = ENCODINGS[encoding]
    released = reference(RELEASED[encoding, name])
    assert as_far_as_released(reference(codec.encode(samples[name])), released) == released


@pytest.mark.parametrize("number", range(2, FORMAT + 1))
def test_we_read_and_write_what_a_later_release_wrote(number):
    lines = Path(__file__).with_name(f"format-{number}.txt").read_text().splitlines()
    assert lines
    for encoding, name, data, fields in (line.split(maxsplit=3) for line in lines):
        _, codec, reference = ENCODINGS[encoding]
        expected, data, fields = resolve_name(name), bytes.fromhex(data), json.loads(fields)
        read = codec.decode(data, type=UNION_OF.get(expected, expected))
        assert (type(read), as_far_as_released(described(read), fields)) == (expected, fields)
        released = reference(data)
        assert as_far_as_released(reference(codec.encode(read)), released) == released, name


def test_a_frame_is_as_released():
    sender, *messages = (IN_MESSAGEPACK[f"messages.{n}"] for n in ("Origin", "Ping", "Reply"))
    released = RELEASED["frame", "wire._Frame"]
    [frame] = wire.pack(7, sender, messages)
    assert as_far_as_released(unpack(frame), unpack(released)) == unpack(released)
    assert wire.unpack(7, released) == (sender, messages)
    assert [message[0] for message in unpack(released)[3]] == ["Ping", "Reply"]
