"""What a client asks of the output of running attempts, and what launchers answer."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Descriptor = Literal[1, 2]
"""Standard output, or standard error."""
DESCRIPTORS: tuple[Descriptor, ...] = (1, 2)
Position = Annotated[int, Meta(ge=0)]
ANSWER_BYTES = 4 << 20
"""The most output in one node's answer. The streams that have any share it equally."""


class OutputQuery(Struct, frozen=True, array_like=True):
    tasks: dict[int, frozenset[int] | None]
    """By job, the indexes. None stands for all."""
    streams: tuple[Descriptor, ...]
    reads_files: bool = False
    """Also the streams that go to the files of --stdout and --stderr."""
    positions: dict[tuple[int, Descriptor], Position] = {}
    """By attempt id and stream, how much the client has read."""
    last_lines: Position | None = None
    """Where to begin in a stream that has no position. None: at its start."""

    def covers(self, job: int, index: int) -> bool:
        indexes = self.tasks.get(job, ())
        return indexes is None or index in indexes


class Excerpt(Struct, frozen=True, array_like=True):
    """Part of one stream of a running attempt. It is empty if there is nothing new."""

    attempt: int
    """Its id on this node."""
    job: int
    index: int
    number: int
    piece: int
    stream: Descriptor
    start: int
    data: bytes
    size: int
    time: float
    """How much the stream had, and when by the cluster's clock."""
    path: bytes | None = None
    """The file of --stdout or --stderr, if the stream goes there."""
    problem: str | None = None
    """Why it could not be read."""
    inode: int = 0
    """Of that file. Hosts that share no file system may each have a file at one path."""


def last_lines(data: bytes, count: int) -> bytes:
    """A carriage return ends a line too, and an unfinished line counts as one."""
    return b"".join(data.splitlines(keepends=True)[-count:]) if count else b""
