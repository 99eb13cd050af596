from msgspec import msgpack

from matrix.model.settings import NodeSettings
from zht.view import Member, View


def member(name, address="", *, host=None, draining=False, has_part=True, incarnation=1):
    settings = NodeSettings(capacity=(), values_address=address, has_private_part=has_part)
    info = msgpack.encode(settings)
    return Member(name, incarnation, "", host or f"host-{name}", info, draining)


def view(number, *members):
    members = tuple(member(one) if isinstance(one, str) else one for one in members)
    return View(number, members, ((members[0].name,),), ((),), 2)
