"""All that a node asks of its shell, which is a daemon or the simulator."""

from msgspec import Struct

from matrix.model.events import Event
from matrix.model.launcher_messages import LauncherOrder
from matrix.model.values import ValueOrder
from matrix.planning.moldable.replan import PlanOrder
from zht.replica import Ready
from zht.view import View


class Exit(Struct, frozen=True):
    """The node has stopped or left for good."""


class Rejoin(Struct, frozen=True):
    """The node was evicted. End its launchers, and start a new incarnation with this."""

    view: View
    is_draining: bool
    without_lease_s: float


class Output(Struct, frozen=True):
    """The result of one turn."""

    table: Ready
    """Messages to send and writes to sync."""
    orders: dict[int, list[LauncherOrder]]
    """By launcher."""
    events: list[Event]
    """To append to the node's event file."""
    compact: bool
    """Whether to start compacting the store."""
    end: Exit | Rejoin | None
    """Set in the incarnation's last output."""
    silent_launchers: tuple[int, ...] = ()
    """To kill. The shell replaces them as it would any launcher that dies."""
    is_blocked: bool = False
    """This is from `settle_blocked`."""
    has_missed_stop: bool = False
    """The blocked turn was asked to stop, which only a whole turn can do."""
    value_orders: tuple[ValueOrder, ...] = ()
    search: PlanOrder | None = None
    """To run off the loop. The shell answers with `on_planned`, also if the search fails."""
