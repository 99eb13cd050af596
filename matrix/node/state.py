"""Whether this node may take on tasks, which nearly every part of it has to know."""

from enum import Enum, auto


class Phase(Enum):
    """A node goes through these in order, and may skip any. The last to drain goes back to UP."""

    UP = auto()
    DRAINING = auto()
    """It hands its queued tasks to others, and lets the running ones finish."""
    LEAVING = auto()
    """It kills its tasks, and drains. From now on no attempt counts, even one that exits with 0."""
    STOPPING = auto()
    """As LEAVING, but it hands nothing over."""


class NodeState:
    """Only `Lifecycle` changes it."""

    def __init__(self) -> None:
        self.phase = Phase.UP
        self.may_launch = False
        """The node has a lease and a view that is in force, and is not stopping."""
        self.is_accepting = False
        """It also takes on new tasks: it is not draining, and has room for their results."""

    @property
    def is_stopping(self) -> bool:
        return self.phase is Phase.STOPPING or self.phase is Phase.LEAVING

    def enter(self, phase: Phase) -> None:
        self.phase = phase
        self.may_launch &= not self.is_stopping
        self.is_accepting = False

    def update(self, *, may_run: bool, has_room: bool) -> None:
        self.may_launch = may_run and not self.is_stopping
        self.is_accepting = may_run and has_room and self.phase is Phase.UP
