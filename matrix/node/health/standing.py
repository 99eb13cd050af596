"""What health checks have found out about this node, for one group of tasks."""

from enum import Enum, auto


class Standing(Enum):
    """A node that is not HEALTHY for a group starts only samples of it, and steals none of it."""

    HEALTHY = auto()
    CHECKING = auto()
    EXCLUDED = auto()
    """Until the next view, when the nodes that could run the group may be gone."""
