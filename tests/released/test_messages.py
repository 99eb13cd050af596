"""The wire and the stored records are still those of the release.

format-1.txt has the bytes that the released commit wrote for each value in samples.py. Never
rewrite it. The reference `msgpack` package decodes both sides, so msgspec is not its own judge.
"""

import json
from functools import partial
from pathlib import Path
from typing import get_args

import msgpack
import msgspec
import pytest

from matrix.model.node_requests import NodeRequest
from matrix.model.peer_messages import AnyPeerMessage
from matrix.model.requests import HomeRequest
from tests.released.samples import IN_JSON, IN_MESSAGEPACK
from zht.messages import Message
from zht.net import wire

RELEASED = {
    (encoding, name): bytes.fromhex(data)
    for line in Path(__file__).with_name("format-1.txt").read_text().splitlines()
    for encoding, name, data in [line.split()]
}
unpack = partial(msgpack.unpackb, strict_map_key=False)
ENCODINGS = {
    "msgpack": (IN_MESSAGEPACK, msgspec.msgpack, unpack),
    "json": (IN_JSON, msgspec.json, json.loads),
}
UNION_OF = {
    member: union
    for union in (Message, AnyPeerMessage, HomeRequest, NodeRequest)
    for member in get_args(union)
}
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


def test_a_frame_is_as_released():
    sender, *messages = (IN_MESSAGEPACK[f"messages.{n}"] for n in ("Origin", "Ping", "Reply"))
    released = RELEASED["frame", "wire._Frame"]
    [frame] = wire.pack(7, sender, messages)
    assert as_far_as_released(unpack(frame), unpack(released)) == unpack(released)
    assert wire.unpack(7, released) == (sender, messages)
    assert [message[0] for message in unpack(released)[3]] == ["Ping", "Reply"]
