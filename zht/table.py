"""The built-in service: a hash table whose operations are linearizable per key."""

from msgspec import Struct, msgpack

from zht.errors import Refused
from zht.messages import MAX_BODY_BYTES
from zht.net.wire import MALFORMED
from zht.service import Partition, ServiceCall, Wait

TABLE = 1
MAX_ITEM_BYTES = 4 << 20
"""The largest key or value, also after appends."""


class _Operation(Struct, frozen=True, array_like=True, gc=False):
    key: bytes


class Lookup(_Operation, frozen=True, tag="Lookup"):
    pass


class Insert(_Operation, frozen=True, tag="Insert"):
    value: bytes


class Remove(_Operation, frozen=True, tag="Remove"):
    pass


class Append(_Operation, frozen=True, tag="Append"):
    value: bytes


class CompareSwap(_Operation, frozen=True, tag="CompareSwap"):
    expected: bytes | None
    value: bytes | None


class Watch(_Operation, frozen=True, tag="Watch"):
    seen: bytes | None


class Refusal(Struct, frozen=True, array_like=True):
    reason: str


Operation = Lookup | Insert | Remove | Append | CompareSwap
Result = bytes | bool | Refusal | None

_requests = msgpack.Decoder(list[Operation | Watch])
results = msgpack.Decoder(list[Result])


class TableService:
    """A request is a list of operations, or a lone Watch.

    To keep the answer small, only the first few operations may run. The caller resends the rest.
    """

    def on_gain(self, partition: Partition) -> None:
        pass

    def on_loss(self, partition: Partition) -> None:
        pass

    def on_call(self, partition: Partition, call: ServiceCall) -> bytes | Wait:
        # A larger request's batch could outgrow a frame, miss the backups and block the partition.
        if len(call.body) > MAX_BODY_BYTES:
            raise Refused(f"a request may have {MAX_BODY_BYTES} bytes, not {len(call.body)}")
        try:
            operations = _requests.decode(call.body)
        except MALFORMED as error:
            raise Refused(f"malformed request: {error}") from error
        match operations:
            case [Watch(key, seen)] if partition.get(key) == seen:
                return Wait(key)
        answers: list[Result] = []
        size = 0
        for operation in operations:
            answer, cost = _apply(partition, operation)
            answers.append(answer)
            if (size := size + cost) > MAX_ITEM_BYTES:
                break
        return msgpack.encode(answers)


def _apply(partition: Partition, operation: Operation | Watch) -> tuple[Result, int]:
    """The operation's result, and the bytes that it adds to the answer or to the batch."""
    key = operation.key
    match operation:
        case Lookup() | Watch():
            found = partition.get(key)
            return found, len(found or b"")
        case Insert():
            return _set(partition, key, operation.value, None)
        case Remove():
            return _set(partition, key, None, partition.get(key) is not None)
        case Append():
            return _set(partition, key, (partition.get(key) or b"") + operation.value, None)
        case CompareSwap():
            if partition.get(key) != operation.expected:
                return False, 0
            return _set(partition, key, operation.value, True)


def _set(partition: Partition, key: bytes, value: bytes | None, done: Result) -> tuple[Result, int]:
    size = len(value or b"")
    if size > MAX_ITEM_BYTES:
        return Refusal(f"a value may have {MAX_ITEM_BYTES} bytes, not {size}"), 0
    if value is None:
        partition.remove(key)
    else:
        partition.put(key, value)
    partition.wake(key)
    return done, size
