"""All that a node asks of its shell, which is a daemon or the simulator."""

from typing import NamedTuple

from matrix.model.launcher_messages import Order
from zht.replica import Ready


class Output(NamedTuple):
    table: Ready
    orders: list[tuple[int, list[Order]]]
    compact: bool
    has_stopped: bool
