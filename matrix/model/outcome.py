"""How an attempt ended."""

from typing import Literal

from msgspec import Struct

Reason = Literal[
    "exit", "signal", "timeout", "memory", "launch", "node-lost", "unplaceable", "output"
]
"""`output`: the task itself succeeded, but what it printed could not be kept."""

INLINE_BYTES = 16 * 1024
"""Output up to this size travels with the result; more goes to an output file."""


class OutputFile(Struct, frozen=True, array_like=True):
    """Output kept as one stretch of a file in its job's output directory."""

    name: str
    size: int
    """How much the task wrote. The file may end sooner, if the disk has lost data."""
    offset: int = 0
    """Where the stretch begins. In format 1, every output had a file to itself."""


TaskOutput = bytes | OutputFile


class Outcome(Struct, frozen=True, array_like=True, gc=False):
    reason: Reason | None
    """None for a success."""
    exit_code: int | None
    """As a shell reports it: 128 + N after signal N, 127 for a missing program."""
    started: float
    ended: float
    max_rss_bytes: int | None = None
    stdout: TaskOutput = b""
    stderr: TaskOutput = b""
    value: bytes | None = None
    """What a function returned or raised, for its client; at most INLINE_BYTES."""

    @property
    def seconds(self) -> float | None:
        """None if the first release timed it by a wall clock that was set back meanwhile."""
        return self.ended - self.started if self.ended >= self.started else None
