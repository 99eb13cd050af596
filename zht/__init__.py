"""ZHT: a replicated zero-hop hash table."""

from zht.client.blocking import Client
from zht.errors import Refused, Unreachable
from zht.keys import Key
from zht.membership.placement import first_view
from zht.server import Server
from zht.view import Member, View

__all__ = ["Client", "Key", "Member", "Refused", "Server", "Unreachable", "View", "first_view"]
