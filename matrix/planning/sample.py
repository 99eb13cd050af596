"""What history keeps of one run."""

from msgspec import Struct

SIZE = "input size"
"""The feature that every task may have. No `--feature` can be called that."""


class Sample(Struct, frozen=True, array_like=True, gc=False):
    """A successful run. These are stored: add fields at the end, with a default."""

    seconds: float
    features: dict[str, float] = {}
    task: int | None = None
    """The same for runs of the same command on the same input."""
    cpus: int = 1
    """Of all its ranks together."""
    node: str = ""
    """A node's name means another machine in each epoch, so no prediction uses it."""
    memory_bytes: int | None = None
    """For each rank."""
    host: str | None = None
    """None if the task ran on several hosts, or its host was not recorded."""
    cpu_model: str = ""
    ranks: int | None = None
    """None if they were not recorded."""
    weight: float = 1
    """How many of its job's runs it stands for. Long runs are kept more often than others."""
