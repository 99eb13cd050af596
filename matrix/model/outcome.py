"""How an attempt ended."""

from typing import Literal

from msgspec import Struct

from matrix.model.values import ValueFile

Reason = Literal[
    "exit", "signal", "timeout", "memory", "launch", "node-lost", "unplaceable", "output"
]
"""`output`: it exited with 0, but did not write an output, or what it printed could not be kept."""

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


Stamps = dict[bytes, int]
"""By the glob of an input or output, as its task has it: a hash of what the files were like."""
MISSING, UNTOUCHED = 0, 1
"""In place of a hash: there is no such file; or the attempt has left it as it was before."""


class FileStamps(Struct, frozen=True, array_like=True, gc=False):
    """An attempt's inputs as they were when it started, and its outputs as it left them."""

    inputs: Stamps = {}
    outputs: Stamps = {}

    def unwritten(self) -> list[bytes]:
        return [path for path, stamp in self.outputs.items() if stamp <= UNTOUCHED]


COMMANDS_NAMED = 3
COMMAND_BYTES = 100


class KilledProcesses(Struct, frozen=True, array_like=True, gc=False):
    """The processes that an attempt's command left running, and that were then stopped."""

    processes: int
    commands: tuple[bytes, ...]
    """The first COMMAND_BYTES of up to COMMANDS_NAMED of their command lines."""


class Caveats(Struct, frozen=True, array_like=True, gc=False):
    """How an attempt differed from its command as typed in a shell. It may have succeeded."""

    killed: KilledProcesses | None = None
    unmet: tuple[str, ...] = ()
    """In words, the submitter's limits and other settings that the node could not give."""
    worker: str | None = None
    """In words, why a call had a new worker: the last one kept too much memory."""


def merged_caveats(pieces: list[Caveats]) -> Caveats | None:
    if not pieces:
        return None
    killed = [piece.killed for piece in pieces if piece.killed]
    commands = tuple(dict.fromkeys(command for one in killed for command in one.commands))
    return Caveats(
        KilledProcesses(sum(one.processes for one in killed), commands[:COMMANDS_NAMED])
        if killed
        else None,
        max((piece.unmet for piece in pieces), key=len),
    )


class Outcome(Struct, frozen=True, array_like=True, gc=False):
    reason: Reason | None
    """None for a success."""
    exit_code: int | None
    """As a shell reports it: 128 + N after signal N, 127 for a missing program."""
    started: float
    ended: float
    max_rss_bytes: int | None = None
    """The peak of its memory, for each rank, as a limit would have measured it."""
    stdout: TaskOutput = b""
    stderr: TaskOutput = b""
    value: bytes | None = None
    """What a function returned or raised, for its client; at most INLINE_BYTES."""
    files: FileStamps | None = None
    """Only of an attempt that exited with 0, and whose task has inputs or outputs."""
    caveats: Caveats | None = None
    value_file: ValueFile | None = None
    """The file to which `value` refers, if the call has written one.

    A success has neither if its value was deleted before it was recorded, as nobody needed it.
    """
    log: bytes | None = None
    """What a function logged and warned, for its client; at most INLINE_BYTES."""

    @property
    def seconds(self) -> float | None:
        """None if the first release timed it by a wall clock that was set back meanwhile."""
        return self.ended - self.started if self.ended >= self.started else None
