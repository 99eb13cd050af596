"""Large values, as daemons and the table know them: by the names and sizes of their files."""

from typing import Annotated

from msgspec import Meta, Struct

FILE_BYTES = 256 * 1024
"""A value of this size or more gets a file. A smaller one is not worth an open and a sync."""
CLIENT = "client"
"""In place of a node's name: the executor has written the file, for arguments."""

FileName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][\w.-]{0,200}-[0-9a-f]{1,32}$(?!\n)")]
"""The node that wrote the file, a hyphen, and a random number. No name is used twice."""


class ValueFile(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A file in its job's folder of values. It never changes once anybody knows its name."""

    name: FileName
    size: Annotated[int, Meta(ge=0)]
    is_durable: bool = False
    """Its job is, so every copy is synced."""

    @property
    def writer(self) -> str:
        return self.name.rpartition("-")[0]


# What a node asks its shell to do with files. None of it may hold up a turn.


class Persist(Struct, frozen=True):
    """Make files of this node outlive it: sync them, or give a second node a copy.

    The shell answers with `Node.on_persisted`, and an error for each file with which it failed.
    """

    id: int
    job: int
    files: list[ValueFile]


class Discard(Struct, frozen=True):
    """Delete files of this node that no record names, or ever will."""

    job: int
    files: list[ValueFile]


class Repair(Struct, frozen=True):
    """Without a shared directory: copy this node's files to the nodes that are now to keep them.

    A node asks for it in each view. The shell answers with `Node.on_repaired`.
    """

    view: int


ValueOrder = Persist | Discard | Repair
