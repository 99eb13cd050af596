"""Prints format-N.txt: samples of each record and message, made from the types of their fields.

A line has an encoding, a class, a sample's bytes, and its fields as JSON. A class's first sample
has its defaults. The others take each alternative of its fields in turn, and give every field
another value, so two that change places are noticed.
"""

import json
import math
import pkgutil
from enum import Enum
from importlib import import_module
from itertools import count

import msgspec
from msgspec import Struct, inspect
from msgspec.structs import replace

import matrix.model
from matrix.daemon.epoch import Epoch
from tests.released.samples import VIEW
from zht.view import View

MODEL = {found.name for found in pkgutil.iter_modules(matrix.model.__path__, "matrix.model.")}
MODULES = {
    "msgpack": [
        # Those two serve a daemon and its own launchers and threads.
        *sorted(MODEL - {"matrix.model.launcher_messages", "matrix.model.values"}),
        "matrix.daemon.values.messages",
        "matrix.futures.wire",
        "matrix.launcher.mpi.call_protocol",
        "matrix.launcher.mpi.piece_messages",
        "matrix.launcher.workers.protocol",
        "matrix.planning.sample",
        "zht.membership.paxos",
        "zht.messages",
        "zht.replication.service_host",
        "zht.table",
        "zht.view",
    ],
    "json": [
        "matrix.daemon.disk_stores",
        "matrix.daemon.epoch",
        "matrix.daemon.handshake",
        "matrix.daemon.heartbeat",
        "matrix.daemon.part",
        "matrix.model.events",
        "matrix.model.settings",
        "matrix.replay.plan",
        "zht.view",
    ],
}
"""They have the records and messages that another release may read. Inner ones count too."""


def described(value, *, with_defaults=True):
    """As plain data, under the code's names. Inner records leave out their defaults."""
    if isinstance(value, Struct):
        return {
            field.name: described(getattr(value, field.name), with_defaults=False)
            for field in msgspec.structs.fields(value)
            if with_defaults or getattr(value, field.name) != default_of(field)
        }
    if isinstance(value, Enum):
        return value.name
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {str(key): described(one, with_defaults=False) for key, one in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [described(one, with_defaults=False) for one in value]
    return value.decode() if isinstance(value, bytes | bytearray) else value


def default_of(field):
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()


def parts_of(kind):
    """The types that a container or a union is made of."""
    parts = [getattr(kind, name, None) for name in ("item_type", "key_type", "value_type", "type")]
    parts += [*getattr(kind, "item_types", ()), *getattr(kind, "types", ())]
    return [part for part in parts if part is not None]


def alternatives(kind):
    match kind:
        case inspect.UnionType():
            return [one for part in kind.types for one in alternatives(part)]
        case inspect.LiteralType():
            return list(kind.values)
        case inspect.EnumType():
            return list(kind.cls)
    return [kind]


def turns_for(kind):
    """How many samples it takes to have each alternative once."""
    return max([len(alternatives(kind)), *map(turns_for, parts_of(kind))])


class Sampler:
    def __init__(self, turn):
        self._turn = turn
        self._numbers, self._flags = count(1), count(1)

    def record(self, kind, *, is_whole):
        if kind.cls is View:  # It checks that its fields agree.
            return replace(VIEW, failovers=(4,)) if is_whole else VIEW
        fields = [field for field in kind.fields if is_whole or field.required]
        return kind.cls(**{field.name: self._value(field.type) for field in fields})

    def _value(self, kind):
        choices, number = alternatives(kind), next(self._numbers)
        match kind := choices[self._turn % len(choices)]:
            case inspect.StructType() | inspect.NamedTupleType():
                return self.record(kind, is_whole=False)
            case inspect.NoneType():
                return None
            case inspect.BoolType():
                return bool(next(self._flags) >> self._turn & 1)
            case inspect.IntType():
                return min(max(number, kind.ge or 0), kind.le or math.inf)
            case inspect.FloatType():
                return number + 0.5
            case inspect.StrType():
                return f"s-{number}"
            case inspect.BytesType():
                return b"b%d" % number
            case inspect.ByteArrayType():
                return bytearray(b"b%d" % number)
            case inspect.TupleType():
                return tuple(map(self._value, kind.item_types))
            case inspect.DictType():
                return {self._value(kind.key_type): self._value(kind.value_type)}
            case inspect.CollectionType():
                containers = {inspect.ListType: list, inspect.VarTupleType: tuple}
                return containers.get(type(kind), frozenset)([self._value(kind.item_type)])
            case inspect.Type():
                raise NotImplementedError(f"a sample of {kind}")
        return kind


def records_in(modules):
    waiting = [
        inspect.type_info(thing)
        for module in modules
        for thing in vars(import_module(module)).values()
        if isinstance(thing, type) and issubclass(thing, Struct) and thing.__module__ == module
        if not thing.__subclasses__() and thing is not Epoch  # That is a folder, and no record.
    ]
    found = {}
    while waiting:
        kind = waiting.pop()
        if isinstance(kind, inspect.StructType):
            if (name := f"{kind.cls.__module__}.{kind.cls.__name__}") in found:
                continue
            found[name] = kind
        waiting += parts_of(kind) + [field.type for field in getattr(kind, "fields", ())]
    return sorted(found.items())


def lines():
    for encoding, modules in MODULES.items():
        codec = getattr(msgspec, encoding)
        for name, kind in records_in(modules):
            flags = sum(isinstance(field.type, inspect.BoolType) for field in kind.fields)
            turns = max(1, flags.bit_length(), *(turns_for(field.type) for field in kind.fields))
            samples = [Sampler(0).record(kind, is_whole=False)]
            samples += [Sampler(turn).record(kind, is_whole=True) for turn in range(turns)]
            for sample in samples:
                data = codec.encode(sample)
                read = codec.decode(data, type=kind.cls)
                assert read == sample
                fields = json.dumps(described(read), separators=(",", ":"))
                yield f"{encoding} {name} {data.hex()} {fields}"


if __name__ == "__main__":
    print(*dict.fromkeys(lines()), sep="\n")
