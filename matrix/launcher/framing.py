"""Messages on a byte stream: a length, then that many bytes of MessagePack."""

from typing import Any, Generic, TypeVar, overload

from msgspec import msgpack

_PREFIX_BYTES = 4
_encode = msgpack.Encoder().encode

Message = TypeVar("Message")


def frame(message: object) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(_PREFIX_BYTES) + body


class Frames(Generic[Message]):
    """Decodes one direction of a stream, however its bytes are split up."""

    @overload
    def __init__(self, message_type: type[Message]) -> None: ...

    @overload
    def __init__(self: "Frames[Any]", message_type: object) -> None: ...

    def __init__(self, message_type: Any) -> None:
        """`message_type` is a message class or a union of tagged ones."""
        self._decode = msgpack.Decoder(message_type).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """The messages that `data` completes."""
        buffer = self._buffer
        buffer += data
        messages = []
        consumed = 0
        while (start := consumed + _PREFIX_BYTES) <= len(buffer):
            end = start + int.from_bytes(buffer[consumed:start])
            if end > len(buffer):
                break
            messages.append(self._decode(buffer[start:end]))
            consumed = end
        del buffer[:consumed]
        return messages
