"""Messages of the right types whose fields make no sense."""

import math
from random import Random
from typing import get_args

from msgspec import inspect, msgpack
from msgspec.structs import force_setattr, replace

from zht import first_view, table
from zht.messages import Message, Origin
from zht.view import Departure, Member, View

ODD_NUMBERS = [-(2**63), -1, 2**31, 2**32, 2**63 - 1, 2**64 - 1]
NOT_ADDRESSES = [
    "",
    "tcp://",
    "tcp://:",
    "tcp://\0",
    "route:",
    "route:zz",
    "route:00",
    "\N{SNOWMAN}",
]


class MessageFuzzer:
    """Draws often from what the table really has, so that messages get past the first checks."""

    def __init__(self, seed, view, addresses):
        self.random = Random(seed)
        self.view = view
        self._names = [*view.by_name, *view.by_name, "", "stranger", "\0"]
        self._addresses = [*addresses, *NOT_ADDRESSES]
        self._message_types = [inspect.type_info(info) for info in get_args(Message)]

    def message(self):
        message = self._draw(self.random.choice(self._message_types))
        return replace(message, view=self.view.number) if self._usually() else message

    def non_member(self):
        name = self.random.choice(["", "stranger", "\0", "x" * 100_000])
        return Origin(name, self._number(), self.random.choice(self._addresses))

    def _usually(self):
        return self.random.random() < 0.8

    def _number(self):
        return self.random.randrange(4) if self._usually() else self.random.choice(ODD_NUMBERS)

    def _bytes(self):
        operation = self.random.choice([table.Lookup(b"x"), table.Watch(b"x", None), ["Insert"]])
        request = msgpack.encode([operation] * self.random.randrange(3))
        return self.random.choice([b"", b"\0", self.random.randbytes(20), request, request[:-1]])

    def _member(self):
        name, address = self.random.choice(self._names), self.random.choice(self._addresses)
        return Member(name, self._number(), address, "host", b"", not self._usually())

    def _view(self):
        kept = [member for member in self.view.members if self._usually()]
        partitions = self.view.partitions if self._usually() else self.random.randint(1, 9)
        view = first_view([*kept, self._member()], partitions=partitions)
        view = replace(
            view,
            number=self.view.number + 1 if self._usually() else self._number(),
            departed=(Departure(self._member(), self._usually()),),
        )
        force_setattr(view, "wanted_copies", self._number())  # Even one that View would refuse.
        return view

    def _draw(self, info):
        choice = self.random.choice
        match info:
            case inspect.StructType() if info.cls is View:
                return self._view()
            case inspect.StructType() if info.cls is Member:
                return self._member()
            case inspect.StructType() | inspect.NamedTupleType():
                return info.cls(*(self._draw(field.type) for field in info.fields))
            case inspect.UnionType():
                return self._draw(choice(info.types))
            case inspect.TupleType():
                return tuple(map(self._draw, info.item_types))
            case inspect.VarTupleType() | inspect.ListType():
                return [self._draw(info.item_type) for _ in range(self.random.randrange(3))]
            case inspect.LiteralType():
                return choice(info.values)
            case inspect.IntType():
                return self._number()
            case inspect.FloatType():
                return choice([0.0, -1.0, 1e308, math.inf, -math.inf, math.nan])
            case inspect.StrType():
                return choice(self._names)
            case inspect.BytesType():
                return self._bytes()
            case inspect.BoolType():
                return choice([False, True])
            case inspect.NoneType():
                return None
        raise NotImplementedError(info)
