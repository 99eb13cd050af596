"""What a process inherits from its parent, besides its environment and directory."""

from typing import Annotated

from msgspec import Meta, Struct

UNLIMITED = (1 << 63) - 1

Limit = Annotated[int, Meta(ge=0, le=UNLIMITED)]
Signals = tuple[Annotated[int, Meta(ge=1, le=64)], ...]


class ProcessState(Struct, frozen=True, omit_defaults=True):
    """Whatever is missing here, a task inherits from its node."""

    umask: Annotated[int, Meta(ge=0, le=0o777)]
    limits: dict[str, tuple[Limit, Limit]] = {}
    """Soft and hard, by the name that follows `RLIMIT_`."""
    niceness: Annotated[int, Meta(ge=-20, le=19)] | None = None
    ignored: Signals = ()
    blocked: Signals = ()
    group: int | None = None
    machine: str = ""
    """What it ran on: the nodes of a batch job, or else one host."""
