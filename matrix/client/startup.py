"""The nodes that a command would start. `own_nodes` starts them, and takes far longer to load."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

from matrix.cluster.bootstrap.shape import Shape
from matrix.model.settings import ClusterSettings


@dataclass(frozen=True)
class Startup:
    """The nodes that a command starts, if it needs any."""

    shape: Shape = field(default_factory=Shape)
    settings: ClusterSettings = field(default_factory=lambda: ClusterSettings(is_temporary=True))
    """Of a cluster that they join, only the part that describes a pilot applies."""
    accept_loss: bool = False
    on_started: Callable[[list[int]], None] = lambda unfinished_jobs: None
    """Is called with no jobs if they have joined a cluster."""
    margin_s: float | None = None
    """How long before their allocation ends they leave, if not by default."""
    say: Callable[[str], None] = warnings.warn
    on_starting: Callable[[], None] = lambda: None
    """Is called when the waiting for others is over, and daemons are about to be spawned."""

    @property
    def has_cores(self) -> bool:
        return self.shape.cores != 0

    @property
    def uses_allocation(self) -> bool:
        from matrix.cluster.bootstrap.start import uses_allocation

        return uses_allocation(self.shape)

    @property
    def is_anchor(self) -> bool:
        """Its node only keeps the cluster up, for a client that could not outlive that."""
        return not (self.has_cores or self.settings.is_brief)

    @property
    def always_joins(self) -> bool:
        """Its nodes are wanted even if a cluster is up, and in no allocation."""
        return self.settings.idle_s is not None or self.is_anchor


BRIEF = Startup(Shape(nodes=1, cores=0, gpus=0), ClusterSettings(is_temporary=True, is_brief=True))
"""Only daemons write the table, so a command that finds none starts one while it writes."""
