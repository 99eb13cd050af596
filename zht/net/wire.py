"""Messages as bytes: the one place where they are encoded and decoded."""

from collections.abc import Iterable, Iterator

from msgspec import DecodeError, Raw, Struct, msgpack

from zht.messages import WIRE, Accept, Decided, Message, Origin, Prepare, Promise

MAX_FRAME_BYTES = 128 << 20
"""A peer that sends more is disconnected. The largest batch of writes is well below this."""
MALFORMED = (DecodeError, UnicodeDecodeError, RecursionError, MemoryError)
"""What decoding raises for bad bytes, which may nest deeply or declare a huge length."""
_BUNDLE_BYTES = 1 << 20
_MAX_COUNT = 1 << 62
_MAX_NAME = 255
"""A sender's name is stored and sent back, so it must not be able to fill a frame."""


class _WireFrame(Struct, array_like=True):
    wire: int
    cluster: int
    sender: Origin
    messages: list[Raw]


_encode = msgpack.Encoder().encode
_decode_frame = msgpack.Decoder(_WireFrame).decode
_decode_message = msgpack.Decoder(Message).decode


def pack(cluster: int, sender: Origin, messages: Iterable[Message]) -> Iterator[bytes]:
    """Bundle messages into few frames: sockets and encryption cost by the frame."""
    bundle: list[Raw] = []
    size = 0
    for message in messages:
        bundle.append(Raw(_encode(message)))
        size += len(bundle[-1])
        if size >= _BUNDLE_BYTES:
            yield _encode(_WireFrame(WIRE, cluster, sender, bundle))
            bundle, size = [], 0
    if bundle:
        yield _encode(_WireFrame(WIRE, cluster, sender, bundle))


def unpack(cluster: int, data: bytes) -> tuple[Origin, list[Message]] | None:
    """None if the frame is malformed, of another wire version, or for another cluster."""
    try:
        frame = _decode_frame(data)
        if (frame.wire, frame.cluster) != (WIRE, cluster) or len(frame.sender.name) > _MAX_NAME:
            return None
        messages = [_decode_message(raw) for raw in frame.messages]
    except MALFORMED:
        return None
    return (frame.sender, messages) if all(map(_counters_fit, messages)) else None


def _counters_fit(message: Message) -> bool:
    """A receiver increments rounds and view numbers, and the result must fit in 64 bits."""
    match message:
        case Decided(decided=view):
            return view.number < _MAX_COUNT
        case Promise(accepted=(_, view)) if view.number >= _MAX_COUNT:
            return False
        case Prepare() | Promise() | Accept():
            return message.ballot.round < _MAX_COUNT
    return True
