"""What a process inherits from its parent, besides its environment and directory."""

from msgspec import Struct


class ProcessState(Struct, frozen=True, omit_defaults=True):
    umask: int
