"""What a value server is asked, and answers. Each is a frame, followed by a frame of file data.

A file never changes, so every request can be repeated, and a transfer resumes from any offset.
"""

from typing import Annotated

from msgspec import Meta, Struct

from matrix.model.values import ValueFile

BLOCK_BYTES = 512 << 10
WINDOW = 8
"""The blocks that one transfer may have under way."""
QUEUED_MESSAGES = 4 * WINDOW
"""ZeroMQ counts a message as sent only with many others, and drops any beyond this number."""
MAX_FRAME_BYTES = 2 * BLOCK_BYTES
FILES_PER_REMOVAL = 1024

Natural = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]


class ReadBlock(Struct, frozen=True, array_like=True, tag="read"):
    job: Natural
    file: ValueFile
    offset: Natural


class WriteBlock(Struct, frozen=True, array_like=True, tag="write"):
    """A block of a copy that the server is to keep. With no data, it asks where to begin."""

    job: Natural
    file: ValueFile
    offset: Natural
    sender: str
    view: int
    """In this view, the sender sees to all of the file's copies."""


class RemoveValues(Struct, frozen=True, array_like=True, tag="remove"):
    job: Natural
    files: list[ValueFile] | None
    """None is all of them, and any that come later."""


class Reached(Struct, frozen=True, array_like=True, tag="reached"):
    """Where the data that follows ends, or how much of a copy the server has."""

    offset: int


class NotNow(Struct, frozen=True, array_like=True, tag="not-now"):
    """The server has all the transfers that it takes, or the sender's view is out of date."""


class NotHere(Struct, frozen=True, array_like=True, tag="not-here"):
    pass


class Removed(Struct, frozen=True, array_like=True, tag="removed"):
    is_job_closed: bool


class DiskFailed(Struct, frozen=True, array_like=True, tag="failed"):
    reason: str


ValueRequest = ReadBlock | WriteBlock | RemoveValues
ValueAnswer = Reached | NotNow | NotHere | Removed | DiskFailed
